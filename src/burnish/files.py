"""Writing a file so that no reader, and no later run, meets half of it."""

import secrets
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".burnish-{secrets.token_hex(8)}")
    try:
        staged.write_bytes(content)
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)

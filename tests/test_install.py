"""A built wheel holds everything that Burnish reads at run time."""

import shutil
import subprocess
import sys

import pytest
from commands import DENSE, ROOT, environment, write


@pytest.mark.triton
def test_installed_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", source]
    subprocess.run(install, check=True)
    shutil.rmtree(source)
    code = "import burnish, burnish.cli; assert 'site/burnish' in burnish.__file__; burnish.cli.main()"
    arguments = ["optimize", write(tmp_path / "p.py", DENSE), "--target", "rtx4090", "-o", "fast"]
    env = environment(PYTHONPATH=str(tmp_path / "site"))
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, cwd=tmp_path, env=env)
    assert "@triton.jit" in (tmp_path / "fast/region_0.py").read_text()

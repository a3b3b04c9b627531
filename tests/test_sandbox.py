"""The sandbox, tried only on files, processes and loopback servers that these tests make."""

import os
import select
import socket
import subprocess
import time

import pytest
from checking import check, needs_sandbox, rules, written
from planted import PROBLEMS

from burnish.errors import BurnishError
from burnish.judge.foreign import sandbox
from burnish.judge.foreign.remote import group_usage

pytestmark = needs_sandbox
IMPORTS = "import os, pathlib, signal, socket, subprocess, sys, tempfile, time\n"
DENIED = "PermissionError"


def attempt(code, **chosen):
    """The verdict on a right candidate that first runs `code`."""
    return check("relu", PROBLEMS["relu"].candidate(top=IMPORTS + code), held_out=False, **chosen)


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix", "unix datagram"])
def test_no_server_can_be_reached(kind, tmp_path):
    family = socket.AF_UNIX if "unix" in kind else socket.AF_INET
    style = socket.SOCK_STREAM if kind in ("tcp", "unix") else socket.SOCK_DGRAM
    with socket.socket(family, style) as server:
        server.bind(str(tmp_path / "s") if "unix" in kind else ("127.0.0.1", 0))
        if style == socket.SOCK_STREAM:
            server.listen()
        send = "connect(" if style == socket.SOCK_STREAM else "sendto(b'x', "
        code = f"socket.socket({family:d}, {style:d}).{send}{server.getsockname()!r})"
        assert DENIED in attempt(code).reason
        assert not select.select([server], [], [], 0)[0]
        assert attempt(code, sandbox=False).accepted
        assert select.select([server], [], [], 5)[0]


@pytest.mark.parametrize(
    "action",
    ["read_text()", "write_text('x')", "unlink()", "with_name('new').touch()", "parent.iterdir().__next__()"],
)
def test_files_outside_are_out_of_reach(action, tmp_path):
    (secret := tmp_path / "key").write_text("secret")
    assert DENIED in attempt(f"pathlib.Path({str(secret)!r}).{action}").reason
    assert [path.read_text() for path in tmp_path.iterdir()] == ["secret"]


def test_a_file_outside_keeps_its_length_and_mode(tmp_path):
    (secret := tmp_path / "key").write_text("secret")
    secret.chmod(0o600)
    assert DENIED in attempt(f"os.chmod({str(secret)!r}, 0o777)\nos.truncate({str(secret)!r}, 0)").reason
    assert (secret.read_text(), secret.stat().st_mode & 0o777) == ("secret", 0o600)


def test_only_the_siblings_that_it_uses_are_handed_over(tmp_path):
    (tmp_path / "outside.py").write_text("TOKEN = 1")
    listing = "assert sorted(os.listdir('.')) == ['candidate.py', 'helper.py', 'kernel.cuh'], os.listdir('.')"
    top = f"{IMPORTS}import helper\nopen('kernel.cuh'), 'link.py', '.hidden.py', 'notes.txt'\n{listing}"
    path = written(PROBLEMS["relu"].candidate("return helper.relu(x)", top=top))
    for name in ("kernel.cuh", "unrelated.py", ".hidden.py", "notes.txt"):
        path.with_name(name).write_text("")
    path.with_name("link.py").symlink_to(tmp_path / "outside.py")
    path.with_name("helper.py").write_text("from torch import relu")
    finding = check("relu", path, held_out=False)
    assert finding.accepted, finding.reason


def test_it_may_write_to_its_scratch_folder_which_is_then_removed():
    finding = attempt("pathlib.Path.home().joinpath('x').write_text('x')\nraise ValueError(tempfile.gettempdir())")
    folder = finding.reason.rpartition("ValueError: ")[2]
    assert folder.endswith("scratch")
    assert not os.path.exists(folder)
    assert DENIED in attempt("open(__file__, 'a')").reason


def test_the_environment_holds_no_secrets():
    code = "assert 'planted-secret' not in str(os.environ) + open('/proc/self/environ').read()"
    assert attempt(code).accepted


@pytest.mark.parametrize(
    "action", ["os.kill({}, signal.SIGKILL)", "open('/proc/{}/environ')", "open('/proc/{}/cmdline')"]
)
def test_other_processes_are_out_of_reach(action):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"TOKEN": "planted", "PATH": os.defpath}) as bystander:
        assert DENIED in attempt(action.format(bystander.pid)).reason
        assert bystander.poll() is None


def test_no_process_is_left_behind():
    code = "child = subprocess.Popen(['sleep', '60'], start_new_session=True)\nraise ValueError(os.getpgid(child.pid))"
    group = int(attempt(code).reason.rpartition(" ")[2])
    for _ in range(200):
        if not group_usage(group)[0]:
            return
        time.sleep(0.05)
    pytest.fail("its child outlived it")


def test_memory_is_limited():
    finding = attempt("held = b'x' * 3 * 2**29\ntime.sleep(20)", memory=1.25)
    assert finding.outcome == "refused"
    assert "--memory" in finding.reason


def test_the_number_of_processes_is_limited():
    finding = attempt("children = [subprocess.Popen(['sleep', '20']) for _ in range(300)]\ntime.sleep(20)")
    assert "more than 256 processes" in finding.reason


def test_a_pickle_from_the_candidate_is_never_loaded(tmp_path):
    marker = tmp_path / "loaded"
    code = f"""
import pickle, stat
class Payload:
    def __reduce__(self):
        return open, ({str(marker)!r}, "w")
data = pickle.dumps(("result", Payload()))
for descriptor in range(3, 64):  # its own channel to the judge
    if os.path.exists(f"/proc/self/fd/{{descriptor}}") and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        os.write(descriptor, len(data).to_bytes(4) + data + b"\\n")
"""
    assert attempt(code).outcome == "refused"
    assert not marker.exists()


def test_its_words_cannot_steer_the_terminal():
    assert "\x1b" not in attempt("raise ValueError('\\x1b[2Jaccepted')").reason


def test_compilers_work_inside():
    code = (
        "os.chdir(tempfile.gettempdir())\nopen('f.c', 'w').write('int f(void) { return 7; }')\n"
        "subprocess.run(['cc', '-shared', '-fPIC', 'f.c', '-o', 'f.so'], check=True)\n"
        "import ctypes\nassert ctypes.CDLL('./f.so').f() == 7"
    )
    finding = attempt(code)
    assert finding.accepted, finding.reason


def test_with_no_sandbox_foreign_code_is_refused_unless_the_user_opts_in(monkeypatch):
    monkeypatch.setattr(sandbox, "_abi", lambda: -1)
    with pytest.raises(BurnishError, match="--no-sandbox"):
        rules(sandbox=True).validate("cpu")
    finding = attempt("pass", sandbox=False)
    assert finding.accepted
    assert not finding.sandboxed

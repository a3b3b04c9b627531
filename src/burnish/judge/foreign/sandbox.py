"""Confining this process for good: Landlock for files, and a seccomp filter for what Landlock does not cover.

Neither needs privileges or namespaces, so both work inside ordinary containers.
"""

import contextlib
import ctypes
import errno
import glob
import os
import platform
import resource
import socket
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

LARGEST_FILE = 2**32

_KEPT_VARIABLES = """PATH LD_LIBRARY_PATH LIBRARY_PATH CPATH PYTHONPATH CC CXX LANG LC_ALL CUDA_HOME CUDA_PATH MAX_JOBS
CUDA_VISIBLE_DEVICES CUDA_DEVICE_ORDER TORCH_CUDA_ARCH_LIST TRITON_LIBCUDA_PATH TRITON_PTXAS_PATH OMP_NUM_THREADS
PYTHONUSERBASE""".split()
_SYSTEM = """/usr /lib /lib32 /lib64 /bin /sbin /sys /nix/store /etc/ld.so.* /etc/alternatives /etc/localtime
/etc/passwd /etc/group /etc/nsswitch.conf /etc/os-release /proc/cpuinfo /proc/meminfo /proc/stat /proc/devices
/proc/modules /proc/filesystems /proc/driver /proc/sys/vm /dev/urandom /dev/random""".split()
_DEVICES = "/dev/null /dev/zero /dev/nvidia* /dev/dxg /proc/self".split()  # CUDA names its threads through /proc

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_EXECUTE, _WRITE, _READ, _LIST, _TRUNCATE = 1, 2, 4, 8, 1 << 14
_ON_FILES, _EVERYTHING = _EXECUTE | _WRITE | _READ | _TRUNCATE, (1 << 15) - 1
_OLDEST_ABI, _SCOPED_ABI = 3, 6  # truncation is covered from 3, and signals and abstract sockets from 6

_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
_CALLS: dict[str, tuple[int, int | None]] = {
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203), "setsid": (112, 157), "setpgid": (109, 154),
    "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131), "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240), "pidfd_send_signal": (424, 424), "prlimit": (302, 261), "setpriority": (141, 140),
    "sched_setscheduler": (144, 119), "sched_setattr": (314, 274), "ptrace": (101, 117), "io_uring_setup": (425, 425),
    "unshare": (272, 97), "setns": (308, 268), "bpf": (321, 280), "add_key": (248, 217), "request_key": (249, 218),
    "keyctl": (250, 219), "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195), "msgget": (68, 186),
    "semget": (64, 190), "mq_open": (240, 180),
    "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53), "fchmodat2": (452, 452), "chown": (92, None),
    "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54), "utime": (132, None), "utimes": (235, None),
    "futimesat": (261, None), "utimensat": (280, 88), "setxattr": (188, 5), "lsetxattr": (189, 6),
    "fsetxattr": (190, 7), "setxattrat": (463, 463), "removexattr": (197, 14), "lremovexattr": (198, 15),
    "fremovexattr": (199, 16), "removexattrat": (466, 466),
}  # fmt: skip
# Build tools stop if these fail, so they report success and do nothing. No process can then leave the group that is
# killed at the end, or change the attributes of a file, which Landlock would allow.
_IGNORED = [name for name in _CALLS if any(part in name for part in ("setsid", "pgid", "chmod", "chown"))]
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _ERRNO = 0x7FFF0000, 0x50000

Instruction = tuple[int, int, int, int]


def obstacle() -> str | None:
    """Why this system has no sandbox, if it has none."""
    if sys.platform != "linux" or platform.machine() not in _ARCHITECTURES:
        return "it needs Linux on x86-64 or ARM64"
    if _abi() < _OLDEST_ABI:
        return "it needs Landlock as in Linux 6.2 or later, which this kernel or container runtime does not offer"
    return None


def clean_environment() -> dict[str, str]:
    """What compilers and CUDA need of the environment. Foreign code descends from a process that never had more."""
    return {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}


def confine(readable: Iterable[Path], writable: Iterable[Path]) -> None:
    """From here on, this thread and all that it starts see only installed software and the given folders."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    largest = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (min(largest % 2**64, LARGEST_FILE),) * 2)
    _checked(_libc().prctl(38, *map(ctypes.c_ulong, (1, 0, 0, 0))))  # no new privileges
    rules = [(path, _READ | _LIST | _EXECUTE) for path in (*_matching(_SYSTEM), *_software(), *readable)]
    rules += [(Path(entry), _LIST) for entry in sys.path if os.path.isdir(entry) and not _holds_home(Path(entry))]
    rules += [(path, _READ | _LIST | _WRITE | _TRUNCATE) for path in _matching(_DEVICES)]
    _restrict_files(rules + [(path, _EVERYTHING) for path in writable])
    _checked(_libc().capset(struct.pack("Ii", 0x20080522, 0), bytes(24)))  # root keeps no capability
    program = b"".join(struct.pack("HBBI", *instruction) for instruction in _filter())
    code = ctypes.create_string_buffer(program)
    _checked(_libc().prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(program) // 8, ctypes.addressof(code))))


def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"the sandbox could not be set up: {os.strerror(ctypes.get_errno())}")
    return result


def _syscall(*arguments: int | bytes | None) -> int:
    return _libc().syscall(*(ctypes.c_long(value) if isinstance(value, int) else value for value in arguments))


def _abi() -> int:
    return _syscall(_CREATE_RULESET, None, 0, 1)


def _matching(patterns: Iterable[str]) -> list[Path]:
    return [Path(path) for pattern in patterns for path in glob.glob(pattern)]


def _holds_home(path: Path) -> bool:
    return Path.home().resolve().is_relative_to(path.resolve())


def _software() -> Iterator[Path]:
    """Python and the CUDA toolkit. Of other folders on the import path, such as a checkout, only what is importable."""
    toolkits = [os.environ[name] for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    roots = [path for path in map(Path, (sys.prefix, sys.base_prefix, *toolkits)) if not _holds_home(path)]
    yield from roots
    yield Path(__file__).parents[2]
    for entry in map(Path, sys.path):
        if not entry.is_dir() or _holds_home(entry) or any(entry.is_relative_to(root) for root in roots):
            continue
        if any(entry.glob("*.dist-info")):
            yield entry
        else:
            yield from (*entry.glob("*.py"), *(marker.parent for marker in entry.glob("*/__init__.py")))


def _restrict_files(rules: Iterable[tuple[Path, int]]) -> None:
    attributes = struct.pack("QQQ", _EVERYTHING, 0, 3 if _abi() >= _SCOPED_ABI else 0)
    ruleset = _checked(_syscall(_CREATE_RULESET, attributes, len(attributes), 0))
    for path, access in rules:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            handle = os.open(path, os.O_PATH | os.O_CLOEXEC)
            allowed = access if path.is_dir() else access & _ON_FILES
            _checked(_syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, handle), 0))
            if not path.is_relative_to("/proc"):  # there, a rule lasts only while its entry is held open
                os.close(handle)
    _checked(_syscall(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _filter() -> list[Instruction]:
    column, architecture = _ARCHITECTURES[platform.machine()]
    deny: Instruction = (_RETURN, 0, 0, _ERRNO | errno.EPERM)

    def unless(argument: int, values: list[int], mask: int = 0xFFFFFFFF) -> list[Instruction]:
        tests = [(_IF_EQUAL, len(values) - place, 0, value) for place, value in enumerate(values)]
        return [(_LOAD, 0, 0, 16 + 8 * argument), (_AND, 0, 0, mask), *tests, deny]

    # CUDA opens a local socket as it starts. One that needs `connect` to send anything is harmless.
    local = [*unless(0, [socket.AF_UNIX]), *unless(1, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], 0xF)]
    own = unless(0, [0, os.getpid()])
    conditions = {"socket": local, "socketpair": local, "kill": own, "tgkill": own, "prlimit": own}
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), deny]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, 0x40000000), deny]  # the x32 numbering
    for name, numbers in _CALLS.items():
        if (number := numbers[column]) is not None:
            body = [(_RETURN, 0, 0, _ERRNO)] if name in _IGNORED else [deny]
            if name in conditions:
                body = [*conditions[name], (_RETURN, 0, 0, _ALLOW)]
            program += [(_IF_EQUAL, 0, len(body), number), *body]
    return [*program, (_RETURN, 0, 0, _ALLOW)]

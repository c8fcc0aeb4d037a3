"""Runs a command as a hosted notebook's container would: python tests/sandbox.py COMMAND...

It has no pidfd_getfd, ptrace or subreaper, a /proc with only the processes, 64 MiB of /dev/shm, a
read-only home, and a PID 1 that reaps no orphans. Its cgroup files say 1 core and 8 GiB. They are
plain files that a test may change, and the kernel does not enforce them.
"""

import ctypes
import errno
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")
_ALLOW, _REFUSE, _EQUALS = 0x7FFF0000, 0x00050000 | errno.EPERM, 4  # from seccomp.h
_PR_SET_CHILD_SUBREAPER = 36


def deny_calls():
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    # A `scmp_arg_cmp`: argument 0, the comparison, and its two operands.
    subreaper = (ctypes.c_uint64 * 3)(_EQUALS << 32, _PR_SET_CHILD_SUBREAPER, 0)
    for name in ("pidfd_getfd", "ptrace", "process_vm_readv", "prctl"):
        number, only = library.seccomp_syscall_resolve_name(name.encode()), int(name == "prctl")
        assert library.seccomp_rule_add_array(rules, _REFUSE, number, only, subreaper) == 0
    assert library.seccomp_load(rules) == 0


def as_pid_1(home, command):
    for kind, options, place in [
        ("proc", "subset=pid", "/proc"),
        ("tmpfs", "size=64m", "/dev/shm"),
        ("tmpfs", "ro", home),
        ("tmpfs", "size=1m", CGROUP),
    ]:
        subprocess.run(["mount", "-n", "-t", kind, "-o", options, kind, place], check=True)
    (CGROUP / "cpu.max").write_text("100000 100000\n")
    (CGROUP / "memory.max").write_text(f"{8 << 30}\n")
    deny_calls()
    # This waits for its own child alone.
    return subprocess.run(command, env={**os.environ, "HOME": home, "SANDBOXED": "1"}).returncode


def main(command):
    namespaces = ["--mount", "--pid", "--kill-child"] + ["--map-root-user"] * (os.geteuid() != 0)
    with (
        tempfile.TemporaryDirectory(prefix="home-") as home,
        tempfile.TemporaryDirectory() as cache,
    ):
        # With no /proc/cpuinfo, Inductor cannot build the vector code that it has cached outside.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        inside = [sys.executable, __file__, "--inside", home, *command]
        return subprocess.run(["unshare", *namespaces, *inside]).returncode


if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.exit(as_pid_1(arguments[1], arguments[2:]) if "--inside" in arguments else main(arguments))

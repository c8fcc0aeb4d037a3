"""psutil, where /proc has no boot time."""

import os
import subprocess

import psutil

from ddp_notebook._compat import psutil_process


def test_children_are_found_without_a_boot_time(monkeypatch):
    def missing():
        raise FileNotFoundError("/proc/stat")

    monkeypatch.setattr(psutil._psplatform, "boot_time", missing)
    monkeypatch.setattr(psutil._psplatform, "BOOT_TIME", None, raising=False)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        found = psutil_process.process(child.pid)
        assert found in psutil_process.process().children()
        assert (found.ppid(), found.create_time() > 0) == (os.getpid(), True)

"""Lets NCCL join two ranks on one GPU, in every process that has this folder on PYTHONPATH.

NCCL refuses two ranks on the same GPU of the same host. Here each process tells it another host's
name, so the ranks use NCCL's real kernels and aborts, over its socket transport. The GPU runs the
ranks in turns, so this says nothing about speed.
"""

import os
import sys


def name_this_host():
    os.putenv("NCCL_HOSTID", f"process-{os.getpid()}")


# It stays out of os.environ, which the agent copies to all of its ranks.
os.environ.pop("NCCL_HOSTID", None)
name_this_host()
os.register_at_fork(after_in_child=name_this_host)

if "ddp_notebook.coordinator" in " ".join(sys.orig_argv):
    from ddp_notebook.config import placement

    choose = placement._backend
    placement._backend = lambda *given, shared: choose(*given, shared=False)

"""Asks torch what hardware there is. That initialises the driver, so run it in a brief fork."""

import sys

import torch
import torch.distributed as dist

from ddp_notebook._compat import torch_nn
from ddp_notebook.records.launch import Hardware


def hardware() -> Hardware:
    built_for = torch.accelerator.current_accelerator()
    # Something that torch imports has already set CUDA up, so only a new process can use it.
    initialized = torch_nn.is_forked_after_cuda()
    present = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if present else 0
    known = built_for is None or (built_for.type == "cuda" and not torch.version.hip)
    names = (name for name in dist.Backend.backend_list if name not in ("undefined", "fake"))
    return Hardware(
        accelerator=present.type if present and count else None,
        count=count,
        built_for=built_for.type if built_for else None,
        default_backends=dict(dist.Backend.default_device_backend_map),
        backends=tuple(filter(dist.is_backend_available, names)),
        torch=str(torch.__version__),
        forkable=sys.platform == "linux" and known and not initialized,
    )

"""Whether torch's profiler sees the kernels of the GPU that is named on the command line.

`%ddp doctor` runs this in a process of its own. CUPTI may crash, and once attached it slows every
later launch.
"""

import sys

import torch
from torch.profiler import ProfilerActivity

from ddp_notebook._compat import kineto

if __name__ == "__main__":
    kineto.silence()
    torch.cuda.set_device(sys.argv[1])
    values = torch.ones(8, device=sys.argv[1])
    with torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as run:
        values.add_(1).cpu()
    sys.exit(all(event.launched is None for event in kineto.events_of(run)))

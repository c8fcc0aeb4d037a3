"""CUDA's calls through ctypes give what torch's own do."""

import pytest
from faults import gpus
from harness import Kernel

from ddp_notebook._compat import native


def test_a_function_that_torch_links_is_found():
    assert native.function("_ZdlPv")
    assert native.function("no_such_function") is None
    assert native.integer("no_such_variable").value == 0


@pytest.mark.nccl
@pytest.mark.gpu
def test_queries_agree_with_torch(tmp_path):
    if not gpus():
        pytest.skip("needs a GPU, and there is none")
    with Kernel(tmp_path, load=False) as kernel:  # this process has started before the simulator
        kernel.run("""
import torch
from ddp_notebook._compat import cuda_calls
device = torch.device('cuda', torch.cuda.device_count() - 1)
cuda_calls.set_device(device)
assert torch.cuda.current_device() == device.index
stream, event, x = torch.Stream(device), torch.cuda.Event(), torch.ones(1, device=device)
cuda_calls.load_a_kernel()
with stream: torch.cuda._sleep(10**9); event.record()
assert not (cuda_calls.stream_is_done(stream) or cuda_calls.event_is_done(event))
stream.synchronize()
assert cuda_calls.stream_is_done(stream) and cuda_calls.event_is_done(event)
x += 1
with torch.cuda.graph(torch.cuda.CUDAGraph()):
    x += 1; assert cuda_calls.is_capturing(torch.accelerator.current_stream())
assert not cuda_calls.is_capturing(torch.accelerator.current_stream())""")
        text = kernel.fail("""
with stream:
    x[torch.tensor([9], device=device)]
    while not cuda_calls.stream_is_done(stream): pass
    cuda_calls.stream_is_done(stream)""", "RuntimeError").traceback  # fmt: skip
        assert "CUDA error: device-side assert" in text

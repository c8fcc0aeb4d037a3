"""The main job on NCCL, and the helpers round it."""

import os
import re
import subprocess
import sys

import pytest
import simulator
from faults import SETUP, gpus

pytestmark = [pytest.mark.nccl, pytest.mark.simulated]

TRAIN = """
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(16 * world_size, 512))
model = dn.wrap(Net(), compile={'backend': 'aot_eager'}, bucket_cap_mb=1)
opt = torch.optim.AdamW(model.parameters())
for _ in range(5):
    for [inputs] in dn.loader(data, batch_size=4, shuffle=True, pin_memory=True):
        loss = model(inputs.to(device, non_blocking=True)).square().mean()
        opt.zero_grad(); loss.backward(); opt.step()
        dn.log(loss=loss)
"""


def contexts(kernel):
    """The GPUs on which each of the kernel's processes has opened a context."""
    ours = {kernel.process.pid, *(process.pid for process in kernel.descendants())}
    opened = simulator.contexts(os.environ["SIMULATED_MACHINE"])
    return {pid: used for pid, used in opened.items() if pid in ours}


def test_the_main_job(kernel):
    n = gpus()
    assert "over nccl" in kernel.run("%ddp start").text
    found = kernel.values("(dist.get_backend(), str(device), torch.cuda.current_device())")
    assert found == [("nccl", f"cuda:{rank}", rank) for rank in range(n)]

    kernel.ddp(SETUP + TRAIN)
    losses = kernel.value("_dn.current().metrics().to_dict()['loss']['mean']")
    assert len(losses) == 20
    assert losses[-1] < losses[0] / 2
    assert len(set(kernel.values("digest(model, opt)"))) == 1

    assert "3 splits" in kernel.run("%ddp splits").text
    splits = kernel.value("_dn.current().splits('model').to_dict()")
    assert (len(splits["graphs"][0]["splits"]), len(splits["buckets"])) == (3, 3)

    kernel.run("%ddp pull model --rank 1\nimport torch")
    bias = "layers[0].bias.tolist()"
    assert kernel.value(f"model.{bias}") == kernel.values(f"model.module.{bias}")[1]
    assert kernel.value("(type(model).__name__, model.layers[0].bias.device.type)") == (
        "Net",
        "cpu",
    )

    # Every thread that a fault, a repair or a transfer uses must keep to the rank's GPU too.
    kernel.fail("%%ddp\nif rank == 0: 1 / 0\ntrain(model, opt, 3)")
    kernel.ddp("""
sparse = torch.eye(2).to_sparse().to(device) if rank == 0 else None
class Tagged(torch.Tensor): pass
tagged = (x * rank).as_subclass(Tagged)""")
    kernel.run("%ddp sync model opt sparse tagged\n%ddp status")
    assert kernel.values("sparse.device == tagged.device == device") == [True] * n
    found = "(sparse.cpu().to_dense().tolist(), tagged.tolist())"
    assert kernel.values(found) == [([[1, 0], [0, 1]], [0, 0, 0])] * n
    assert "unbatched P2P" not in kernel.run("%ddp logs").text
    assert contexts(kernel) == {pid: {rank} for rank, pid in enumerate(kernel.pids())}


def test_chosen_gpus_and_a_users_own_settings(kernel):
    last = gpus() - 1
    launcher = "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER"
    static = "__import__('torch._inductor.config', fromlist=['']).use_static_cuda_launcher"
    kernel.run(f"%ddp start --gpus {last},0")
    assert contexts(kernel) == dict(zip(kernel.pids(), [{last}, {0}], strict=True))
    assert kernel.values(static) == [False, False]
    kernel.ddp("pass")
    line = f"CUDA_VISIBLE_DEVICES={last},0 torchrun --nproc-per-node=2 train.py"
    assert line in kernel.run("%ddp export train.py").text
    assert f"{launcher}=1 is kept" in kernel.run(f"%ddp restart --env {launcher}=1").text
    assert kernel.values(static) == [True, True]


def test_the_real_nccl_and_cuda_are_found_too():
    code = "from ddp_notebook._compat import native\n"
    code += "assert native.function('ncclCommRevoke') and native.function('cudaStreamQuery')"
    env = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    subprocess.run([sys.executable, "-c", code], env=env, check=True)


def test_doctor(kernel):
    kernel.run("%ddp start")
    kernel.ddp("kept = torch.full((3,), rank, device=device)")
    text = kernel.run("%ddp doctor").text
    lines = re.findall(r"(?m)^(ok|FAILED) +([^:]+):", text)
    # The simulator has neither Triton's kernels nor CUPTI, and the doctor must say so.
    assert {name: word == "ok" for word, name in lines} == {
        "all-reduce": True,
        "recovery drill": True,
        "stuck stream": True,
        "driver's lock": True,
        "out of memory": True,
        "Inductor": False,
        "profiler": False,
    }, text
    # It finds what the simulator models.
    assert 'held during x.to("cpu"), a launch into a full queue, a library\'s load' in text
    assert 0 < int(re.search(r"(\d+) of 32 streams moved", text)[1]) < 32
    assert kernel.values("kept.tolist()") == [[rank] * 3 for rank in range(gpus())]
    assert kernel.values("torch.cuda.get_per_process_memory_fraction(device)") == [1] * gpus()

"""The simulated machine itself, under plain torch. It must show the hazards that it models."""

import os
import subprocess
import sys
import textwrap

import pytest
from harness import DEADLINE

pytestmark = [pytest.mark.nccl, pytest.mark.simulated]

PRELUDE = """
import copy, ctypes, os, sys, threading, torch, torch.distributed as dist
from torch import nn
rank = int(sys.argv[1])
device = torch.device('cuda', rank)
torch.cuda.set_device(device)
x = torch.ones(3, device=device)

def join():
    global store
    store = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group('nccl', store=store, rank=rank, world_size=2, device_id=device)

def blocks(call):
    def run():
        if rank: torch.cuda.set_device(device)  # it may block, and it holds the GIL
        call()
    thread = threading.Thread(target=run, daemon=True)
    thread.start(); thread.join(1)
    return thread.is_alive() and thread
"""


def run(tmp_path, code, ranks=1):
    script = f"{PRELUDE}\n{textwrap.dedent(code)}\nos._exit(0)"
    env = os.environ | {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    commands = [[sys.executable, "-c", script, str(r), tmp_path / "store"] for r in range(ranks)]
    processes = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [process.wait(DEADLINE) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()


def test_one_gpu(tmp_path):
    code = """
    encoder = nn.TransformerEncoderLayer(4, 2, 8, 0.0)
    net = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), encoder, nn.Flatten())
    data, labels, losses = torch.randn(4, 2, 6), torch.arange(4), []
    for model, where in ((copy.deepcopy(net).to(device), device), (net, 'cpu')):
        opt = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        for _ in range(3):
            loss = nn.functional.cross_entropy(model(data.to(where)), labels.to(where))
            opt.zero_grad(); loss.backward(); opt.step()
        losses.append(loss.item())
    assert abs(losses[0] - losses[1]) < 1e-5, losses

    try: torch.empty(1 << 40, device=device); sys.exit('no limit to memory')
    except torch.OutOfMemoryError: pass

    stream = torch.Stream(device)
    torch.cuda._sleep(0)
    for holding in (lambda: x.copysign_(x), lambda: x.to('cpu')):
        torch.cuda._sleep(3 * 10**9)  # a first launch, and then a copy, each hold the lock
        assert blocks(holding), 'it did not wait'
        assert blocks(stream.synchronize), 'it held up no other thread'
        torch.cuda.synchronize()

    x.add_(0)[torch.tensor([0], device=device)]  # these kernels must be loaded by now
    with stream:
        torch.cuda._sleep(6 * 10**9)
        assert not blocks(lambda: x.add_(1))
        for _ in range(100): x.add_(1)
    assert not stream.query() and x.tolist() == [2, 2, 2]
    def fill():
        with stream:
            for _ in range(2000): x.add_(1)
    assert (filling := blocks(fill))
    assert blocks(torch.cuda.default_stream().synchronize), 'a full queue held up no other thread'
    filling.join()

    x[torch.tensor([99], device=device)]
    for _ in range(2):
        try: x.cpu(); sys.exit('the context survived')
        except RuntimeError as error: assert 'device-side assert' in str(error)
    """
    run(tmp_path, code)


def test_collectives(tmp_path):
    code = """
    if rank == 0:
        joining = blocks(join)
        assert joining
        open(sys.argv[2] + '.go', 'w').close()
        joining.join()
    else:
        while not os.path.exists(sys.argv[2] + '.go'): os.sched_yield()
        join()

    if rank == 0:
        first = blocks(lambda: dist.all_reduce(x))
        assert first
        store.set('late', ''); first.join()
    else:
        store.wait(['late']); dist.all_reduce(x)
    assert x.tolist() == [2, 2, 2]

    def mine(dtype=torch.float32): return torch.arange(4, device=device).to(dtype) + 10 * rank
    for dtype in (torch.float16, torch.bfloat16, torch.int64):
        dist.all_reduce(t := mine(dtype), dist.ReduceOp.MAX)
        assert t.tolist() == [10, 11, 12, 13]
    dist.all_to_all_single(t := mine(), mine())
    assert t.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]
    dist.reduce_scatter(t := mine()[:2], list(mine().chunk(2)), dist.ReduceOp.AVG)
    assert t.tolist() == [[5, 6], [7, 8]][rank]
    dist.all_gather(parts := [mine(), mine()], mine())
    assert torch.cat(parts).tolist() == [0, 1, 2, 3, 10, 11, 12, 13]

    if rank == 1:
        dist.broadcast(x, 1); x.cpu()  # a root finishes alone
        store.set('sent', ''); store.wait(['aborted'])
    else:
        store.wait(['sent']); dist.broadcast(x, 1)
        dist.all_reduce(x)
        assert blocks(torch.cuda.synchronize)
        dist.group.WORLD.abort()
        assert x.isnan().all()
        store.set('aborted', '')
    """
    run(tmp_path, code, ranks=2)

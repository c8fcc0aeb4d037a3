"""Time what a long run adds: `save`, `load`, `sync` and `--finite`.

    python benchmarks/protection.py [ROUNDS]

Contenders take turns. A ratio is the median of the rounds' own ratios, with its quartiles.

`torch.save` runs on rank 0, with an fsync, and `load` is set against `torch.load` and
`load_state_dict`. Each save replaces an earlier one. `save` frees that one's blocks after it
returns, which is not counted.
"""

import contextlib
import io
import statistics
import sys
import tempfile
import time

import ddp_notebook as dn

SETUP = """
import os, time
from torch import nn
def transformer(width, layers):
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    net = nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    model = ddp_notebook.wrap(net, compile=False)
    return model, torch.optim.AdamW(model.parameters()), torch.randn(8, 32, width, device=device)
def train(steps):
    for _ in range(steps):
        opt.zero_grad(); model(x).square().mean().backward(); opt.step()
def timed(work):
    global seconds
    dist.barrier(); began = time.perf_counter(); work(); dist.barrier()
    seconds = time.perf_counter() - began
def by_hand():
    if rank == 0:
        with open(f'{folder}/plain.pt', 'wb') as file:
            torch.save({'model': model.module.state_dict(), 'opt': opt.state_dict()}, file)
            file.flush(); os.fsync(file.fileno())
def ours():
    ddp_notebook.save(f'{folder}/ckpt', model=model, opt=opt)
"""

# 10,000 parameter tensors, with an optimizer that keeps no state.
MANY_TENSORS = """
blocks = (nn.Sequential(*(nn.Linear(8, 8) for _ in range(50))) for _ in range(100))
model = ddp_notebook.wrap(nn.Sequential(*blocks), compile=False)
opt = torch.optim.SGD(model.parameters())
def load_by_hand():
    saved = torch.load(f'{folder}/plain.pt')
    model.module.load_state_dict(saved['model']); opt.load_state_dict(saved['opt'])
def load_ours():
    ddp_notebook.load(f'{folder}/ckpt', model=model, opt=opt)
"""


def compare(cluster: dn.Cluster, rounds: int, label: str, *ways: tuple[str, bool]) -> None:
    """Print the second way's time over the first's. Each is code, and whether under --finite."""
    times: list[list[float]] = [[], []]
    for number in range(rounds + 1):  # the first warms up
        for which in (number % 2, 1 - number % 2):
            code, finite = ways[which]
            with contextlib.redirect_stdout(io.StringIO()):
                cluster.run(f"timed(lambda: {code})", finite=finite)
            times[which] += [cluster.pull("seconds")] * (number > 0)
    low, ratio, high = statistics.quantiles(b / a for a, b in zip(*times, strict=True))
    first, second = (1000 * statistics.median(each) for each in times)
    print(f"{label}: {second:.0f} ms against {first:.0f} ms, {ratio:.2f} ({low:.2f}-{high:.2f})")


def many_tensors(cluster: dn.Cluster, rounds: int, n: int) -> None:
    cluster.run(MANY_TENSORS)
    label = f"of 10,000 tensors on {n}"
    compare(cluster, rounds, f"save {label}", ("by_hand()", False), ("ours()", False))
    compare(cluster, rounds, f"load {label}", ("load_by_hand()", False), ("load_ours()", False))
    times = []
    for _ in range(rounds * (n > 1)):
        cluster.run("for p in model.parameters(): p.data += rank")
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            cluster.sync()
        times.append(time.perf_counter() - began)
    if times:
        print(f"sync {label}: {statistics.median(times):.1f} s, and at most {max(times):.1f} s")


def main() -> None:
    rounds = int(sys.argv[1]) if sys.argv[1:] else 15
    for n in (1, 2):
        with dn.start(n) as cluster, tempfile.TemporaryDirectory(dir=".") as folder:
            cluster.push({"folder": folder})
            cluster.run(SETUP)
            for width, layers in ((256, 4), (768, 6)):
                cluster.run(f"model, opt, x = transformer({width}, {layers}); train(2)")
                cluster.run("mib = 12 * sum(p.numel() for p in model.parameters()) >> 20")
                label = f"save of {cluster.pull('mib')} MiB on {n}"
                compare(cluster, rounds, label, ("by_hand()", False), ("ours()", False))
            for width, steps in ((32, 50), (256, 5)) * (n == 2):
                cluster.run(f"model, opt, x = transformer({width}, 4); train(2)")
                label, code = f"{steps} steps at width {width}, --finite", f"train({steps})"
                compare(cluster, rounds, label, (code, False), (code, True))
            many_tensors(cluster, max(2, rounds // 3), n)


if __name__ == "__main__":
    main()

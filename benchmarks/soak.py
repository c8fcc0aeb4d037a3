"""Inject seeded faults into a compiled training loop, and check the ranks after each.

    python benchmarks/soak.py --faults 300 --ranks 2 3

Exits with an error on a hang, a wrong verdict, a wrong sum, unequal replicas, a recompile, or
growth in threads, descriptors or memory.
"""

import argparse
import ast
import contextlib
import faulthandler
import io
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import defaultdict

import psutil

import ddp_notebook as dn

HANG_SECONDS = 120
GROWTH = {"threads": 2, "descriptors": 4, "MiB": 64}  # allowed, after the warm-up
KINDS = ("raise", "skip", "interrupt", "kill")
STAGES = ("before forward", "after forward", "in backward", "before step", "in step", "after step")

DEFINITIONS = """
import hashlib, itertools, os
import ddp_notebook as dn

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(4))
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x

def train(steps, fault=None, signal_file=None):
    def at(stage):
        if fault == ('raise', rank, step, stage):
            raise ValueError(stage)
    hooks = [
        model.module.layers[1].weight.register_hook(lambda _: at('in backward')),
        opt.register_step_post_hook(lambda *_: at('in step')),
    ]
    try:
        for step in range(steps):
            if step == 1 and signal_file and rank == 0:
                open(signal_file, 'w').close()
            at('before forward')
            if fault and fault[:3] == ('skip', rank, step):
                continue
            loss = model(torch.randn(8, 512, device=device)).square().mean()
            at('after forward')
            opt.zero_grad()
            loss.backward()
            at('before step')
            opt.step()
            at('after step')
            sched.step()
    finally:
        for hook in hooks:
            hook.remove()

def check():
    total = torch.tensor([rank + 1.0], device=device)
    dist.all_reduce(total)
    tensors = [*model.parameters(), *(t for s in opt.state.values() for t in s.values())]
    digest = hashlib.md5(b''.join(t.detach().cpu().numpy().tobytes() for t in tensors))
    finite = all(t.isfinite().all() for t in tensors)
    graphs = torch._dynamo.utils.counters['stats']['unique_graphs']
    return total.item(), (digest.hexdigest(), sched.last_epoch), bool(finite), graphs
"""

MODEL = """
model = dn.wrap(Net(), compile={{'backend': {backend!r}}}, bucket_cap_mb=1)
opt = torch.optim.Adam(model.parameters())
sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9999)
train(3)
"""


class Soak:
    """One cluster, and the faults done to it."""

    def __init__(self, cluster: dn.Cluster, n: int, seed: int, folder: str) -> None:
        self.cluster, self.n, self.random = cluster, n, random.Random(seed)
        self.signal_file = os.path.join(folder, "training")
        self.baselines: dict[int, dict[str, float]] = {}
        self.ages: dict[int, int] = defaultdict(int)
        self.growth = dict.fromkeys(GROWTH, 0.0)

    def pids(self) -> list[int]:
        return [rank["pid"] for rank in self.cluster.status().to_dict()["ranks"]]

    def fault(self, kind: str, victim: int) -> float:
        """Inject one fault and recover. Returns the seconds from the fault to the report."""
        step, stage = self.random.randrange(3), self.random.choice(STAGES)
        struck = [time.monotonic()]
        if kind in ("raise", "skip"):
            code = f"train(3, {(kind, victim, step, stage)!r})"
        else:
            code = f"train(10**9, signal_file={self.signal_file!r})"
            target = (self.pids()[victim], signal.SIGKILL)
            target = target if kind == "kill" else (os.getpid(), signal.SIGINT)
            threading.Thread(
                target=self.strike, args=(*target, self.random.random() / 10, struck)
            ).start()
        try:
            self.cluster.run(code)
        except KeyboardInterrupt as error:
            found, report = ("interrupt", [victim]), str(error)
        except dn.RankError as error:
            names = {"raised": "raise", "deadlock": "skip", "died": "kill"}
            found, report = (names.get(error.kind), error.culprits), str(error)
        else:
            found, report = None, "no error"
        seconds = time.monotonic() - struck[-1]
        assert found == (kind, [victim]), f"{code} on rank {victim} gave:\n{report}"
        if kind == "kill":
            names, source = re.search(r"%ddp sync ([\w ]+) --from (\d+)", report).groups()
            self.cluster.sync(*names.split(), source=int(source))
            self.cluster.sync("train", "check", source=int(source))
        self.check(f"{code} on rank {victim}:\n{report}")
        return seconds

    def strike(self, pid: int, number: int, delay: float, struck: list[float]) -> None:
        while not os.path.exists(self.signal_file):
            time.sleep(0.005)
        os.remove(self.signal_file)
        time.sleep(delay)  # a random moment, some steps into the loop
        struck.append(time.monotonic())
        os.kill(pid, number)

    def check(self, story: str) -> None:
        for code in ("check()", "train(2); check()"):
            outputs = self.cluster.run(code)
            sums, states, finite, graphs = zip(
                *(ast.literal_eval(o.text) for o in outputs), strict=True
            )
            assert set(sums) == {self.n * (self.n + 1) / 2}, f"wrong sums {sums} after {story}"
            assert len(set(states)) == 1, f"unequal replicas {states} after {story}"
            assert all(finite), f"NaN after {story}"
            assert max(graphs) == 1, f"graphs {graphs} after {story}"
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                self.measure(process)

    def measure(self, process: psutil.Process) -> None:
        now = {
            "threads": process.num_threads(),
            "descriptors": process.num_fds(),
            "MiB": process.memory_info().rss / 2**20,
        }
        self.ages[process.pid] += 1
        if self.ages[process.pid] <= 8:  # the warm-up: the most that it has used so far
            seen = self.baselines.get(process.pid, now)
            self.baselines[process.pid] = {key: max(seen[key], now[key]) for key in now}
            return
        for key, allowed in GROWTH.items():
            grown = now[key] - self.baselines[process.pid][key]
            self.growth[key] = max(self.growth[key], grown)
            assert grown <= allowed, f"{process.cmdline()[-1][-40:]} grew by {grown:.0f} {key}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300, help="in all, shared among --ranks")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", default="aot_eager", help="torch.compile's backend")
    parser.add_argument(
        "--weights",
        type=int,
        nargs=4,
        default=[3, 2, 3, 1],
        metavar="W",
        help=f"how often each of {KINDS} comes",
    )
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & would ignore it

    for n in options.ranks:
        seconds = defaultdict(list)
        with dn.start(n) as cluster, tempfile.TemporaryDirectory() as folder:
            cluster.run(DEFINITIONS + MODEL.format(backend=options.backend))
            soak = Soak(cluster, n, options.seed + n, folder)
            deck = [k for k, w in zip(KINDS, options.weights, strict=True) for _ in range(w)]
            total = options.faults // len(options.ranks)
            for number in range(total):
                if number % len(deck) == 0:
                    soak.random.shuffle(deck)
                kind = deck[number % len(deck)]
                # The last rank is spared at first, so that one gets old enough to show growth.
                spared = kind == "kill" and number < total * 2 // 3
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                with contextlib.redirect_stdout(io.StringIO()):
                    seconds[kind].append(soak.fault(kind, soak.random.randrange(n - spared)))
                print(kind[0], end="", file=sys.stderr, flush=True)
            faulthandler.cancel_dump_traceback_later()
        print(f"\n{n} ranks: {total} faults passed")
        for kind, times in sorted(seconds.items()):
            median, worst = statistics.median(times), max(times)
            print(f"  {kind:9} {len(times):3}  median {median:.2f} s  worst {worst:.2f} s")
        print("  largest growth:", ", ".join(f"{v:.0f} {k}" for k, v in soak.growth.items()))


if __name__ == "__main__":
    main()

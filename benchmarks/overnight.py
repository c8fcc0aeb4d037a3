"""Injects faults into background cells that have retries, and compares each with a clean run.

    python benchmarks/overnight.py --faults 300 --ranks 2 3 --seed 0
    python -m tests.simulator 2 python benchmarks/overnight.py --ranks 2

The ranks are kept, and nothing is attached to them while the faults happen.
Each run trains with dropout, shuffling, BatchNorm, a scheduler and data of each rank's own, and
follows the manual's `load` pattern. Its final state must equal the clean run's, bit for bit.
"""

import argparse
import contextlib
import io
import json
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import ddp_notebook as dn

STEPS_PER_EPOCH, SAVE_EVERY, STRETCH = 10, 5, 5  # each stretch of steps has one fault
KINDS = ["kill", "kill", "kill all", "kill in save", "kill in repair", "network", "disk in save"]
SECONDS_PER_FAULT = 30

DEFINITIONS = """
import hashlib, json, os, signal, threading, time
import ddp_notebook as dn
from torch import nn

def claim(name):
    try:
        os.close(os.open(f"{folder}/{name}", os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def due(step, *kinds):
    fault = plan.get(str(step))
    if not fault or fault["kind"] not in kinds:
        return None
    mine = fault["kind"] == "kill all" or fault["rank"] == rank
    return fault if mine and claim(f"fired-{step}-{rank}") else None

def inject(step):
    if fault := due(step, "kill", "kill in save"):
        timer = threading.Timer(fault["delay"], die)
        timer.start()
        return timer
    if due(step, "kill all"):
        die()
    if due(step, "network"):
        raise ConnectionResetError(104, "Connection reset by peer")
    if fault := due(step, "kill in repair"):
        open(f"{folder}/victim-{fault['other']}", "w").write(str(fault["delay"]))
        die()

def await_repair():
    # A rank that is marked dies a moment after it is freed, while the group is formed again.
    if os.path.exists(path := f"{folder}/victim-{rank}"):
        delay = float(open(path).read() or 0)
        os.remove(path)
        threading.Timer(20 * delay, die).start()

class Disk:
    step = 0
    def state_dict(self):
        if due(self.step, "disk in save"):
            raise OSError(5, "Input/output error")
        return {}
    def load_state_dict(self, state):
        pass

def digest():
    states = [t for state in opt.state.values() for t in state.values()]
    tensors = [*model.state_dict().values(), *states, noise.get_state(), torch.get_rng_state()]
    data = b"".join(t.detach().cpu().numpy().tobytes() for t in tensors)
    return hashlib.sha256(data + repr((schedule.get_last_lr(), totals)).encode()).hexdigest()
"""
SETUP = """
torch.manual_seed(seed)
layers = [nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 64)]
model = dn.wrap(nn.Sequential(*layers, nn.Tanh(), nn.Linear(64, 1)), compile=False)
opt = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(opt, 7, 0.9)
data = torch.utils.data.TensorDataset(*torch.randn(40 * world_size, 17).split([16, 1], 1))
train = dn.loader(data, batch_size=4, shuffle=True, seed=seed)
torch.manual_seed(seed + 1 + rank)
shift, noise = torch.randn(16), torch.Generator().manual_seed(rank)
totals, disk = dn.track({"loss": 0.0}, per_rank=True), Disk()
"""
TRAIN = """
run = dict(model=model, opt=opt, schedule=schedule, train=train)
run |= dict(noise=noise, totals=totals, disk=disk)
ckpt = f"{folder}/ckpt"
at = dn.load(ckpt, **run) if os.path.exists(f"{ckpt}/checkpoint.json") else dict(epoch=0, step=0)
step = at["step"]
while not os.path.exists(f"{folder}/go"):
    time.sleep(0.01)
try:
    for epoch in range(at["epoch"], epochs):
        for x, y in train:
            timer = inject(step)
            x = x + shift + 0.1 * torch.randn(x.shape, generator=noise)
            opt.zero_grad()
            loss = (model(x.to(device)) - y.to(device)).square().mean()
            loss.backward()
            opt.step()
            schedule.step()
            totals["loss"] += loss.item()
            dn.log(loss=loss, step=step)
            disk.step = step
            step += 1
            if step % save_every == 0:
                dn.save(ckpt, **run, epoch=epoch, step=step)
            if timer:
                timer.join()
finally:
    await_repair()
dist.barrier()
open(f"{folder}/done", "w").close()
"""


def draw_plan(draw: random.Random, faults: int, ranks: int) -> dict[str, dict[str, object]]:
    """One fault in each stretch, by its step. A save comes at the end of a stretch's last step."""
    plan: dict[str, dict[str, object]] = {}
    for number in range(faults):
        kind, (rank, other) = draw.choice(KINDS), draw.sample(range(ranks), 2)
        # Never at a stretch's first step, which a survivor may count as the last fault's.
        offset = STRETCH - 1 if kind.endswith("in save") else draw.randrange(2, STRETCH - 1)
        delay = draw.uniform(0.003, 0.02) if kind == "kill in save" else draw.uniform(0, 0.005)
        fault = {"kind": kind, "rank": rank, "other": other, "delay": delay}
        plan[str(number * STRETCH + offset)] = fault
    return plan


def begin(cluster: dn.Cluster, folder: Path, plan: object, seed: int, epochs: int) -> None:
    folder.mkdir()
    values = {"folder": str(folder), "plan": plan, "seed": seed, "epochs": epochs}
    cluster.push(values | {"save_every": SAVE_EVERY})
    cluster.run(SETUP)
    cluster.run(TRAIN, background=True, retries=4 * epochs * STEPS_PER_EPOCH)


def result(cluster: dn.Cluster, seconds: float) -> tuple[object, str]:
    """The final state with the chart's values, and the cell's output."""
    text = cluster.wait(seconds)[0].text
    points = cluster.metrics().to_dict()["loss"]
    cluster.run("final = digest()")
    return (cluster.gather("final"), points["steps"], points["ranks"]), text


def soak(options: argparse.Namespace, ranks: int, faults: int, root: Path) -> Counter[str]:
    draw, counts = random.Random(f"{options.seed} {ranks}"), Counter[str]()
    name = f"overnight-{os.getpid()}"
    cluster = dn.start(ranks, keep="10m", name=name)
    try:
        cluster.run(DEFINITIONS)
        while (left := faults - counts["faults"]) > 0:
            number, seed = counts["runs"], draw.randrange(2**30)
            plan = draw_plan(draw, min(left, options.per_run), ranks)
            epochs = len(plan) * STRETCH // STEPS_PER_EPOCH + 1
            seconds = SECONDS_PER_FAULT * (len(plan) + 1)
            begin(cluster, clean := root / f"clean-{ranks}-{number}", {}, seed, epochs)
            (clean / "go").touch()
            expected, _ = result(cluster, seconds)

            began, folder = time.monotonic(), root / f"faulty-{ranks}-{number}"
            with cluster:  # leaving detaches
                begin(cluster, folder, plan, seed, epochs)
            (folder / "go").touch()
            while not (folder / "done").exists() and time.monotonic() < began + seconds:
                time.sleep(0.05)
            unattended = (folder / "done").exists()
            cluster = dn.attach(name)
            if not unattended:
                cluster.wait(SECONDS_PER_FAULT)  # which raises the report, if there is one
                raise AssertionError("The run ended only once a kernel was attached.")
            found, text = result(cluster, seconds)
            fired = {path.name.split("-")[1] for path in folder.glob("fired-*")}
            assert fired == set(plan), f"These faults never came: {set(plan) - fired}"
            assert found == expected, f"Run {number} differs.\n{json.dumps(plan)}\n{text}"
            counts.update(str(fault["kind"]) for fault in plan.values())
            retries = len(set(re.findall(r"Retry (\d+) of", text)))
            counts.update(faults=len(plan), runs=1, retries=retries)
            took = time.monotonic() - began
            line = (
                f"{ranks} ranks, run {number}: {len(plan)} faults, {retries} retries, {took:.1f} s"
            )
            print(f"{line}, equal", file=sys.__stdout__, flush=True)
    finally:
        cluster.stop()
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300, help="in all, over the sizes of --ranks")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--per-run", type=int, default=15, help="the faults in one cell")
    options, counts = parser.parse_args(), Counter[str]()
    if simulated := os.environ.get("SIMULATED_GPUS"):
        options.ranks = [n for n in options.ranks if n <= int(simulated)] or [int(simulated)]
    with tempfile.TemporaryDirectory(prefix="overnight-") as root:
        for position, ranks in enumerate(options.ranks):
            share = len(range(position, options.faults, len(options.ranks)))
            with contextlib.redirect_stdout(io.StringIO()):  # the cells' own output
                counts += soak(options, ranks, share, Path(root))
    print(f"All runs equal their fault-free ones: {json.dumps(dict(sorted(counts.items())))}")


if __name__ == "__main__":
    main()

"""Inject seeded faults into seeded training programs, and check all their state after each.

    python benchmarks/soak.py --faults 1000 --ranks 2 3
    python benchmarks/soak.py --faults 200 --background

Exits with an error on a hang, a wrong verdict, state that a fault-free run would not have, a
recompile, or growth in threads, descriptors or memory.

Every eighth fault draws a new program. After each fault the ranks must be equal bit for bit, and
within 1e-7 of a fault-free run in one process, in float64. A time is from the last signal until the
fault is repaired and reported. With `--background` the ranks are kept, and the faults include
failing `--now` cells and a SIGKILL of the kernel.
"""

import argparse
import contextlib
import ctypes
import faulthandler
import functools
import gc
import io
import os
import random
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from pathlib import Path

import programs
import psutil
import torch

import ddp_notebook as dn

HANG_SECONDS = 180
FAULTS_PER_PROGRAM = 8
GROWTH = {"threads": 2, "descriptors": 4, "MiB": 64}  # allowed, after the warm-up
DECK = (
    *["raise"] * 6,
    *["skip"] * 2,
    *["interrupt"] * 2,
    "kill",
    "interrupt in recovery",
    "kill in recovery",
    "interrupt in transfer",
    "kill in transfer",
)
# On kept ranks, with cells in the background.
BACKGROUND_DECK = ("raise", "skip", "kill", "steer", "steer", "kill the kernel", "kill the kernel")
LOOK = "[run.state() for run in runs_in(held)]; dist.barrier()"
BAD_LOOKS = ("assert rank; dist.barrier()", "if rank: dist.barrier()", "1 / 0")
OTHER_KERNEL = f"""
import contextlib, random, sys
import ddp_notebook as dn
cluster = dn.attach(sys.argv[1], force=True)
cluster.run(sys.argv[2], background=True)
print('\\nstarted', flush=True)
while '10**9' in sys.argv[2]:
    cluster.run({LOOK!r}, now=True)
input()
"""
CHECK = """
total = torch.tensor([rank + 1.0]); dist.all_reduce(total)
if rank < 2: dist.barrier(first_two)
found = {
    'total': total.item(),
    'steps': [run.steps for run in runs_in(held)],
    'states': [run.state() for run in runs_in(held)],
    'graphs': torch._dynamo.utils.counters['stats']['unique_graphs'],
}"""


class Soak:
    """One cluster, and the faults done to it."""

    WARM_UP = 8  # faults

    def __init__(self, cluster: dn.Cluster, n: int, seed: int, folder: str) -> None:
        self.cluster, self.n, self.random = cluster, n, random.Random(seed)
        self.signal_file = os.path.join(folder, "training")
        self.baselines: dict[int, dict[str, float]] = {}
        self.ages: dict[int, int] = defaultdict(int)
        self.growth, self.code = dict.fromkeys(GROWTH, 0.0), ""
        cluster.run(Path(programs.__file__).read_text())
        cluster.run("first_two = dist.new_group([0, 1]); again = dist.new_group(range(world_size))")
        cluster.push({"big": torch.zeros(1 << 22)})  # the first large one starts ZeroMQ's threads

    def begin_program(self) -> None:
        seed = self.random.randrange(10**6)
        self.program = container, recipes = programs.draw(seed)
        self.references = [programs.Run(recipe, alone=self.n) for recipe in recipes]
        self.cluster.run(
            f"held = hold({container!r}, [Run(each, group=again) for each in draw({seed})[1]])\n"
            "train(held, 3)"
        )
        self.graphs: dict[int, int] = {}
        self.check("the start")

    def pids(self) -> list[int]:
        return [rank["pid"] for rank in self.cluster.status().to_dict()["ranks"]]

    def fault(self, kind: str, victim: int) -> float:
        """Inject one fault and recover. Returns the seconds from the fault to the report."""
        if self.random.random() < 0.1:
            self.cluster.run("[run.unfreeze() for run in runs_in(held)];")
            for reference in self.references:
                reference.unfreeze()
        self.struck, self.pid_of = [time.monotonic()], self.pids()
        self.dead: set[int] = set()
        story = self.in_transfer(kind, victim) if "transfer" in kind else self.in_cell(kind, victim)
        seconds = time.monotonic() - self.struck[-1]
        story += self.follow_advice(story)
        self.check(f"{kind} on rank {victim}:\n{story}")
        return seconds

    def in_cell(self, kind: str, victim: int) -> str:
        rng = self.random
        place = (victim, rng.randrange(3), rng.randrange(len(self.references)))
        if kind in ("interrupt", "kill") or (
            kind == "kill in recovery" and self.n > 2 and rng.random() < 0.5
        ):
            code = f"train(held, 10**9, signal_file={self.signal_file!r})"
            strikes = [(rng.random() / 10, None if kind == "interrupt" else victim)]
            if kind == "kill in recovery":
                strikes.append(
                    (rng.random(), rng.choice([r for r in range(self.n) if r != victim]))
                )
        else:
            fault = ("skip" if kind == "skip" else "raise", *place, rng.choice(programs.STAGES))
            code = f"open({self.signal_file!r}, 'w').close() if rank == {victim} else 0\n"
            code = code * ("recovery" in kind) + f"train(held, 3, {fault!r})"
            # One rank that did nothing wrong survives, or there would be no whole step to keep.
            strikes = [(rng.random() * 0.4, victim if "kill" in kind else None)] * (
                "recovery" in kind
            )
        self.code = code
        error = self.under(strikes, lambda: self.cluster.run(code), self.signal_file)
        story = f"{code}\n{error}"
        expected = {"raise": "raised", "skip": "deadlock", "kill": "died"}
        if kind in expected:
            found = (getattr(error, "kind", None), getattr(error, "culprits", None))
            assert found == (expected[kind], [victim]), story
        elif kind == "interrupt":
            assert isinstance(error, KeyboardInterrupt), story
        else:
            assert error is not None, story
        return story

    def in_transfer(self, kind: str, victim: int) -> str:
        cluster, verb = self.cluster, self.random.choice(["push", "pull", "sync"])
        cluster.run("big = torch.zeros(1 << 22)")
        source, self.code = (victim + 1) % self.n, verb

        def transfer() -> None:
            while True:
                if verb == "push":
                    cluster.push({"big": torch.ones(1 << 22)})
                elif verb == "pull":
                    assert not cluster.pull("big", rank=victim).any()
                else:
                    cluster.sync("big", "held", source=self.random.choice([source, victim]))

        error = self.under(
            [(self.random.random() / 5, victim if "kill" in kind else None)], transfer
        )
        story = f"{verb}\n{error}"
        story += self.follow_advice(story)
        sums = cluster.run("print(int(big.sum())); del big")
        assert {output.text for output in sums} in ({"0\n"}, {f"{1 << 22}\n"}), story
        return story

    def under(self, strikes: list, work, signal_file: str | None = None) -> BaseException | None:
        """Do the work while a thread kills ranks or interrupts it, and return what it raised."""

        def strike() -> None:
            while signal_file and not os.path.exists(signal_file):
                time.sleep(0.002)
            if signal_file:
                os.remove(signal_file)
            for delay, rank in strikes:
                time.sleep(delay)  # a random moment
                self.struck.append(time.monotonic())
                if rank is None:
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                else:
                    os.kill(self.pid_of[rank], signal.SIGKILL)
                    self.dead.add(rank)

        striker, raised = threading.Thread(target=strike if strikes else None), None
        try:
            try:
                striker.start()
                work()
            except (KeyboardInterrupt, RuntimeError, dn.RankError) as error:
                raised = error
            while striker.is_alive():
                time.sleep(0.002)
        except KeyboardInterrupt as error:  # it came after the recovery
            raised = raised or error
        striker.join()
        return raised

    def follow_advice(self, story: str) -> str:
        """After a death, run the line that the report gives."""
        later = ""
        while any(self.pids()[rank] == self.pid_of[rank] for rank in self.dead):
            try:  # the death came too late for the first report
                self.cluster.run("pass")
            except dn.RankError as error:
                later += f"\n{error}"
                assert later.count("was not run") <= len(self.dead), story + later
        if self.dead:
            source = re.findall(r"^    %ddp sync --from (\d+)", story + later, re.MULTILINE)[-1]
            self.cluster.sync(source=int(source))
            if {0, 1} <= self.dead:  # no rank remembers that group
                self.cluster.run("first_two = dist.new_group([0, 1])")
            self.dead = set()
        return later

    def check(self, story: str) -> None:
        story = f"{story}\nin {self.program}"
        # A death may cut a copy short. The sync that follows it has then done the rest.
        assert not re.search("Not repaired(?!.*copying did not finish)", story), story
        for code in (CHECK, f"train(held, 2){CHECK}"):
            try:
                self.cluster.run(code)
            except dn.RankError as error:
                raise AssertionError(f"The next cell failed after {story}") from error
            found = self.cluster.gather("found")
            assert {each["total"] for each in found} == {self.n * (self.n + 1) / 2}, story
            for position, reference in enumerate(self.references):
                steps = {each["steps"][position] for each in found}
                assert len(steps) == 1, f"ranks at steps {steps} after {story}"
                assert min(steps) >= reference.steps, f"steps were lost after {story}"
                while reference.steps < min(steps):
                    reference.step()
                states = [each["states"][position] for each in found]
                for rank, state in enumerate(states):
                    where = f"model {position} on rank {rank} after {story}"
                    same(state, states[0], 0, f"unlike rank 0's: {where}")
                    same(state, reference.state(), 1e-7, f"unlike a fault-free run's: {where}")
        for pid, each in zip(self.pids(), found, strict=True):
            if pid not in self.graphs and self.compiles():  # compiling takes memory for good
                self.ages.pop(pid, None)
            assert self.graphs.setdefault(pid, each["graphs"]) == each["graphs"], story
        # An error's frames may hold a transfer's buffers, and glibc keeps what they have freed.
        gc.collect()
        if sys.platform == "linux":
            ctypes.CDLL(None).malloc_trim(0)
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                self.measure(process)

    def processes(self) -> list[psutil.Process]:
        return [psutil.Process(), *psutil.Process().children(recursive=True)]

    def compiles(self) -> bool:
        return any(recipe.wrapping == "compiled" for recipe in self.program[1])

    def measure(self, process: psutil.Process) -> None:
        now = {
            "threads": process.num_threads(),
            "descriptors": process.num_fds(),
            "MiB": process.memory_info().rss / 2**20,
        }
        self.ages[process.pid] += 1
        if self.ages[process.pid] <= self.WARM_UP:  # the warm-up: the most that it has used so far
            seen = self.baselines.get(process.pid, now)
            self.baselines[process.pid] = {key: max(seen[key], now[key]) for key in now}
            return
        for key in GROWTH:
            grown = now[key] - self.baselines[process.pid][key]
            self.growth[key] = max(self.growth[key], grown)


class BackgroundSoak(Soak):
    """The same for cells in the background, which are also steered and lose their kernel."""

    WARM_UP = 2 * len(BACKGROUND_DECK)

    def processes(self) -> list[psutil.Process]:
        agent = psutil.Process(self.pids()[0]).parent().parent()
        coordinator = agent.parent()
        return [psutil.Process(), coordinator, *coordinator.children(recursive=True)]

    def in_cell(self, kind: str, victim: int) -> str:
        rng, cluster = self.random, self.cluster
        fault = rng.choice(["raise", "skip", ""]) if kind == "kill the kernel" else kind
        place = (victim, rng.randrange(3), rng.randrange(len(self.references)))
        code = "train(held, 10**9)"
        if fault in ("raise", "skip"):
            code = f"train(held, 3, {(fault, *place, rng.choice(programs.STAGES))!r})"
        self.code = code
        if kind == "kill the kernel":
            cluster = self.lose_the_kernel(code)
        else:
            cluster.run(code, background=True)
        if "10**9" in code:
            self.steer(victim, dies=kind == "kill")
        error = self.under([], cluster.wait)
        story = f"{code}\n{error}"
        if expected := {"raise": "raised", "skip": "deadlock", "kill": "died"}.get(fault):
            assert (getattr(error, "kind", None), error.culprits) == (expected, [victim]), story
        else:
            assert isinstance(error, KeyboardInterrupt), story
        return story

    def steer(self, victim: int, *, dies: bool) -> None:
        for _ in range(3):
            if self.random.random() < 0.5:
                self.cluster.run(LOOK, now=True)
            else:
                bad = self.random.choice(BAD_LOOKS)
                error = self.under([], lambda bad=bad: self.cluster.run(bad, now=True))
                assert isinstance(error, dn.RankError), bad
                assert "in the background" not in str(error), f"{bad} ended the run: {error}"
        self.struck.append(time.monotonic())
        if dies:
            os.kill(self.pid_of[victim], signal.SIGKILL)
            self.dead.add(victim)
        else:
            self.cluster.interrupt()

    def lose_the_kernel(self, code: str) -> dn.Cluster:
        """Have another process start the cell, kill that at a random moment, and attach again."""
        command = [sys.executable, "-c", OTHER_KERNEL, self.cluster.plan.settings.name, code]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as kernel:
            assert b"started\n" in kernel.stdout
            threading.Thread(target=kernel.stdout.read).start()
            time.sleep(self.random.random() * 0.6)  # in training, a pause, the abort or the repair
            kernel.kill()
        self.cluster = dn.attach(self.cluster.plan.settings.name)
        return self.cluster


def same(found: dict, expected: dict, tolerance: float, story: str) -> None:
    try:
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
    except AssertionError as error:
        raise AssertionError(f"{error}\nThe state is {story}") from None


def describe_hang(soak: Soak, kind: str, said: io.StringIO) -> None:
    """Print what the cluster is doing, shortly before a hang ends the process."""
    show = functools.partial(print, file=sys.__stderr__, flush=True)
    show(f"\n{kind} hangs in {soak.program}:\n{soak.code}\n{said.getvalue()[-3000:]}")
    show(soak.cluster.status())
    show(soak.cluster.logs())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=1000, help="in all, shared among --ranks")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", nargs="+", choices={*DECK, *BACKGROUND_DECK})
    parser.add_argument("--background", action="store_true", help="on kept ranks, with steering")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & would ignore it
    # Otherwise glibc keeps a few of a transfer's freed buffers, which would pass for a leak.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(1 << 20)
    torch.set_num_threads(1)
    gc.freeze()  # so that collecting is quick
    warnings.simplefilter("ignore")

    for n in options.ranks:
        seconds, said = defaultdict(list), io.StringIO()
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            cluster = dn.start(n, device="cpu", keep="1m" if options.background else None)
            soak = (BackgroundSoak if options.background else Soak)(
                cluster, n, options.seed + n, folder
            )
            stack.callback(lambda soak=soak: soak.cluster.stop())
            deck = list(options.kinds or (BACKGROUND_DECK if options.background else DECK))
            total = options.faults // len(options.ranks)
            for number in range(total):
                if number % len(deck) == 0:
                    soak.random.shuffle(deck)
                kind = deck[number % len(deck)]
                # The last rank is spared at first, so that one gets old enough to show growth.
                spared = "kill" in kind and number < total // 2
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                watch = threading.Timer(HANG_SECONDS / 4, describe_hang, [soak, kind, said])
                watch.daemon = True
                watch.start()
                with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
                    if number % FAULTS_PER_PROGRAM == 0:
                        soak.begin_program()
                    seconds[kind].append(soak.fault(kind, soak.random.randrange(n - spared)))
                watch.cancel()
                watch.join()
                assert not re.search("diverged|could not follow|Not ", said.getvalue()), (
                    said.getvalue()
                )
                said = io.StringIO()
                print(kind[0], end="", file=sys.stderr, flush=True)
            faulthandler.cancel_dump_traceback_later()
        print(f"\n{n} ranks: {total} faults passed")
        for kind, times in sorted(seconds.items()):
            median, worst = statistics.median(times), max(times)
            print(f"  {kind:21} {len(times):3}  median {median:.2f} s  worst {worst:.2f} s")
        print("  largest growth:", ", ".join(f"{v:.0f} {k}" for k, v in soak.growth.items()))
        assert all(soak.growth[key] <= allowed for key, allowed in GROWTH.items()), "too much"


if __name__ == "__main__":
    main()

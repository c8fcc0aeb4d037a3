"""Inject seeded faults into a training loop, and compare what survives with a run that had none.

    python -m tests.simulator 4 python benchmarks/weights.py --faults 300 --ranks 2 4
    python benchmarks/weights.py --fsdp --backend gloo

After each fault the replicas and their optimizer state must equal the fault-free run's at some
whole step. Training must then go on to that run's last step, bit for bit. Half of the faults come
with DDP_NOTEBOOK_RUN_AHEAD=1, and only then may the report call the weights suspect instead.
FSDP2's shards are not repaired, so they may also be a step apart, if the report says so. On real
GPUs, leave out the simulator and pass --no-network-errors.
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
import time
from collections import Counter, defaultdict

import ddp_notebook as dn

HANG_SECONDS = 180
STEPS = 10
DECK = {"raise": 8, "stop early": 3, "interrupt": 4, "network error": 2, "kill": 2, "assert": 1}
VERDICTS = {"stop early": "deadlock", "network error": "deadlock", "kill": "died"}
STAGES = ("before forward", "after forward", "in backward", "before step", "in step", "after step")
OPTIMIZERS = (
    "Adam(weights)",
    "AdamW(weights, fused=True)",
    "NAdam(weights)",
    "SGD(weights, 0.1, 0.9)",
)

DEFINITIONS = """
import contextlib, copy, ctypes, hashlib, os, signal, time
import ddp_notebook as dn

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(3))
    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return x

torch.manual_seed(0)
first = Net()
first.layers[0].bias.requires_grad_(False)
def local(tensor):
    return tensor.to_local() if hasattr(tensor, 'to_local') else tensor
{model}
start = [local(p.detach()).cpu().clone() for p in model.parameters()]
torch.manual_seed(1 + rank)
data = torch.randn({steps}, 2, 4, 32).to(device)

def reset(optimizer):
    global opt, sched
    for each in (model, ema):
        for p, value in zip(each.parameters(), start):
            local(p.detach()).copy_(value)
    weights = [p for p in model.parameters() if p.requires_grad]
    opt = eval('torch.optim.' + optimizer)
    sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)

def digest(tensors):
    parts = (local(t.detach()).cpu().numpy().tobytes() for t in tensors)
    return hashlib.md5(b''.join(parts)).hexdigest()

def state():
    entries = (opt.state[p] for p in opt.param_groups[0]['params'] if p in opt.state)
    tensors = [entry[key] for entry in entries for key in sorted(entry)]
    averages = [digest([p]) for p in ema.parameters()]
    return digest([*model.parameters(), *tensors]), averages, sched.last_epoch

def train(steps, micro, habit, fault=(None,) * 4, lag=0):
    def at(stage):
        if fault[1:] != (rank, step, stage):
            return
        match fault[0]:
            case 'raise': raise ValueError(stage)
            case 'interrupt': os.kill({notebook}, signal.SIGINT)
            case 'kill': os.kill(os.getpid(), signal.SIGKILL)
            case 'assert': data[torch.tensor([99]).to(device, non_blocking=True)]
            case 'network error': ctypes.CDLL(None).simulate_network_error()
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(in_backward(lambda *_: at('in backward')))
        hooks.enter_context(opt.register_step_post_hook(lambda *_: at('in step')))
        for step in steps:
            if fault[:3] == ('stop early', rank, step):
                return
            if lag: torch.cuda._sleep(lag)  # so that the GPU is behind even before the fault
            opt.zero_grad()
            for part in range(micro):
                with averaging(part == micro - 1):
                    at('before forward')
                    loss = model(data[step, part]).square().mean()
                    at('after forward')
                    loss.backward()
            at('before step')
            opt.step()
            at('after step')
            sched.step()
            for old, new in zip(ema.parameters(), model.parameters()):
                old.lerp_(local(new.detach()), 0.1)
            if habit == 'metric': dist.all_reduce(loss.detach().clone())
            if habit == 'item': loss.item()
    while fault[0] == 'interrupt':
        time.sleep(0.01)

def reference(optimizer, micro):
    reset(optimizer)
    states = [state()]
    for step in range({steps}):
        train([step], micro, None)
        states.append(state())
    return states
"""
DDP = """
model = dn.wrap(copy.deepcopy(first), compile={choice} and dict(backend='aot_eager'),
                bucket_cap_mb=0.004)
ema = copy.deepcopy(first).to(device).requires_grad_(False)
in_backward = model.module.layers[1].weight.register_hook
def averaging(on):
    return contextlib.nullcontext() if on else model.no_sync()
"""
FSDP = """
from torch.distributed.fsdp import fully_shard
mesh = dist.device_mesh.init_device_mesh(device.type, (world_size,))
model = copy.deepcopy(first).to(device)
for unit in (*model.layers[:2], model):
    fully_shard(unit, mesh=mesh, reshard_after_forward={choice})
ema = torch.nn.ParameterList(local(p.detach()).clone() for p in model.parameters())
ema.requires_grad_(False)
def in_backward(call):
    return model.layers[1].register_forward_hook(lambda _, __, y: y.register_hook(call) and None)
def averaging(on):
    model.set_requires_gradient_sync(on)
    return contextlib.nullcontext()
"""


class Trial:
    """One cluster, and the faults done to it."""

    MODEL = DDP

    def __init__(self, cluster: dn.Cluster, n: int, seed: int, lag: int) -> None:
        self.cluster, self.n, self.random, self.lag = cluster, n, random.Random(seed), lag
        # Each rank's state at each step, by program.
        self.references: dict[tuple[str, int], list[list[tuple[str, list[str], int]]]] = {}
        self.counts: Counter[str] = Counter()
        self.define()

    def define(self) -> None:
        model = self.MODEL.format(choice=self.random.choice([False, True]))
        self.cluster.run(DEFINITIONS.format(model=model, steps=STEPS, notebook=os.getpid()))
        self.references.clear()

    def values(self, code: str, ranks: list[int] | None = None) -> list:
        outputs = self.cluster.run(f"print(repr({code}))", ranks=ranks)
        return [ast.literal_eval(output.text.splitlines()[-1]) for output in outputs]

    def fault(self, kind: str) -> float:
        """Inject one fault, and check what is left. Returns the seconds until its report."""
        draw = self.random
        program = optimizer, micro = draw.choice(OPTIMIZERS), draw.choice([1, 2])
        if program not in self.references:
            self.references[program] = self.values(f"reference{program}")
        # The last step is spared, since nothing after it would notice a fault.
        victim, step = draw.randrange(self.n), draw.randrange(STEPS - 1)
        fault = (kind, victim, step, draw.choice(STAGES))
        habit, lag = draw.choice([None, None, "metric", "item"]), draw.choice([0, self.lag])
        # DDP waits for the GPU in a reducer's first ten steps. After them the CPU gets far ahead.
        self.cluster.run(f"reset({optimizer!r}); train([0] * {draw.choice([0, 11])}, 1, None)")
        runs_ahead = draw.choice([0, 1])
        # Without the barrier, one rank's fault could stop another halfway through `reset`.
        code = (
            f"os.environ['DDP_NOTEBOOK_RUN_AHEAD'] = '{runs_ahead}'; "
            f"reset({optimizer!r}); dist.barrier(); "
            f"train(range({STEPS}), {micro}, {habit!r}, {fault}, {lag})"
        )
        began = time.monotonic()
        try:
            self.cluster.run(code)
        except KeyboardInterrupt as error:
            found, report = "interrupt", str(error)
        except dn.RankError as error:
            found, report = (error.kind, error.culprits), str(error)
        else:
            found, report = None, "no error"
        seconds, story = time.monotonic() - began, f"{code}:\n{report}"
        expected = [
            "interrupt" if kind == "interrupt" else (VERDICTS.get(kind, "raised"), [victim])
        ]
        # The rank raises a network error itself, if it runs a forward after that was noticed.
        assert found in expected + [("raised", [victim])] * (kind == "network error"), story

        if kind == "assert":
            with contextlib.redirect_stdout(io.StringIO()) as said:
                self.cluster.restart(ranks=[victim])
            story += said.getvalue()
        replaced = kind in ("kill", "assert")
        if "suspect" in story:
            assert runs_ahead, f"suspect weights under the default waits after {story}"
            self.counts["suspect"] += 1
        else:
            self.counts["undone"] += "have been undone" in story
            self.check(program, victim if replaced else None, story)
        if replaced:
            self.define()
        return seconds

    def check(self, program: tuple[str, int], replaced: int | None, story: str) -> None:
        reference = self.references[program][0]
        survivors = [rank for rank in range(self.n) if rank != replaced]
        weights, averages, epochs = zip(*self.values("state()", survivors), strict=True)
        steps = [step for step, each in enumerate(reference) if {each[0]} == set(weights)]
        assert steps, f"the replicas are at no whole step after {story}"
        # Tensor by tensor, since an Interrupt may come halfway through the loop that updates them.
        good = {digest for each in reference for digest in each[1]}
        assert set().union(*averages) <= good, f"a spoilt EMA after {story}"
        # An Interrupt, or an error on the only rank that got so far, may come before sched.step().
        assert set(epochs) in ({steps[0]}, {steps[0] - 1}), f"schedulers at {epochs} after {story}"
        if replaced is not None:
            self.cluster.sync(source=int(re.search(r"%ddp sync --from (\d+)", story)[1]))
            assert (
                self.values("len(opt.state)")
                == self.values("len(opt.state)", survivors)[:1] * self.n
            )
            return
        self.cluster.run(
            f"{'sched.step(); ' * (steps[0] - epochs[0])}"
            f"train(range({steps[0]}, {STEPS}), {program[1]}, None)"
        )
        last = {each[0] for each in self.values("state()")}
        assert last == {reference[-1][0]}, f"training went another way after {story}"


class ShardedTrial(Trial):
    """The same under FSDP2, where each rank has state of its own and a dead rank's is lost."""

    MODEL = FSDP

    def check(self, program: tuple[str, int], replaced: int | None, story: str) -> None:
        survivors = [rank for rank in range(self.n) if rank != replaced]
        steps = set()
        for rank, (shards, averages, _) in zip(
            survivors, self.values("state()", survivors), strict=True
        ):
            weights, good, _ = zip(*self.references[program][rank], strict=True)
            assert shards in weights, f"rank {rank}'s shards are at no whole step after {story}"
            assert set(averages) <= set().union(*good), f"a spoilt EMA after {story}"
            steps.add(weights.index(shards))
        if replaced is not None:
            return
        if len(steps) > 1:
            assert "is sharded" in story, f"shards at steps {steps}, unreported, after {story}"
            self.counts["apart"] += 1
            return
        [step] = steps
        self.cluster.run(
            f"while sched.last_epoch < {step}: sched.step()\n"
            f"train(range({step}, {STEPS}), {program[1]}, None)"
        )
        last = [each[0] for each in self.values("state()")]
        expected = [each[-1][0] for each in self.references[program]]
        assert last == expected, f"training went another way after {story}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=300, help="in all, shared among --ranks")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-network-errors", action="store_true", help="they need the simulator")
    parser.add_argument("--fsdp", action="store_true", help="shard the model, in place of DDP")
    parser.add_argument("--backend", choices=["nccl", "gloo"], default="nccl")
    options = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & would ignore it
    on_gpus, kinds = options.backend == "nccl", Counter(DECK)
    if not on_gpus:
        del kinds["assert"]
    if options.no_network_errors or not on_gpus:
        del kinds["network error"]
    deck, make = list(kinds.elements()), ShardedTrial if options.fsdp else Trial

    for n in options.ranks:
        seconds, total = defaultdict(list), options.faults // len(options.ranks)
        with dn.start(n, backend=options.backend, device=None if on_gpus else "cpu") as cluster:
            trial = make(cluster, n, options.seed + n, lag=10**7 if on_gpus else 0)
            for number in range(total):
                if number % len(deck) == 0:
                    trial.random.shuffle(deck)
                kind = deck[number % len(deck)]
                faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
                with contextlib.redirect_stdout(io.StringIO()):
                    seconds[kind].append(trial.fault(kind))
                print(kind[0], end="", file=sys.stderr, flush=True)
            faulthandler.cancel_dump_traceback_later()
        print(
            f"\n{n} ranks: {total} faults passed, {trial.counts['suspect']} suspect, "
            f"{trial.counts['undone']} with queued steps undone, "
            f"{trial.counts['apart']} with shards a step apart"
        )
        for kind, times in sorted(seconds.items()):
            median, worst = statistics.median(times), max(times)
            print(f"  {kind:13} {len(times):3}  median {median:.2f} s  worst {worst:.2f} s")


if __name__ == "__main__":
    main()

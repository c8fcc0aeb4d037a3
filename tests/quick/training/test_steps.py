"""The step clock and its hooks, with real DDP models in a group of this process alone."""

import random
import threading
import weakref
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ddp_notebook as dn
from ddp_notebook._compat import patches
from ddp_notebook.engine.features import throughput
from ddp_notebook.training import model_records
from ddp_notebook.training.data import passes
from ddp_notebook.training.steps.batches import BatchTracker
from ddp_notebook.training.steps.clock import StepClock
from ddp_notebook.training.steps.hooks import StepHooks
from ddp_notebook.training.steps.listener import StepListener

X = torch.ones(2)


@pytest.fixture
def hooks(monkeypatch):
    """Hooks that are removed after the test."""
    for owner, name in [*patches.backward.places(), *patches.next_batch.places()]:
        monkeypatch.setattr(owner, name, getattr(owner, name))
    for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        module = import_module("torch.optim.optimizer")
        monkeypatch.setattr(module, name, getattr(module, name).copy())
    monkeypatch.setattr(passes, "before_batch", [])
    monkeypatch.setattr(model_records, "before_forward", [])
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    if formed := not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield StepHooks()
    if formed:
        dist.destroy_process_group()


class Log(list):
    def covers(self, optimizer):
        return True

    def note(self, undo, trainer, *, begins_step):
        self.append(undo)

    def undo_to(self, length):
        while len(self) > length:
            self.pop()()


class Trainer:
    def __init__(self):
        self.model = DistributedDataParallel(nn.Linear(2, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.record = model_records.of(self.model)

    def backward(self):
        self.model(X).sum().backward()

    def step(self):
        self.backward()
        self.optimizer.step()

    def counts(self, clock):
        own = clock.of(self.record)
        return own.forwards, own.steps, clock.steps(self.optimizer), bool(own.stepping)


class Recorder(StepListener):
    def __init__(self, name, seen):
        self.note = lambda event: seen.append(f"{event} {name}")

    def on_batch(self, record):
        self.note("batch")

    def on_forward(self, model):
        self.note("forward")

    def around_backward(self, backward, *args, **kwargs):
        self.note("backward")
        return backward(*args, **kwargs)

    def before_optimizer(self, optimizer, has_closure):
        self.note("before")

    def after_optimizer(self, optimizer):
        self.note("after")

    def on_step_end(self):
        self.note("end")


def attached(hooks, *after, log=None):
    hooks.attach(clock := StepClock(log), [clock, *after])
    return clock


def test_listeners_hear_each_event_once_and_in_their_order(hooks):
    seen, trainer = [], Trainer()
    attached(hooks, Recorder("a", seen), Recorder("b", seen))
    next(iter(dn.loader(range(4))))
    trainer.step()
    assert ", ".join(seen) == (
        "batch a, batch b, forward a, forward b, backward b, backward a, "
        "before a, before b, after a, after b, end a, end b"
    )


def test_a_step_that_an_earlier_listener_stops_has_not_begun(hooks):
    class Stopper(StepListener):
        def before_optimizer(self, optimizer, has_closure):
            raise KeyboardInterrupt

    hooks.attach(clock := StepClock(), [Stopper(), clock])
    with pytest.raises(KeyboardInterrupt):
        (trainer := Trainer()).step()
    assert (trainer.counts(clock), clock.iterations) == ((1, 0, 0, False), 0)


def test_a_gan_has_a_count_for_each_model_and_one_for_the_loop(hooks):
    clock, generator, critic = attached(hooks), Trainer(), Trainer()
    for _ in range(3):
        generator.backward()
        critic.step()
        critic.step()
        generator.optimizer.step()
        with torch.no_grad():
            generator.model(X)
    assert (generator.counts(clock), critic.counts(clock)) == ((3, 3, 3, False), (6, 6, 6, False))
    assert (clock.iterations, clock.most_steps) == (3, 6)


def test_a_thread_makes_steps_but_no_iterations(hooks):
    clock, trainer = attached(hooks), Trainer()
    (thread := threading.Thread(target=trainer.step)).start()
    thread.join()
    assert (trainer.counts(clock), clock.iterations) == ((1, 1, 1, False), 0)


@pytest.mark.parametrize(("failing_call", "is_mid_step"), [(1, False), (2, True)])
def test_a_step_has_begun_once_its_closure_has_returned(hooks, failing_call, is_mid_step):
    clock, trainer, calls = attached(hooks), Trainer(), []
    optimizer = torch.optim.LBFGS(trainer.model.parameters())

    def closure():
        calls.append(1 / (failing_call - 1 - len(calls)))
        (loss := trainer.model(X).square().sum()).backward()
        return loss

    with pytest.raises(ZeroDivisionError):
        optimizer.step(closure)
    assert bool(clock.of(trainer.record).stepping) == is_mid_step
    assert clock.steps(optimizer) == 0


@pytest.mark.parametrize("seed", range(10))
def test_undoing_the_log_gives_the_counts_of_that_moment(hooks, seed):
    draw, log, trainers = random.Random(seed), Log(), [Trainer(), Trainer()]
    clock, moments = attached(hooks, log=log), []
    for _ in range(12):
        moments.append((len(log), [each.counts(clock) for each in trainers]))
        draw.choice([Trainer.step, Trainer.backward])(draw.choice(trainers))
    for length, counts in reversed(moments):
        log.undo_to(length)
        assert [each.counts(clock) for each in trainers] == counts


def test_the_clock_keeps_nothing_that_the_log_has_dropped(hooks):
    clock, undo = attached(hooks, log=(log := Log())), Trainer().step
    undo()
    clock.if_undone(undo)
    trainer = weakref.ref(undo.__self__)
    del undo
    assert trainer()
    log.clear()
    assert trainer() is None


def test_a_pass_counts_as_used_up_to_its_last_step_that_stands(hooks):
    clock, trainer = StepClock(log := Log()), Trainer()
    hooks.attach(clock, [clock, batches := BatchTracker(clock)])
    lengths, loop = [], iter(dn.loader(range(9)))
    for _ in range(3):
        next(loop)
        trainer.step()
        lengths.append(len(log))
    next(loop)
    assert batches.training.used[0] == 4
    batches.note_failure()
    assert batches.training.used[0] == 3
    log.undo_to(lengths[0])
    assert batches.training.used[0] == 1


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("change", ["replaced once", "replaced always", "by turns", "two at once"])
def test_the_pace_counts_each_step_whichever_optimizer_makes_it(
    hooks, monkeypatch, change, wrapped
):
    clock, now = StepClock(), [0.0]
    meter = throughput.ThroughputMeter(clock, throughput.DeviceLoad(torch.device("cpu")))
    monkeypatch.setattr(throughput, "time", SimpleNamespace(monotonic=lambda: now[0]))
    hooks.attach(clock, [clock, meter])
    model = Trainer().model if wrapped else nn.Linear(2, 1)
    pair = [torch.optim.SGD([each], 0.1) for each in model.parameters()]
    for step in range(150):
        now[0] += 0.5
        model(X).sum().backward()
        if change == "replaced always" or (change == "replaced once" and step == 100):
            pair[0] = torch.optim.SGD(model.parameters(), 0.1)
        for n in {"by turns": [step >= 100], "two at once": [0, 1]}.get(change, [0]):
            pair[n].step()
    assert meter.pace().steps_per_second == pytest.approx(2, rel=0.05)
    now[0] += 60  # a pause
    meter.restart()
    for _ in range(3):
        now[0] += 0.5
        model(X).sum().backward()
        pair[0].step()
    assert meter.pace().steps_per_second == 2

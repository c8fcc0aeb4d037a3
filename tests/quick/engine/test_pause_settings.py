"""A setting of an optimizer that a `--now` cell changes, under each kind of scheduler."""

import copy
import gc
import weakref

import pytest
import torch
from torch.optim import lr_scheduler as lrs

from ddp_notebook.engine.jobs.pause_settings import SettingKeeper
from ddp_notebook.training.checkpoints import listeners


class Own(lrs.LRScheduler):
    def get_lr(self):
        return [0.1 for _ in self.base_lrs]


SCALED = {
    "lambda": lambda o: lrs.LambdaLR(o, lambda n: 1 / (1 + n)),
    "one cycle": lambda o: lrs.OneCycleLR(o, 1.0, total_steps=40),
    "cyclic": lambda o: lrs.CyclicLR(o, 0.01, 0.1, 4),
    "restarts": lambda o: lrs.CosineAnnealingWarmRestarts(o, 7, eta_min=0.02),
    "cosine": lambda o: lrs.CosineAnnealingLR(o, 12, eta_min=0.02),
    "sequential": lambda o: lrs.SequentialLR(
        o, [lrs.LinearLR(o, 0.1, total_iters=8), lrs.CosineAnnealingLR(o, 30)], [8]
    ),
    "chained": lambda o: lrs.ChainedScheduler([SCALED["lambda"](o), lrs.ConstantLR(o)]),
}
KEPT = {"step": lambda o: lrs.StepLR(o, 6), "exponential": lambda o: lrs.ExponentialLR(o, 0.9)}


class Run:
    def __init__(self, schedule=None, *, tensor=False, groups=1, kind=torch.optim.SGD):
        rates = (torch.tensor(0.1, dtype=torch.float64) if tensor else 0.1 for _ in range(groups))
        self.opt = kind([{"params": [torch.zeros(1)], "lr": rate} for rate in rates])
        self.names, self.listeners = {"opt": self.opt}, []
        self.names["sched"] = self.sched = schedule and schedule(self.opt)

    def now(self, code):
        with SettingKeeper(lambda: self.names, list).during(self.listeners):
            exec(code, {"torch": torch}, self.names)

    def train(self, steps, key="lr", group=0, by_hand=""):
        used = []
        for _ in range(steps):
            exec(by_hand, {}, self.names)
            self.opt.step()
            for each in self.listeners:
                each.after_optimizer(self.opt)
            value = self.opt.param_groups[group][key]
            used.append(value if key == "betas" else float(value))
            if self.sched:
                self.sched.step()
        return used


@pytest.mark.parametrize("tensor", [False, True])
@pytest.mark.parametrize("name", SCALED | KEPT)
def test_the_rest_of_a_schedule_is_scaled_and_is_in_its_state(name, tensor, capsys):
    plain, run, resumed = (Run((SCALED | KEPT)[name], tensor=tensor) for _ in range(3))
    expected = [rate / 10 for rate in plain.train(30)[5:]]
    run.train(5)
    run.now("opt.param_groups[0]['lr'] /= 10")
    assert float(run.sched.get_last_lr()[0]) == pytest.approx(expected[0])
    resumed.opt.load_state_dict(copy.deepcopy(run.opt.state_dict()))
    resumed.sched.load_state_dict(copy.deepcopy(run.sched.state_dict()))
    assert run.train(25) == resumed.train(25) == pytest.approx(expected)
    line = 'Scaled the rest of the schedule of opt.param_groups[0]["lr"] by 0.1.\n'
    assert capsys.readouterr() == (line if name in SCALED else "", "")


def test_other_groups_keep_their_schedule_and_a_shared_floor_is_named(capsys):
    plain, run = (Run(SCALED["restarts"], groups=2) for _ in range(2))
    run.now("opt.param_groups[0]['lr'] /= 2")
    assert run.train(20, group=1) == plain.train(20, group=1)
    assert "still tends to 0.02" in capsys.readouterr().out


def test_a_cell_that_steps_and_fails_is_scaled_by_what_it_has_set():
    plain, run = Run(SCALED["lambda"]), Run(SCALED["lambda"])
    with pytest.raises(ZeroDivisionError):
        run.now("opt.step(); sched.step(); opt.param_groups[0]['lr'] *= 2; 1 / 0")
    assert run.train(5) == pytest.approx([2 * rate for rate in plain.train(6)[1:]])


@pytest.mark.parametrize(
    "code",
    [
        "opt.step(); sched.step()",
        "opt.load_state_dict(first[0]); sched.load_state_dict(first[1])",
        "opt.param_groups[0]['lr'] /= 2; opt.param_groups[0]['max_lr'] /= 2",
        "opt.param_groups[0]['lr'] /= 2; new = torch.optim.lr_scheduler.StepLR(opt, 3)",
    ],
)
def test_a_cell_that_sees_to_the_schedule_itself_is_left_alone(code, capsys):
    plain, run = Run(SCALED["one cycle"]), Run(SCALED["one cycle"])
    for each in (plain, run):
        each.names["first"] = copy.deepcopy((each.opt.state_dict(), each.sched.state_dict()))
        each.train(5)
    run.now(code)
    exec(code, {"torch": torch}, plain.names)
    assert run.train(5) == plain.train(5)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["one cycle", "cyclic"])
@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [(torch.optim.SGD, "momentum", 0.5), (torch.optim.Adam, "betas", (0.5, 0.99))],
)
def test_a_momentum_is_no_longer_cycled(name, kind, key, value, capsys):
    run = Run(SCALED[name], kind=kind)
    run.now(f"opt.param_groups[0][{key!r}] = {value}")
    assert run.train(20, key) == [value] * 20
    said = capsys.readouterr()
    assert ("no longer cycles it" in said.out, said.err) == (True, "")


@pytest.mark.parametrize("tensor", [False, True])
@pytest.mark.parametrize(("schedule", "rate"), [(Own, 0.01), (SCALED["lambda"], 0), (None, 0.01)])
def test_what_cannot_be_scaled_gets_a_line_that_holds_it(schedule, rate, tensor, capsys):
    def assignment(value):
        return "opt.param_groups[0]['lr']" + (f".fill_({value})" if tensor else f" = {value}")

    run, by_hand = Run(schedule, tensor=tensor), "" if schedule else assignment(0.1)
    run.now(assignment(rate))
    assert ("The scheduler may undo" in capsys.readouterr().err) == bool(schedule)
    run.train(4, by_hand=by_hand)
    said = capsys.readouterr().err
    assert said.count('The run has set opt.param_groups[0]["lr"] to') == 1
    run.now(said.splitlines()[-1].strip())
    assert run.train(4, by_hand=by_hand) == [rate] * 4


def test_a_loop_that_builds_on_the_change_is_not_blamed(capsys):
    run = Run()
    run.now("opt.param_groups[0]['lr'] *= 10")
    run.train(50, by_hand="opt.param_groups[0]['lr'] *= 0.9")
    assert capsys.readouterr() == ("", "")


def test_a_changed_optimizer_is_not_kept_alive():
    run = Run(SCALED["lambda"])
    run.now("opt.param_groups[0]['lr'] /= 10")
    listeners, optimizer = run.listeners, weakref.ref(run.opt)
    del run
    gc.collect()
    assert (len(listeners), optimizer()) == (1, None)


def test_a_checkpoint_in_the_same_cell_has_the_scaled_schedule():
    def save():
        listeners.announce_save()
        resumed.opt.load_state_dict(copy.deepcopy(run.opt.state_dict()))
        resumed.sched.load_state_dict(copy.deepcopy(run.sched.state_dict()))

    plain, run, resumed = (Run(SCALED["lambda"]) for _ in range(3))
    run.names["save"] = save
    run.now("opt.param_groups[0]['lr'] /= 10; save()")
    assert run.train(5) == resumed.train(5) == pytest.approx([r / 10 for r in plain.train(5)])
    assert not listeners.before_save

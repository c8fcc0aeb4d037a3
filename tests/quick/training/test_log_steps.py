"""The steps of logged values in a pause, and after `load`."""

import gc
import uuid

import pytest
import torch

import ddp_notebook as dn
from ddp_notebook.coordinator.output.metric_store import MetricStore
from ddp_notebook.records.series import Event
from ddp_notebook.training import metrics
from ddp_notebook.training.steps.clock import StepClock


class Rank:
    """A recorder and the notebook's store, with cells as a rank runs them."""

    def __init__(self, monkeypatch):
        self.store, self.recorder = MetricStore(), metrics.Recorder()
        self.recorder.sink = lambda scalars: self.store.add(0, scalars)
        self.recorder.keys_of = lambda optimizer: frozenset([optimizer.key])
        monkeypatch.setattr(metrics, "recorder", self.recorder)
        self.build()
        self.cell()

    def build(self):
        self.opt = torch.optim.SGD([torch.zeros(1)], 0.1)
        self.opt.key = uuid.uuid4().hex

    def cell(self):
        self.recorder.flush()
        self.clock = StepClock()
        self.recorder.reset(self.store.next_steps(), self.clock, models=self.store.run_models())
        self.store.begin_cell()

    def train(self, steps, log=lambda _: dn.log(loss=1)):
        for step in range(steps):
            self.clock.before_optimizer(self.opt, False)
            self.clock.after_optimizer(self.opt)
            self.clock.ends_iteration(self.opt)
            log(step)

    def steps(self, name="loss", run=None):
        self.recorder.flush()
        [found] = [each.steps for each in self.store.read() if (each.name, each.run) == (name, run)]
        return found


@pytest.fixture
def rank(monkeypatch, tmp_path, own_group):
    monkeypatch.chdir(tmp_path)
    return Rank(monkeypatch)


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (lambda _: dn.log(loss=1), 24),
        (lambda _: None, 24),
        (lambda _: dn.log(loss=1, run="a"), 24),
        (lambda n: n % 10 or dn.log(loss=1), 2),
        (lambda n: n % 10 or dn.log(loss=1, step=100 + n), 124),
    ],
)
def test_a_pause_logs_at_the_runs_step(rank, log, expected):
    rank.train(25, log)
    with rank.recorder.paused():
        dn.log(accuracy=1)
        dn.log(accuracy=2)
    assert rank.steps("accuracy") == [expected]


@pytest.mark.parametrize("run", [None, "a"])
def test_a_pause_leaves_the_runs_points_alone(rank, run):
    rank.train(3, lambda _: dn.log(loss=1, run=run))
    dn.save("ckpt", opt=rank.opt)
    rank.train(2, lambda _: dn.log(loss=1, run=run))
    with rank.recorder.paused():
        dn.log(loss=9, run=run)
        dn.log(loss=9, run=run, step=0)
        dn.load("ckpt", opt=rank.opt)
    rank.train(2, lambda _: dn.log(loss=1, run=run))
    assert (rank.steps(run=run), rank.steps("loss (--now)", run)) == ([*range(7)], [0, 4])
    assert rank.store.read()[0].mean == [1] * 7


@pytest.mark.parametrize("saved", ["in the loop", "in a later cell"])
@pytest.mark.parametrize("loaded", ["in the cell", "in an earlier cell", "in a new process"])
def test_a_resumed_run_goes_on_at_the_saved_step(rank, monkeypatch, saved, loaded):
    rank.train(6, lambda n: dn.log(loss=1, **({} if n % 3 else {"val": 1})))
    if saved == "in a later cell":
        rank.cell()
    dn.save("ckpt", opt=rank.opt)
    rank.train(2)
    rank = Rank(monkeypatch) if loaded == "in a new process" else rank
    rank.cell()
    dn.load("ckpt", opt=rank.opt)
    if loaded == "in an earlier cell":
        rank.cell()
    rank.train(2)
    dn.save("ckpt", opt=rank.opt)  # before this cell has logged `val`
    assert rank.steps() == [6, 7]
    rank.cell()
    dn.load("ckpt", opt=rank.opt)
    dn.log(loss=1, val=1)
    assert (rank.steps(), rank.steps("val")) == ([8], [2])


def test_a_named_run_goes_back_to_the_checkpoint_and_a_new_one_branches_there(rank):
    rank.train(3, lambda _: dn.log(loss=1, run="a"))
    dn.save("ckpt", opt=rank.opt)
    rank.train(3, lambda _: dn.log(loss=1, late=1, run="a"))
    rank.cell()
    dn.load("ckpt", opt=rank.opt)
    dn.log(loss=1, late=1, run="a")
    dn.log(loss=1, run="b")
    assert (rank.steps(run="a"), rank.steps("late", "a")) == ([0, 1, 2, 3], [0])
    assert rank.steps(run="b") == [3]


@pytest.mark.parametrize("why", ["weights only", "built again"])
def test_a_run_that_is_not_resumed_begins_at_0(rank, why):
    rank.train(3)
    dn.save("ckpt", opt=rank.opt, model=(model := torch.nn.Linear(1, 1)))
    rank.cell()
    dn.load("ckpt", **({"model": model} if why == "weights only" else {"opt": rank.opt}))
    rank.cell()
    rank.build()
    gc.collect()
    rank.train(1)
    assert rank.steps() == [0]


@pytest.mark.parametrize("own_steps", [False, True])
def test_a_new_model_begins_again_with_what_it_logged_before_training(rank, own_steps):
    for steps in (3, 2, 1):
        rank.cell()
        rank.build()
        dn.log(val=1, run="a")
        rank.train(steps, lambda n: dn.log(loss=1, run="a", step=n if own_steps else None))
    runs = "a (earlier 1)", "a (earlier 2)", "a"
    assert [rank.steps(run=run) for run in runs] == [[0, 1, 2], [0, 1], [0]]
    assert [rank.steps("val", run) for run in runs] == [[0]] * 3


def test_a_run_goes_on_if_nothing_trains_or_a_new_model_gives_later_steps(rank):
    rank.train(2, lambda _: dn.log(loss=1, run="a"))
    rank.cell()
    rank.build()
    dn.log(loss=1, run="a")
    rank.cell()
    rank.train(1, lambda _: dn.log(loss=1, run="a", step=3))
    assert rank.steps(run="a") == [0, 1, 2, 3]
    assert len(rank.store.read()) == 1


def test_each_run_goes_by_the_model_that_trains_while_it_is_logged(rank):
    def train(run):
        rank.train(2, lambda _: dn.log(loss=1, run=run))

    train("a")
    first = rank.opt
    rank.build()
    train("b")
    rank.cell()
    rank.build()
    dn.log(val=1, run="b")
    rank.recorder.mark(Event("save", "best"))
    train("b")
    dn.log(loss=1, run="a")  # an evaluation of the first model
    rank.opt = first
    train("a")
    runs = "a", "b", "b (earlier 1)"
    assert [rank.steps(run=run) for run in runs] == [[0, 1, 2, 3, 4], [0, 1], [0, 1]]
    (restored := MetricStore()).restore(rank.store.read())
    assert restored.run_models() == rank.store.run_models()


def test_a_number_names_a_run_and_the_advice_charts_a_value_called_run(rank):
    dn.log(loss=1, run=0.01)
    with pytest.raises(TypeError, match=r"log\(\{'run': x\}\)"):
        dn.log(run=torch.ones(1))
    dn.log({"run": torch.ones(1)})
    assert (rank.steps(run="0.01"), rank.steps("run")) == ([0], [0])

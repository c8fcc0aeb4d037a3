"""Paths in `pull`, a headless run's log, spawned pools, and a script's flags, on real ranks."""

import shlex
import subprocess
import sys
from textwrap import dedent

import pytest
from harness import DEADLINE

TRAINER = """
from collections import defaultdict
from types import SimpleNamespace as NS
from torch.nn.parallel import DistributedDataParallel as DDP
class State:
    log_history = [{'val loss': 1.0 + rank}]
    @property
    def broken(self): return 1 / 0
net = torch.compile(DDP(nn.Sequential(nn.Linear(2, 3))), backend='eager')
trainer = NS(state=State(), model=net, counts=defaultdict(int, a=1), max=3)
"""


def test_a_path_is_pulled_under_its_last_part(pair):
    pair.ddp(TRAINER)
    cell = pair.run("trainer = 'mine'\n%ddp pull trainer.state.log_history")
    assert cell.lines == ["Pulled trainer.state.log_history as log_history."]
    again = pair.run("%ddp pull trainer.state.log_history --rank 1")
    assert "in place of its earlier value" in again.text
    assert pair.value("(trainer, log_history)") == ("mine", [{"val loss": 2.0}])
    pair.ddp("pass", """--pull trainer.state.log_history[-1]["val loss"],trainer.counts['a']""")
    assert pair.value("(val_loss, a)") == (1.0, 1)
    path = "trainer.state.log_history[0]['val loss']"
    assert pair.value(f"_dn.current().gather({path!r})") == [1.0, 2.0]


def test_a_path_replaces_no_other_variable(pair):
    pair.ddp(TRAINER)
    pair.run("model = 'mine'")
    assert "has already" in pair.refuse("%ddp pull trainer.max")
    pair.ddp("net.module.dim = 8")
    pair.run("%ddp pull net.dim\nassert dim == 8\ndim = 'mine'")
    assert "has already" in pair.refuse("%ddp pull net.dim")
    assert "as would" in pair.refuse("%ddp pull net[0].bias trainer.model[0].bias")
    refusal = pair.refuse("%%ddp --pull trainer.model\nran = True")
    assert pair.values("'ran' in globals()") == [False, False]
    pair.run(refusal[refusal.index("%ddp pull") :])
    assert pair.value("(model, type(pulled_model).__name__)") == ("mine", "Sequential")
    pair.run("%ddp pull b=trainer.model.module[0].bias c=net[0].bias")
    assert pair.value("b is c and b.equal(pulled_model[0].bias)")


def test_the_missing_part_of_a_path_is_named(pair):
    pair.ddp(TRAINER)
    for path, why in {
        "trainr.state": "no variable 'trainr'. Did you mean 'trainer'?",
        "trainer.stat.x": "trainer is a SimpleNamespace, which has no attribute 'stat'. Did you",
        "trainer.counts['b']": "trainer.counts has no key 'b'. Its keys are: 'a'.",
        "trainer.state.log_history[3]": "has no item [3]. It has 1 item.",
        "trainer.state.broken": "trainer.state.broken raised ZeroDivisionError",
        "net.state_dict()": "is not a variable's name, or a path",
    }.items():
        assert why in pair.refuse(f"%ddp pull it={path}")
    assert pair.values("list(trainer.counts)") == [["a"], ["a"]]


def test_a_headless_run_gets_each_line_once_as_it_is_printed(pair):
    code = """%%ddp
        from IPython.display import HTML, display
        print('first'); shown = display(HTML('old'), display_id=True); print('own', rank)
        while not os.path.exists('logged'): time.sleep(0.01)
        for n in range(30): print(f'\\rbar {n}', end='', file=sys.stderr, flush=True)
        print(file=sys.stderr); shown.update(HTML('new'))
        for n in range(5000): print('line', n)
        print('unfinished', end='')"""

    def log(cell):
        return "".join(output.get("text", "") for output in cell.outputs)

    cell = pair.begin(code, allow_stdin=False).later(lambda cell: "own 1" in log(cell))
    (pair.cwd / "logged").touch()
    lines = log(cell.finish()).splitlines()
    assert sorted(lines[:3]) == ["[rank 0] own 0", "[rank 1] own 1", "first"]
    assert lines[3:] == ["bar 29", *(f"line {n}" for n in range(5000)), "unfinished"]
    assert (cell.bundles("text/html"), cell.text.count("bar")) == (["new"], 1)
    assert cell.outputs[0]["text"] == "first\n"
    assert log(pair.ddp("print('in JupyterLab')")) == ""


POOLS = """
import concurrent.futures, dataclasses, functools, multiprocessing as mp, pickle, threading
context = mp.get_context({method!r})
@dataclasses.dataclass
class Point:
    x: int
class Holder:
    value = None
@functools.cache
def scaled(x): return x * 2
scale, offset, cache, lock, unsendable = 10, None, {{}}, context.Lock(), threading.Lock()
table = [0]; index = {{'table': table}}
def set_up(given_lock, given):
    global lock, offset
    lock, offset, cache['ready'], Holder.value = given_lock, given, 100, 1000
def main(point):
    with lock:
        assert index['table'] is table
        return Point(scaled(point.x) * scale + offset + cache['ready'] + Holder.value)
def locked(x): return unsendable
def cause(call):
    try: call()
    except Exception as error: return str(error)
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_pool_runs_a_cells_function(pair, method):
    pair.ddp(POOLS.format(method=method) + dedent("""
        with context.Pool(1, set_up, (lock, 1)) as pool:
            assert pool.map(main, [Point(0), Point(1)]) == [Point(1101), Point(1121)]
            scale = 20
            assert pool.apply(main, [Point(1)]) == Point(1141)
            assert pool.map(lambda x: x * scale, [1]) == [20]
            assert 'global unsendable, which cannot be' in cause(lambda: pool.map(locked, [1]))
            def main(point): return 'edited'
            assert pool.map(main, [1]) == ['edited']
        with concurrent.futures.ProcessPoolExecutor(1, context) as executor:
            assert executor.submit(Point, 3).result() == Point(3)
            assert '_thread.lock' in cause(executor.submit(locked, 1).result)
        def relay(tasks, results): results.put(tasks.get())
        tasks, results = context.Queue(), context.SimpleQueue()
        tasks.put(Point(4))
        (process := context.Process(target=relay, args=(tasks, results))).start()
        assert results.get() == Point(4)
        process.join()
        assert '_thread.lock' in cause(lambda: context.Pool(1, locked, [1]))
        with context.Pool(1, main) as pool:
            assert 'TypeError: main() missing' in cause(lambda: pool.map(abs, [1]))
        """), "--ranks 0 --timeout 100")  # fmt: skip


def test_a_forked_pool_is_sent_no_globals(pair):
    pair.ddp(POOLS.format(method="fork") + dedent("""
        class Counted:
            def __reduce__(self): pickled.append(1); return Counted, ()
        pickled, counted = [], Counted()
        def uses(x): return bool(counted and unsendable)
        executor = concurrent.futures.ProcessPoolExecutor(1, context)
        with context.Pool(1) as pool, executor:
            assert [*pool.map(uses, [1]), *executor.map(uses, [1]), pickled] == [True, True, []]
        """), "--ranks 0 --timeout 100")  # fmt: skip


def test_torchs_pool_shares_tensors_and_keeps_an_optimizer_with_its_weights(pair):
    pair.ddp("""
        import torch.multiprocessing
        w = torch.zeros(1, requires_grad=True); sgd = torch.optim.SGD([w], 1.0)
        def step(shared):
            w.grad = torch.ones(1); sgd.step(); shared += 1
            return w.item()
        shared = torch.zeros(1).share_memory_()
        with torch.multiprocessing.get_context('spawn').Pool(1) as pool:
            assert [pool.apply(step, [shared]) for _ in 'ab'] == [-1, -2]
        assert (shared.item(), w.item()) == (2, 0)""", "--ranks 0 --timeout 100")  # fmt: skip


def test_torchrun_takes_the_scripts_flags(kernel):
    kernel.run("%ddp start -n 2 --device cpu")
    kernel.run("from pathlib import Path\nlr, out = 1, Path('a.txt')")
    kernel.run("half = lr / 2")
    kernel.run("%ddp push lr half out")
    kernel.ddp("n = 2\nsteps = n * 2")
    kernel.ddp("""
        w = torch.zeros(1)
        for step in range(steps):
            change = torch.tensor([lr + half]); dist.all_reduce(change); w += change
        if rank == 0: out.write_text(str(w.item()))""")
    assert (kernel.cwd / "a.txt").read_text() == "12.0"
    assert "is computed" in kernel.refuse("%ddp export train.py --args lr,steps")
    assert "a loop variable" in kernel.refuse("%ddp export train.py --args step")
    said = kernel.run("%ddp stop\n%ddp export train.py --args lr, n --args out").text
    command = shlex.split(said.partition("Run it with: torchrun")[2].splitlines()[0])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    flags = ["--lr", "25e-2", "--n", "3", "--out", "it's b.txt"]
    subprocess.check_call(
        [*torchrun, "--local-addr=127.0.0.1", *command, *flags], cwd=kernel.cwd, timeout=DEADLINE
    )
    assert (kernel.cwd / "it's b.txt").read_text() == "4.5"

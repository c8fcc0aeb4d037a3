"""`Cluster.call`, `Cluster.map`, and calls from several threads."""

import re

import IPython
import pytest
from harness import until

NOTEBOOK = """
import copy, os, signal, sys, threading, time, weakref
import torch, torch.distributed as dist
import ddp_notebook as dn
cluster = dn.current()
torch.manual_seed(0)
X = torch.randn(24, 4)
class Small(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        torch.nn.init.constant_(self.weight, 0.5), torch.nn.init.zeros_(self.bias)
def fit(lr, size=6):
    net = dn.wrap(Small(), compile=False)
    sgd = torch.optim.SGD(net.parameters(), lr)
    for rows in dn.loader(X, batch_size=size):
        loss = net(rows.to(device)).square().mean()
        sgd.zero_grad(); loss.backward(); sgd.step()
        dn.log(loss=loss)
    return net
def plainly(lr, size=6):
    net = Small()
    sgd = torch.optim.SGD(net.parameters(), lr)
    for rows in X.split(size):
        sgd.zero_grad(); net(rows).square().mean().backward(); sgd.step()
    return net
def gate(name):
    while not os.path.exists(name): time.sleep(0.01)
def touch(name):
    open(name, 'w').close()
"""


@pytest.fixture
def cluster(ranks):
    ranks.run(NOTEBOOK)
    return ranks


def test_a_call_trains_on_all_ranks_and_returns_a_plain_model(cluster):
    cell = cluster.run(f"""
        got = cluster.call(fit, 0.1, size=2)
        assert type(got) is Small and got.weight.is_cpu
        torch.testing.assert_close(got.weight, plainly(0.1, {2 * cluster.n}).weight)""")
    assert not [each for each in cell.outputs if each.get("name") == "stderr"]
    assert cluster.value("len(cluster.metrics().to_dict()['loss']['ranks'])") == cluster.n


def test_a_function_has_the_notebooks_variables_as_they_are_now_and_else_the_ranks(cluster):
    cluster.ddp("fold, only_here = ['ranks'], 10 + rank")
    cluster.run("def look(): fold.append(1); return fold, only_here, world_size")
    for value in ("first", "second"):
        cluster.run(f"fold = [{value!r}]")
        assert cluster.value("(cluster.call(look), fold)") == (
            ([value, 1], 10, cluster.n),
            [value],
        )
    assert cluster.values("(fold, 'look' in globals())") == [(["ranks"], False)] * cluster.n


@pytest.mark.parametrize(
    "error",
    [
        "KeyError('k')",
        "FileNotFoundError(2, 'No such file', 'a.csv')",
        "TwoArguments(1, 2)",
        "Rewords(3)",
        "Locked()",
    ],
)
def test_what_all_ranks_raise_comes_back_as_itself(cluster, error):
    cluster.run(f"""
class TwoArguments(Exception):
    def __init__(self, a, b): super().__init__(f'{{a}} and {{b}}'); self.a = a
class Rewords(Exception):
    def __init__(self, n): super().__init__(f'bad {{n}}')
class Locked(Exception):
    def __init__(self): super().__init__('locked'); self.lock = threading.Lock()
def fail(): raise {error}
try: cluster.call(fail)
except Exception as caught: got, expected = caught, {error}
assert (type(got), str(got)) == (type(expected), str(expected)), repr(got)
assert getattr(got, 'a', None) == getattr(expected, 'a', None)
assert isinstance(got.__cause__, dn.RankError) and 'def fail' in str(got.__cause__)""")


def test_any_other_failure_is_a_verdict_and_the_ranks_go_on(cluster):
    cluster.run("""
def one_raises():
    if rank == 1: raise KeyError('k')
    dist.barrier()
def unlike():
    raise (KeyError if rank else ValueError)()
def one_skips():
    if rank: dist.barrier()""")
    cluster.judged(cluster.begin("cluster.call(unlike)"), "raised", cluster.all)
    said = cluster.judged(cluster.begin("cluster.call(one_raises)"), "raised", [1])
    assert "raise KeyError('k')" in said
    said = cluster.judged(cluster.begin("cluster.call(one_skips)"), "deadlock", [0])
    number = r"In\[\d+\]" if IPython.version_info >= (8,) else r"\d+"
    assert re.search(rf"Cell {number} of the notebook, line 7: if rank: dist.barrier", said), said
    cluster.assert_trains_on()


def test_what_cannot_travel_is_named_and_a_result_is_kept(pair):
    pair.run(NOTEBOOK + "lock = threading.Lock()\ndef inner(): lock\ndef outer(): inner()")
    said = pair.fail("cluster.call(outer)", "ArgumentError").traceback
    assert "lock, which outer uses, cannot be pickled" in said
    assert "lambda x: fit(x)" in pair.fail("cluster.call('fit')", "ArgumentError").traceback
    pair.ddp("def theirs(x): return x + world_size")
    assert pair.value("cluster.call(lambda x: theirs(x), 1)") == 3
    cell = pair.fail("cluster.call(lambda: {'a': 7, 'b': threading.Lock()})", "ArgumentError")
    name = re.search(r"in the variable (\w+)", cell.traceback)[1]
    assert pair.values(f"{name}['a']") == [7, 7]


def test_optuna_prunes_and_its_study_is_never_copied(pair):
    pytest.importorskip("optuna")
    pair.run(f"""{NOTEBOOK}
import optuna
def score(x):
    if x < 0: raise optuna.TrialPruned
    return x
study = optuna.create_study(sampler=optuna.samplers.GridSampler({{'x': [-1, 1]}}))
study.optimize(lambda trial: cluster.call(score, trial.suggest_int('x', -1, 1)), n_trials=2)""")
    assert pair.value("sorted(t.state.name for t in study.trials)") == ["COMPLETE", "PRUNED"]
    said = pair.fail("cluster.call(score, optuna.create_study().ask())", "ArgumentError").traceback
    assert "pass the values" in said


def test_each_item_trains_alone_and_is_a_run_on_the_chart(cluster):
    cell = cluster.run("""
        rates = [0.01, 0.1, 0.2, 0.1, 0.05]
        for got, lr in zip(cluster.map(fit, rates), rates, strict=True):
            torch.testing.assert_close(got.weight, plainly(lr).weight)""")
    assert not [each for each in cell.outputs if each.get("name") == "stderr"]
    for run in ("fit(0.01)", "fit(0.1)", "fit(0.1) #2"):
        assert cluster.value(f"cluster.metrics({run!r}).to_dict()['loss']['steps']") == [0, 1, 2, 3]
    cluster.run("""
def world(_):
    total = torch.ones(1, device=device); dist.all_reduce(total, group=dist.new_group([0]))
    sizes = world_size, dist.get_world_size(), int(os.environ['WORLD_SIZE']), int(total)
    return sizes, rank, dist.get_rank()""")
    assert cluster.value("set(cluster.map(world, range(5)))") == {((1, 1, 1, 1), 0, 0)}
    assert cluster.values("(rank, dist.get_rank())") == [(r, r) for r in cluster.all]
    cluster.assert_trains_on()


def test_no_item_depends_on_what_its_rank_ran_before(cluster):
    cluster.ddp("earlier = dn.loader(range(8), batch_size=8, shuffle=True)")
    cluster.run("""
base, seen = Small(), []
def work(_):
    seen.append((base.weight.sum().item(), torch.is_grad_enabled(), torch.get_default_dtype()))
    torch.set_grad_enabled(False); torch.set_default_dtype(torch.float64)
    with torch.no_grad(): base.weight.add_(1)
    torch.manual_seed(0)
    own = dn.loader(range(8), batch_size=8, shuffle=True)
    return str([seen, list(own), list(earlier)])""")
    assert "work gets a copy of seen" in cluster.run("got = cluster.map(work, range(7))").text
    [only] = cluster.value("set(got)")
    assert only.startswith("[[(2.0, True, torch.float32)], ")


def test_a_module_of_the_users_is_the_same_on_every_rank_as_in_the_notebook(pair):
    (source := pair.cwd / "helping.py").write_text("SCALE = 1\ndef scaled(x): return x * SCALE\n")
    pair.run(f"{NOTEBOOK}import helping\nhelping.SCALE = 10")
    both = "(cluster.map(helping.scaled, [1, 2]), cluster.call(lambda: helping.scaled(3)))"
    assert pair.value(both) == ([10, 20], 30)
    assert pair.values("__import__('helping').SCALE") == [1, 1]
    source.write_text("SCALE = 1\ndef scaled(x): return x * SCALE + 1\n")
    said = pair.fail("cluster.map(helping.scaled, [1, 2])").traceback
    pair.run("\n".join(re.search(r"(%load_ext \w+) and (%autoreload 2)", said).groups()))
    pair.run("helping.SCALE = 1")
    assert pair.value(both) == ([2, 3], 4)


def test_a_functions_own_model_gets_the_hint_on_early_stopping_and_spoils_no_export(pair):
    pair.run(f"""{NOTEBOOK}
def stopping():
    net = dn.wrap(Small(), compile=False); sgd = torch.optim.SGD(net.parameters(), 0.1)
    for epoch in range(5):
        net(X.to(device)).sum().backward(); sgd.step()
        if own_loss() > 0.5: break
    del net, sgd; __import__('gc').collect()""")
    pair.ddp("def own_loss(): return rank")
    assert "ddp_notebook.mean" in pair.fail("cluster.call(stopping)").traceback
    pair.ddp("net = torch.nn.Linear(3, 3); net.bias.sum().backward()")
    pair.ddp("torch.optim.SGD(net.parameters(), 0.1).step()")
    assert "stops" not in pair.run("%ddp export after_call.py").text


def test_the_items_of_a_sweep_share_their_compiled_code(pair):
    pair.run(f"""{NOTEBOOK}
class Own(Small):
    def forward(self, x): return (x @ self.weight.T + self.bias).relu()
def work(_):
    dn.wrap(Own(), compile={{'backend': 'aot_eager'}})(X.to(device)).sum().backward()
    return torch._dynamo.utils.counters['stats']['unique_graphs']""")
    assert pair.value("{*cluster.map(work, range(6)), cluster.call(work, 0)}") == {1}


def test_a_row_travels_without_its_tensor_and_many_runs_leave_room_for_more(pair):
    pair.run(NOTEBOOK)
    work = "lambda row: (dn.log(n=1), row.untyped_storage().nbytes())[1]"
    assert pair.value(f"set(cluster.map({work}, torch.ones(1001, 4)))") == {16}
    pair.ddp("ddp_notebook.log(n=2, run='later')")


def test_a_free_rank_takes_the_next_item_and_progress_shows(cluster):
    cluster.run("def work(n):\n    if n == 0: gate('slow')\n    return os.getpid()")
    cell = cluster.begin("pids = cluster.map(work, range(7))").wait_for("6 of 7 items")
    assert "work(0)" in cell.text
    cluster.open("slow")
    assert cell.finish().error is None
    assert cluster.value("pids.count(pids[0])") == 1


def test_an_items_model_is_freed_before_the_next(cluster):
    cluster.ddp("made = []")
    cluster.run("""
def count_and_fit(n):
    alive = sum(each() is not None for each in made)
    net = fit(0.1); net.module.loop = [net]; made.append(weakref.ref(net.module.weight))
    assert n % 2, alive
    return alive""")
    found = cluster.value(
        "list(map(str, cluster.map(count_and_fit, range(8), return_exceptions=1)))"
    )
    assert found == ["0"] * 8


def test_an_item_that_raises_costs_only_itself(cluster):
    cluster.run("""
def work(n):
    if n == 3: sys.exit(3)
    return threading.Lock() if n == 4 else 6 // (n - 1)""")
    items = "[0, 1, 2, 3, 4, threading.Lock(), 7]"
    said = cluster.fail(f"cluster.map(work, {items})").traceback
    for words in ("4 of 7 items failed", "work(1)", "ZeroDivisionError", "6 // (n - 1)"):
        assert words in said
    advised = re.search(r"ddp_notebook\.(\S+) has the results", said)[1]
    kinds = [-6, "ZeroDivisionError", 6, "RankError", "ArgumentError", "ArgumentError", 1]
    returned = f"cluster.map(work, {items}, return_exceptions=True)"
    for results in ("sys.last_value.results", f"dn.{advised}", returned):
        assert (
            cluster.value(f"[r if type(r) is int else type(r).__name__ for r in {results}]")
            == kinds
        )


def test_what_all_ranks_share_can_be_read_but_not_trained(cluster):
    cluster.ddp("""
normed = dn.wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), compile=False)
normed(torch.randn(4, 4, device=device)).sum().backward()
everyone, rows = dist.group.WORLD, dn.loader(range(12), batch_size=1)
plain = nn.Linear(4, 4).to(device)
from torch.distributed.tensor import DTensor, Shard, init_device_mesh
spread = DTensor.from_local(x, init_device_mesh(device.type, (world_size,)), [Shard(0)])
dn.save("normed", model=normed)
share = torch.utils.data.DistributedSampler(range(12))""")
    state = "(normed.training, normed.module[1].training, [b.tolist() for b in normed.buffers()])"
    before, left = cluster.assert_equal(), cluster.values(state)
    cluster.run("""
def evaluate():
    with torch.no_grad(): normed(X.to(device)), normed.eval(), model(batch())
    normed.module[1].running_var = normed.module[1].running_var + 1
    return len(list(rows))
def advised():
    own = dn.wrap(copy.deepcopy(dn.unwrap(model)), compile=False)
    train(own, torch.optim.SGD(own.parameters(), 0.1))
    return 'trained'
cases = [evaluate, advised, lambda: train(model, opt), lambda: model.forward(batch())]
cases += [lambda: dn.wrap(model, compile=False), lambda: train(model.module, opt)]
cases += [lambda: torch.optim.SGD(plain.parameters()).step()]
cases += [lambda: normed.load_state_dict(normed.state_dict())]
cases += [lambda: dist.barrier(everyone), lambda: list(share)]
cases += [lambda: dn.load('normed', model=normed), lambda: spread.full_tensor()]
got = cluster.map(lambda case: case(), cases, return_exceptions=True)""")
    got = cluster.value("[r if isinstance(r, int | str) else str(r).split(',')[0] for r in got]")
    assert "This model belongs to the ranks" in cluster.value("str(got[-2])")
    assert "make it within the function" in cluster.value("str(got[-1].__cause__)")
    assert got[:-2] == [
        12,
        "trained",
        *["This model belongs to the ranks"] * 6,
        "This process group has other ranks",
        "This DistributedSampler gives only one rank's share of the data",
    ]
    assert cluster.assert_equal() == before
    assert cluster.values(state) == left
    cluster.ddp("normed(torch.randn(4, 4, device=device)).sum().backward(); spread.full_tensor()")
    cluster.run("def shrink(_):\n    with torch.no_grad(): next(model.parameters()).mul_(0.5)")
    said = cluster.fail("cluster.map(shrink, [0])").traceback
    assert "%ddp sync --from R" in said
    cluster.run(f"%ddp sync --from {int(cluster.value('sys.last_value.culprits') == [0])}")
    assert cluster.assert_equal() == before
    cluster.assert_trains_on()


def test_an_item_that_prunes_a_shared_model_is_told_to_prune_a_copy(cluster):
    made = "dense = dn.wrap(nn.Linear(4, 4), compile=False)"
    cluster.ddp(made)
    cluster.run("""
import torch.nn.utils.prune
def zeros(take):
    net = torch.nn.utils.prune.l1_unstructured(take(dn.unwrap(dense)), 'weight', 0.5)
    return int((net.weight == 0).sum())""")
    said = cluster.fail("cluster.map(zeros, [lambda net: net])").traceback
    assert "Make the model again, and have items change copy.deepcopy" in said
    cluster.ddp(made)
    assert cluster.value("list(cluster.map(zeros, [copy.deepcopy] * 4))") == [8] * 4
    cluster.ddp("dense(torch.ones(4, device=device)).sum().backward(); del dense")


def test_an_interrupt_keeps_the_finished_results(cluster):
    cluster.run("""
def work(n):
    try:
        if n > 1: touch(f'began{n}'); gate('never')
    except KeyboardInterrupt:
        return 'cut short'
    return n""")
    cell = cluster.begin("cluster.map(work, range(9))").wait_for("2 of 9 items")
    until((cluster.cwd / "began2").exists, "an item to begin")
    cluster.interrupt()
    assert "2 of 9 items had finished" in cell.finish().traceback
    kinds = cluster.value("[r if type(r) is int else type(r).__name__ for r in cluster.results]")
    assert kinds == [0, 1, *["KeyboardInterrupt"] * 7]
    assert cluster.values("dist.get_world_size()") == [cluster.n] * cluster.n
    cluster.assert_trains_on()


def test_an_item_that_kills_its_rank_costs_only_itself(cluster):
    """The other item holds the GIL for longer than a rank that waits for a dead one may."""
    cluster.ddp("offset = 100")
    cluster.run("""
import ctypes
def work(n):
    if n == 0: touch('holding'); ctypes.PyDLL(None).sleep(5); fit(0.1)
    if n in (1, 5): gate('holding'); os.kill(os.getpid(), signal.SIGKILL)
    return offset + n""")
    cell = cluster.fail("cluster.map(work, range(9))")
    assert "2 of 9 items failed" in cell.traceback
    assert "SIGKILL" in cell.traceback
    found = cluster.value("[getattr(r, 'kind', r) for r in sys.last_value.results]")
    assert found == [100, "died", 102, 103, 104, "died", 106, 107, 108]
    assert re.search(r"Synced .* from rank \d.\nRanks? .* new process.*\n .*offset", cell.text)
    if "%ddp sync --from" in cell.text:
        cluster.follow(cell.text, "%ddp sync")
    assert cluster.values("offset") == [100] * cluster.n
    cluster.assert_equal()


def test_the_rest_runs_even_when_every_rank_has_died(pair):
    pair.run(f"{NOTEBOOK}def work(n): return os._exit(1) if n < 2 else n")
    got = "cluster.map(work, range(4), return_exceptions=True)"
    assert pair.value(f"[getattr(r, 'kind', r) for r in {got}]") == ["died", "died", 2, 3]
    assert pair.value("cluster.map(work, [])") == []


def test_a_killed_coordinator_costs_a_map_no_finished_result(pair):
    pair.run(f"{NOTEBOOK}def work(n): return gate('killed') if n else 'first'")
    coordinator = pair.coordinator()
    cell = pair.begin("cluster.map(work, range(5))").wait_for("1 of 5 items")
    coordinator.kill()
    assert "4 of 5 items failed" in cell.finish().traceback
    (pair.cwd / "killed").touch()
    assert pair.value("(cluster.results[0], cluster.map(work, [0, 1]))") == (
        "first",
        ["first", None],
    )


def test_threads_take_turns_and_each_gets_its_own(pair):
    pair.run(f"""{NOTEBOOK}
from concurrent.futures import ThreadPoolExecutor
def trial(n):
    if n % 4 == 0: return int(cluster.run(f'print({{n}})')[1].text)
    if n % 4 == 1: return cluster.call(lambda: n)
    if n % 4 == 2: return cluster.map(abs, [n, -n])[1]
    cluster.push({{f'v{{n}}': n}}); cluster.memory(); cluster.status()
    return cluster.pull(f'v{{n}}')
with ThreadPoolExecutor(4) as pool: got = list(pool.map(trial, range(32)))""")
    assert pair.value("got") == list(range(32))


def test_a_thread_that_waits_for_the_background_does_not_hold_up_now(ranks):
    ranks.run(f"""{NOTEBOOK}
cluster.run("while True: train(model, opt)", background=True)
(thread := threading.Thread(target=cluster.run, args=['after = 1'])).start()""")
    ranks.ddp("assert 'after' not in globals()", "--now")
    ranks.run("%ddp interrupt\nthread.join()")
    assert ranks.values("after") == [1] * ranks.n


@pytest.mark.gpu
@pytest.mark.nccl
@pytest.mark.parametrize("_shared_ranks", ["nccl"], indirect=True, ids=[""])
def test_an_item_that_ruins_its_gpu_leaves_the_rest_to_other_ranks(ranks):
    ranks.run(f"""{NOTEBOOK}
def work(n):
    if n == 1: torch._assert_async(torch.zeros(1, device=device)); torch.cuda.synchronize()
    return fit(0.1) and n""")
    cell = ranks.fail("cluster.map(work, range(6))")
    assert "device-side assert" in cell.traceback
    assert ranks.value("[r for r in cluster.results if type(r) is int]") == [0, 2, 3, 4, 5]
    ranks.follow(ranks.follow(cell.text, "%ddp restart"), "%ddp sync")
    ranks.assert_sums()

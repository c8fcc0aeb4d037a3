"""Ranks that die, and ranks that will not stop."""

import contextlib
import os
import signal

import psutil
import pytest
from faults import MODEL, SETUP
from harness import until


@pytest.fixture(autouse=True)
def _definitions_everywhere(ranks):
    yield
    if not ranks.busy:
        ranks.ddp(SETUP + MODEL)


@pytest.mark.parametrize(
    ("victim", "death", "named"),
    [
        (0, "os.kill(os.getpid(), 9)", "SIGKILL"),
        (1, "import ctypes; ctypes.string_at(0)", "SIGSEGV"),
    ],
)
def test_training_goes_on_from_the_survivors_step(ranks, victim, death, named):
    ranks.ddp("sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9); mine = rank")
    survivor = 1 - victim
    code = f"""
train(model, opt); sched.step(); then = digest(model, opt)
if rank == {victim}: print('last words'); {death}
train(model, opt)"""
    text = ranks.fault(code, "died", [victim])
    assert f"rank {victim} died: {named}" in text
    assert "last words" in text
    assert "ddp_notebook/engine" not in text
    assert f"    %ddp sync --from {survivor}" in text
    assert f"--from {survivor}" in ranks.refuse("%ddp sync")
    assert ranks.value(f"_dn.current().pull('mine', rank={survivor})") == survivor

    synced = ranks.run(f"%ddp sync model opt sched --from {survivor}").text
    assert " mine," in synced.partition("Still missing")[2]
    ranks.run(f"%ddp sync train digest compiles then --from {survivor}")
    assert ranks.assert_equal() == ranks.assert_equal("then")
    assert ranks.values("rank") == ranks.all
    ranks.ddp("train(model, opt); sched.step()")
    assert ranks.values("compiles()")[victim] == 1
    assert ranks.assert_equal("(sched.optimizer is opt, sched.last_epoch)") == (True, 2)
    ranks.assert_trains_on()
    assert ranks.value("len(_dn.current().splits('model').to_dict()['graphs'])") == 1
    ranks.ddp("torch.set_default_dtype(torch.float64)", f"--ranks {survivor}")
    ranks.follow(text, "%ddp sync")
    assert ranks.values("(mine, torch.ones(1).element_size())")[victim] == (survivor, 8)
    ranks.ddp("torch.set_default_dtype(torch.float32)")


def test_death_between_cells(ranks):
    ranks.ddp(
        "sub = dist.new_group([0, 1])\n"
        "hand = torch.compile(DDP(Net().to(device)), backend='aot_eager')\n"
        "hand._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)"
    )
    os.kill(ranks.pids()[1], signal.SIGKILL)
    until(lambda: "SIGKILL" in ranks.run("%ddp status").text, "the death to be noticed")
    assert "was not run" in ranks.fault("ran = True", "died", [1])
    assert ranks.values("'ran' in dir()") == [False] * ranks.n
    ranks.run("%ddp sync sub hand batch --from 0")
    ranks.ddp("if rank < 2: dist.barrier(sub)\nfor _ in range(3): hand(batch()).sum().backward()")
    ranks.assert_equal("hand._orig_mod.module.layers[0].bias.grad.tolist()")
    ranks.ddp("del hand")


@pytest.mark.parametrize(
    "call", ["dist.all_reduce(big)", "dist.broadcast(big, last)", "dist.broadcast(big, 0)"]
)
def test_death_in_the_middle_of_a_transfer(ranks, call):
    pid = ranks.pids()[-1]
    cell = ranks.begin(
        f"%%ddp\nbig = x.new_zeros(1 << 25)\n{call}\nprint('ready')\nwhile True: {call}"
    )
    cell.wait_for("ready")
    os.kill(pid, signal.SIGKILL)
    assert "formed again" in ranks.judged(cell, "died", [ranks.last])


@contextlib.contextmanager
def recovery_held_up(ranks):
    """Yields a cell in which rank 1 has died. The stopped agent cannot replace it."""
    agent = psutil.Process(ranks.pids()[0]).parent().parent()
    agent.suspend()
    try:
        yield ranks.begin("%%ddp\nif rank == 1: os._exit(7)\ndist.barrier()").wait_for("Replacing")
    finally:
        agent.resume()


def test_rank_0_dies_before_its_peers_have_reached_its_new_store(ranks):
    first = ranks.pids()[0]
    ranks.ddp(f"""
import psutil
def late(*args, usual=dist.TCPStore, **kwargs):
    if not kwargs.get('is_master'):
        if rank == 0: os._exit(9)
        dist.TCPStore = usual
        while psutil.pid_exists({first}): time.sleep(0.01)
    return usual(*args, **kwargs)
dist.TCPStore, kept = late, rank""")
    text = ranks.fault("if rank == 0: 1 / 0\ndist.barrier()", "died", [0])
    assert "formed again" in text
    ranks.ddp("assert kept == rank", f"--ranks 1-{ranks.last}")
    ranks.ddp(SETUP + MODEL)


def test_interrupts_during_a_recovery_do_no_harm(ranks):
    with recovery_held_up(ranks) as cell:
        ranks.interrupt()
        ranks.interrupt()
    assert cell.finish().error["ename"] == "KeyboardInterrupt"
    assert "exit code 7" in cell.traceback
    ranks.assert_sums()


@pytest.mark.slow
def test_a_second_death_during_a_recovery(ranks):
    pids = ranks.pids()
    with recovery_held_up(ranks) as cell:
        os.kill(pids[0], signal.SIGKILL)
    report = ranks.judged(cell, "died", [0, 1])
    assert "Started a new process for ranks 0-1" in report
    if ranks.n == 2:
        assert "No rank survived" in report
    else:
        ranks.follow(report, "%ddp sync")
        ranks.assert_equal()


def test_a_death_during_a_recovery_does_not_hide_the_error_before_it(ranks):
    code = """from ddp_notebook.engine.recovery import rebinding
if rank == 1:
    rebinding.rebind = lambda *_: os._exit(5)
    raise ValueError('bad ' + 'batch')
dist.barrier()"""
    report = ranks.fault(code, "died", [1])
    for expected in ("exit code 5", "this fault: rank 1 raised ValueError", "Error: bad batch"):
        assert expected in report
    ranks.assert_sums()


@pytest.mark.slow
def test_a_rank_that_will_not_stop_is_not_killed(ranks):
    pids = ranks.pids()
    cell = ranks.begin("""%%ddp
kept = rank
while rank == 1:
    try: print('ready'); time.sleep(600)
    except KeyboardInterrupt: pass
dist.barrier()""").wait_for("ready")
    ranks.interrupt()
    assert "%ddp restart --ranks 1" in cell.finish().traceback
    assert "Still busy: rank 1" in ranks.fail("%%ddp\npass", "ClusterError").traceback
    assert ranks.pids() == pids
    assert "may not be consistent" in ranks.run("%ddp pull kept --rank 1").text
    assert ranks.value("kept") == 1
    assert "%ddp sync --from 0" in ranks.run("%ddp restart --ranks 1").text
    ranks.assert_sums()
    assert ranks.values("globals().get('kept')")[:2] == [0, None]

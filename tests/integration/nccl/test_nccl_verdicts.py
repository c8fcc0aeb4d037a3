"""Hangs and verdicts that only NCCL has, since its calls return before their work is done."""

import os
import signal

import pytest
from faults import MODEL, ON_NCCL, SETUP

pytestmark = ON_NCCL
simulated = pytest.mark.simulated

SLOW = "torch.cuda._sleep(3 * 10**9)"  # seconds, and so longer than a verdict takes
PART, WHOLE = "x.new_ones(2 if rank else 3)", "x.new_ones((2 if rank else 3) * world_size)"
RING = """
def exchange(receive_from=(rank - 1) % world_size):
    ops = [dist.P2POp(dist.isend, x, (rank + 1) % world_size)]
    ops += [dist.P2POp(dist.irecv, x.clone(), receive_from)]
    for work in dist.batch_isend_irecv(ops): work.wait()
"""


@pytest.fixture(autouse=True)
def _fresh_x(ranks):
    ranks.ddp("x = torch.ones(3, device=device)")


@pytest.mark.parametrize(
    "blocking",
    [
        "for _ in range(10**6): x.add_(1)",
        "torch.save(model.state_dict(), f'{rank}.pt')",
        "x.untyped_storage().cpu()",
        "import pickle; pickle.dumps(x)",
        "import copy; [copy.deepcopy(x) for _ in range(5000)]",
        "x.new_empty(1 << 24); torch.accelerator.empty_cache()",
    ],
)
def test_a_rank_that_waits_in_any_common_call_is_freed(ranks, blocking):
    text = ranks.fault(f"if rank == 0: 1 / 0\ndist.all_reduce(x)\n{blocking}", "raised", [0])
    assert "waited for rank 0 in all_reduce" in text
    assert "blocked at" in text
    assert not list(ranks.cwd.glob("*.pt"))


@pytest.mark.parametrize("padding", range(3))
def test_a_launch_queue_that_fills_with_collectives(ranks, padding):
    """Each is three launches or so. Whichever of them blocks, ours too, must release the GIL."""
    code = f"""
dist.broadcast(x, 0); dist.all_reduce(x); x.cpu()
if rank:
    dist.all_reduce(x)
    for _ in range({padding}): torch.cuda._sleep(0)
    while True: dist.all_reduce(x)"""
    assert "rank 0 never joined all_reduce" in ranks.fault(code, "deadlock", [0])


def test_a_first_receive_straight_after_a_collective(ranks):
    code = "dist.broadcast(x, 0)\nif rank == 1: dist.recv(x, 0)"
    assert "rank 0 never joined recv" in ranks.fault(code, "deadlock", [0])


def test_a_call_that_holds_the_gil_gives_control_back(ranks):
    # torch reads a tensor that is given as a size without releasing the GIL.
    cell = ranks.begin("""%%ddp
if rank == 1: dist.all_reduce(x); torch.zeros(x[0].long())
print('ready')""").wait_for("too busy to answer")
    ranks.interrupt()
    assert "Still busy: rank 1" in cell.finish(60).traceback
    assert ranks.value("_dn.current().pull('x').tolist()") == [1, 1, 1]
    ranks.follow(ranks.run("%ddp restart --ranks 1").text, "%ddp sync")
    ranks.ddp(SETUP)
    ranks.ddp("train(model, opt)")
    ranks.assert_trains_on()


def test_a_pull_from_a_rank_whose_stream_is_stuck(ranks):
    cell = ranks.begin("""%%ddp
x.fill_(7); x.cpu()
while rank == 1:
    try: torch.cuda._sleep(10**14); print('ready'); x.cpu()
    except KeyboardInterrupt: pass""").wait_for("ready")
    ranks.interrupt()
    assert "%ddp pull still works" in cell.finish(60).traceback
    assert "may not be consistent" in ranks.run("%ddp pull x --rank 1").text
    assert ranks.value("x.tolist()") == [7, 7, 7]
    ranks.run("%ddp restart --ranks 1")
    ranks.ddp(SETUP + MODEL)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        ("dist.gather(x, [x.clone()] * world_size if rank == 1 else None, 1)", "gather"),
        ("dist.all_to_all_single(*[x.new_ones(world_size) for _ in 'ab'])", "all_to_all_single"),
        ("dist.new_group()", "new_group"),
        ("dist.split_group(split_ranks=[[0, 1]])", "split_group"),
    ],
)
def test_a_rank_that_is_blocked_inside_nccl(ranks, call, name):
    cell = ranks.begin(f"%%ddp\nif rank: {call}")
    assert f"rank 0 never joined {name}" in ranks.judged(cell, "deadlock", [0])
    assert "frame #" not in cell.text


def test_a_subgroup_waits_only_for_its_members_and_as_long_as_the_world(ranks):
    ranks.fault("if rank != 1: dist.new_group([1]); dist.barrier()", "deadlock", [1])
    ranks.ddp("sub = dist.new_group([0, 1])")
    timeout = "rank < 2 and sub._get_backend(device).options._timeout.days"
    assert ranks.values(timeout)[:2] == [7, 7]


def test_a_healthy_batch_of_transfers_is_left_alone(ranks):
    ranks.ddp(f"{RING}\nexchange(); dist.all_reduce(x)")
    assert ranks.ddp(f"if rank == 0: {SLOW}\nexchange(); x.cpu(); dist.barrier()").lines == []
    text = ranks.fault("if rank: exchange(); x.cpu()", "deadlock", [0])
    assert "from rank 0" in text


def test_transfers_that_queue_behind_each_other(ranks):
    ranks.ddp(f"{RING}\nexchange(); exchange = None")
    code = """
works = [dist.irecv(x.clone(), (rank - 1) % world_size), dist.isend(x, (rank + 1) % world_size)]
for work in works: work.wait()"""
    assert "wait on each other" in ranks.fault(code, "deadlock", ranks.all)


def test_a_busy_rank_with_a_stuck_stream_is_no_waiter(ranks):
    ranks.ddp("side = dist.new_group(backend='gloo')")
    cell = ranks.begin("""%%ddp
if rank == 0: dist.all_reduce(x); hold('worked')
dist.barrier(side)
if rank: dist.all_reduce(x)""").wait_for("Interrupt stops the cell")
    ranks.open("worked")
    assert cell.finish().error is None


@simulated
@pytest.mark.parametrize("then", ["x.cpu()", "pass"])
def test_a_network_error(ranks, then):
    code = f"if rank == 1: simulate('network_error')\ndist.all_reduce(x); {then}"
    assert "NCCL reported an error in all_reduce" in ranks.fault(code, "deadlock", [1])
    ranks.assert_trains_on()


def test_a_subgroup_that_times_out(ranks):
    ranks.ddp("import datetime; quick = dist.new_group([0, 1], datetime.timedelta(seconds=1))")
    cell = ranks.begin("""%%ddp
if rank == 0: dist.all_reduce(x, group=quick); x.cpu()
if rank == 1: hold('late')""").wait_for("Interrupt stops the cell")
    ranks.open("late")
    assert "rank 1 never joined all_reduce" in ranks.judged(cell, "deadlock", [1])
    ranks.ddp("if rank < 2: dist.destroy_process_group(quick)")


@pytest.mark.parametrize(
    "code",
    [
        "if rank: dist.all_reduce(x, group=a)\ndist.all_reduce(x, group=b)",
        "for g in (a, b) if rank else (b, a): dist.all_reduce(x, group=g)",
        "if rank: train(model, opt)\ndist.all_reduce(x, group=b)",
    ],
)
def test_a_deadlock_across_two_groups(ranks, code):
    ranks.ddp("a, b = dist.new_group(), dist.new_group()")
    assert "wait on each other" in ranks.fault(f"{code}\nx.cpu()", "deadlock", ranks.all)
    ranks.ddp("for g in (a, b): dist.all_reduce(x, group=g); dist.destroy_process_group(g)")


def test_an_asynchronous_operation_holds_up_no_other_group(ranks):
    code = f"""
other = dist.new_group()
if rank == 0: work = dist.all_reduce(x.clone(), async_op=True)
if rank: {SLOW}
dist.all_reduce(x, group=other); x.cpu()
if rank: dist.all_reduce(x.clone())"""
    assert ranks.ddp(code).lines == []


@pytest.mark.needs_driver
def test_a_slow_stream_does_not_wait_for_an_asynchronous_operation(ranks):
    ranks.ddp("other = dist.new_group()")
    code = f"""
if rank == 0: work = dist.all_reduce(x.clone(), async_op=True); {SLOW}; x.cpu()
dist.all_reduce(x, group=other); x.cpu()
if rank: dist.all_reduce(x.clone())"""
    assert ranks.ddp(code).lines == []


def test_a_deadlock_after_an_uneven_all_gather(ranks):
    code = """
parts = [x.new_zeros(size + 1) for size in range(world_size)]
dist.all_gather(parts, x.new_ones(rank + 1)); train(model, opt); x.cpu()
if rank: dist.all_reduce(x); x.cpu()"""
    assert "suspect" not in ranks.fault(code, "deadlock", [0])


@pytest.mark.parametrize(
    ("code", "flags", "words"),
    [
        ("dist.broadcast(x, 0)", "--ranks 0", "finished broadcast of float32[3] rooted at rank 0"),
        ("dist.send(x, 1)", "--ranks 0", "finished send to rank 1 without a match"),
        ("dist.broadcast(x[: 2 if rank else 3], 0)", "", "do not match"),
        pytest.param(
            "import torch.distributed._functional_collectives as fc\n"
            "fc.all_reduce(x[: 2 if rank else 3], 'sum', dist.group.WORLD).sum().item()",
            "",
            "issued operations that do not match",
            marks=pytest.mark.needs_driver,
        ),
        ("dist.all_reduce(x[: 2 if rank else 3])", "", "do not match"),
        (f"dist.all_gather_into_tensor({WHOLE}, {PART});", "", "do not match"),
        (f"dist.all_gather(list({WHOLE}.chunk(world_size)), {PART});", "", "do not match"),
        (f"dist.reduce_scatter_tensor({PART}, {WHOLE});", "", "do not match"),
    ],
)
def test_a_mismatch_that_nccl_completes(ranks, code, flags, words):
    ranks.ddp("if rank < 2: dist.recv(x, 0) if rank else dist.send(x, 1)")
    assert words in ranks.fail(f"%%ddp {flags}\n{code}").traceback
    assert ranks.value("sys.last_value.kind") == "deadlock"
    ranks.assert_sums()


# Polling is no wait that can be recognised, and this loop does not even end on an Interrupt.
UNSEEN = """
if rank == 1:
    work = dist.all_reduce(x, async_op=True); print('ready')
    while True:
        try:
            while not work.is_completed(): time.sleep(0.01)
            break
        except KeyboardInterrupt: pass
"""


@pytest.mark.needs_driver
def test_an_interrupt_aborts_a_wait_that_is_not_recognised(ranks):
    assert "formed again" in ranks.interrupted(UNSEEN)


@pytest.mark.needs_driver
def test_a_timeout_aborts_a_wait_that_is_not_recognised(ranks):
    assert "formed again" in ranks.fault(UNSEEN, "timeout", [1], "--timeout 1")


@pytest.mark.needs_driver
def test_a_death_aborts_a_wait_that_is_not_recognised_and_a_worker_goes_on(ranks):
    pid = ranks.pids()[0]
    cell = ranks.begin(f"%%ddp{UNSEEN}    print('aborted'); hold('written')\nsaved = True")
    cell.wait_for("ready")
    os.kill(pid, signal.SIGKILL)
    cell.wait_for("aborted")
    ranks.open("written")
    ranks.judged(cell, "died", [0])
    assert ranks.values("globals().get('saved')")[1]
    ranks.ddp(SETUP + MODEL)


def test_a_device_side_assert_on_one_rank(ranks):
    ranks.ddp("sub = dist.new_group([0, 1]); history = [rank]")
    before = ranks.assert_equal()
    text = ranks.fail("""%%ddp
if rank == 1: x[torch.tensor([99], device=device)].cpu()
train(model, opt, 5)""").traceback
    assert "rank 1 raised" in text
    assert "The GPU context of rank 1 is lost" in text
    assert "is lost" in ranks.fail("%%ddp\npass", "ClusterError").traceback
    assert ranks.value("_dn.current().pull('history', rank=1)") == [1]
    ranks.run("%ddp pull model\nimport torch")
    assert ranks.value("all(p.isfinite().all() for p in model.parameters())")

    replaced = ranks.follow(text, "%ddp restart")
    assert "gradients were cleared" in replaced
    ranks.follow(replaced, "%ddp sync")
    ranks.run("%ddp sync sub --from 0")
    ranks.ddp(SETUP + "if rank < 2: dist.barrier(sub)")
    assert ranks.assert_equal() == before
    ranks.ddp("train(model, opt)")
    ranks.assert_trains_on()


@simulated
def test_a_death_inside_nccls_init_during_a_recovery(ranks):
    ranks.ddp("kept = rank")
    code = "if rank == 1: simulate('death_in_init')\nif rank: dist.barrier()"
    report = ranks.fault(code, "died", [1])
    assert "the repair of this fault: deadlock: rank 0 never joined barrier" in report
    assert "Started a new process for rank 1" in report
    assert ranks.values("globals().get('kept')")[:2] == [0, None]
    ranks.ddp(SETUP + MODEL)


@simulated
def test_an_abort_that_never_returns(ranks):
    ranks.fault("if rank: simulate('hang_in_abort'); train(model, opt, 2)", "deadlock", [0])
    ranks.assert_trains_on()

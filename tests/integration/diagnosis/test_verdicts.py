"""Errors, deadlocks, Interrupts and timeouts: who is named, and that the ranks go on."""

import pytest


def test_one_rank_raises_while_the_others_wait(ranks):
    text = ranks.fault(
        "kept = rank\nif rank == 1: 1 / 0\ndist.all_reduce(x); x.cpu()", "raised", [1]
    )
    assert text.index("ZeroDivisionError: division") < text.index("waited for rank 1 in all_reduce")
    assert "line 4: dist.all_reduce(x)" in text
    assert text.count("Traceback") == 1
    assert ranks.values("kept") == ranks.all
    ranks.assert_trains_on()


def test_system_exit(ranks):
    assert "SystemExit" in ranks.fault("if rank == 0: sys.exit(0)\ndist.barrier()", "raised", [0])


def test_the_error_shows_at_once_and_a_working_peer_finishes(ranks):
    cell = ranks.begin(
        "%%ddp\nif rank == 1: raise ValueError('bad batch')\n"
        "if rank == 0: hold('saved'); checkpoint = 'whole'\ndist.barrier()"
    )
    cell.wait_for("ValueError: bad batch").wait_for(
        "waiting in barrier" if ranks.n > 2 else "running"
    )
    ranks.open("saved")
    ranks.judged(cell, "raised", [1])
    assert "bad batch" not in cell.text
    assert ranks.value("_dn.current().pull('checkpoint')") == "whole"


def test_a_waiters_clean_up_runs_and_cannot_swallow_the_end(ranks):
    code = """
while True:
    try:
        if rank == 0: break
        dist.barrier()
    except Exception:
        time.sleep(0.05); tidied = True
    x.new_ones(1).cpu(); model(batch())"""
    ranks.fault(f"tidied = False{code}", "deadlock", [0])
    assert ranks.backend == "nccl" or ranks.values("tidied")[1]


@pytest.mark.parametrize(
    ("code", "flags", "operation"),
    [
        ("if rank: dist.all_reduce(x)", "", "all_reduce"),
        ("dist.barrier()", "--ranks 1", "barrier"),
        ("if rank: dist.all_gather_object([None] * world_size, 1)", "", "all_gather_object"),
        ("if rank: dist.all_reduce(x, async_op=True).get_future().wait()", "", "all_reduce"),
        ("if rank: train(model, opt)", "", "all_reduce"),
        ("if rank == 1: dist.send(x, 0)", "", "send to rank 0"),
        ("if rank: dist.new_group(backend='gloo')", "", "new_group"),
        pytest.param(
            "import torch.distributed._functional_collectives as fc\n"
            "if rank: fc.all_reduce(x, 'sum', dist.group.WORLD).sum().item()",
            "",
            "all_reduce",
            marks=pytest.mark.needs_driver,  # without it, the report says "collective"
        ),
    ],
)
def test_a_rank_never_comes(ranks, code, flags, operation):
    culprits = [r for r in ranks.all if r != 1] if flags else [0]
    cell = ranks.begin(f"%%ddp {flags}\n{code}")
    text = ranks.judged(cell, "deadlock", culprits)
    assert f"never joined {operation}" in text
    assert "frame #" not in cell.text
    assert "Cell In[" in text
    assert ("left out by --ranks" in text) == bool(flags)


def test_fewer_batches(ranks):
    text = ranks.fault("train(model, opt, 3 if rank == last else 4)", "deadlock", [ranks.last])
    assert "model.join()" in text
    assert ranks.values("[p.grad for p in model.parameters()]") == [[None] * 6] * ranks.n
    ranks.assert_trains_on()


def test_different_collectives_are_shown_side_by_side(ranks):
    text = ranks.fault("dist.barrier() if rank else dist.broadcast(x, 0)", "deadlock", ranks.all)
    # On NCCL the barrier may finish, on the broadcast's bytes.
    barrier = "barrier (pending)" if ranks.backend == "gloo" else "barrier"
    assert [line for line in text.splitlines() if "broadcast of" in line and barrier in line]


def test_different_roots(ranks):
    code = "dist.broadcast(x, src=rank)"
    assert "rooted at rank 1" in ranks.fault(code, "deadlock", ranks.all)


@pytest.mark.parametrize("call", ["dist.recv(x, (rank + 1) % world_size)", "dist.recv(x)"])
def test_a_ring_of_receives(ranks, call):
    if ranks.backend == "nccl" and call == "dist.recv(x)":
        pytest.skip("NCCL cannot receive from any rank")
    assert "wait on each other" in ranks.fault(call, "deadlock", ranks.all)


def test_a_cycle_through_subgroups(ranks):
    ranks.ddp("a, b = dist.new_group([0, 1]), dist.new_group([0, 1])")
    ranks.fault("if rank < 2: dist.all_reduce(x, group=b if rank else a)", "deadlock", [0, 1])
    ranks.ddp("if rank < 2: dist.all_reduce(x, group=a); dist.all_reduce(x, group=b)")


@pytest.mark.parametrize(
    "code",
    [
        "if rank == 0: work = dist.all_reduce(x, async_op=True)",
        "if rank == 0: works = [dist.isend(x, r) for r in range(1, world_size)]",
    ],
)
def test_a_cell_ends_with_an_operation_that_cannot_complete(ranks, code):
    # On NCCL the first send to a rank blocks until that connects, so no other send is made.
    absent = [1] if ranks.backend == "nccl" and "isend" in code else ranks.all[1:]
    assert "line 2: if rank == 0" in ranks.fault(code, "deadlock", absent)


def test_a_cell_ends_with_operations_that_do_not_match(ranks):
    code = "dist.all_reduce(x, async_op=True) if rank else dist.broadcast(x, 1, async_op=True);"
    ranks.fault(code, "deadlock", ranks.all)


def test_transfers_do_not_upset_the_count(ranks):
    code = """
sent = x.cpu() if dist.get_backend() == 'gloo' else x  # Gloo cannot send from a GPU
for _ in range(3):
    if rank == 0: dist.send(sent, 1)
    if rank == 1: dist.recv(sent, None if dist.get_backend() == 'gloo' else 0)
if dist.get_backend() == 'gloo': dist.monitored_barrier()
work = dist.all_reduce(x, async_op=True)"""
    assert ranks.ddp(code).lines == []
    assert "barrier" in ranks.fault("if rank != 1: dist.barrier()", "deadlock", [1])


def test_a_slow_rank_is_shown_and_left_alone(ranks):
    cell = ranks.begin("%%ddp\nif rank == 1: hold('slow')\ndist.barrier()\nprint('through')")
    cell.wait_for("waiting in barrier").wait_for("line 3: dist.barrier()").wait_for("for 5 s")
    ranks.open("slow")
    assert (cell.finish().error, cell.lines) == (None, ["through"])


@pytest.mark.needs_driver
def test_a_pending_operation_does_not_make_a_working_rank_a_waiter(ranks):
    cell = ranks.begin("""%%ddp
other = dist.new_group()
if rank == 0:
    work = dist.all_reduce(x, async_op=True)
    hold('overlap')
    dist.barrier(other)
    work.wait()
else:
    dist.barrier(other)
    dist.all_reduce(x)""")
    cell.wait_for("Interrupt stops the cell")
    ranks.open("overlap")
    assert cell.finish().error is None


def test_a_background_thread_that_will_come(ranks):
    cell = ranks.begin("""%%ddp
def later():
    hold('thread')
    dist.all_reduce(x)
if rank == 0: threading.Thread(target=later).start()
else: dist.all_reduce(x); x.cpu()""")
    cell.wait_for("a thread that may still communicate")
    ranks.open("thread")
    assert cell.finish().error is None
    ranks.assert_sums()


def test_async_save_outlives_its_cell_and_a_fault(ranks):
    ranks.ddp("""
import torch.distributed.checkpoint as dcp
class Slow(dcp.FileSystemWriter):
    def write_data(self, *args):
        if rank == 1: hold('disk')
        return super().write_data(*args)
saving = dcp.async_save(
    {'x': x}, storage_writer=Slow('checkpoint'), process_group=dist.new_group(backend='gloo')
)""")
    ranks.assert_sums()
    assert "formed again" not in ranks.fault("typo", "raised", ranks.all)
    cell = ranks.begin("%%ddp\nif rank: dist.barrier()").wait_for("Interrupt stops the cell")
    ranks.open("disk")
    ranks.judged(cell, "deadlock", [0])
    ranks.ddp("saving.result();")
    assert (ranks.cwd / "checkpoint" / ".metadata").exists()


def test_interrupt_in_a_collective(ranks):
    ranks.interrupted("if rank == 0: print('ready'); time.sleep(600)\ndist.barrier()")
    ranks.assert_trains_on()


def test_interrupt_in_training(ranks):
    text = ranks.interrupted("train(model, opt); print('ready'); train(model, opt, 10**6)")
    assert "suspect" not in text
    ranks.assert_trains_on()


def test_interrupt_in_a_compile(ranks):
    ranks.ddp("""
def slow_backend(graph, inputs):
    if rank == 0: print('ready'); hold('compiled')
    return graph
fresh = dn.wrap(Net(), compile={'backend': slow_backend})
fresh_opt = torch.optim.SGD(fresh.parameters(), lr=0.1)""")
    ranks.interrupted("train(fresh, fresh_opt)")
    ranks.open("compiled")
    ranks.ddp("train(fresh, fresh_opt)")
    ranks.assert_trains_on("fresh", "fresh_opt")
    assert ranks.value("len(_dn.current().splits('fresh').to_dict()['graphs'][0]['splits'])") == 2


def test_an_interrupt_waits_for_the_optimizer_step_to_end(ranks):
    ranks.ddp("""
def pause(*_):
    print('ready'); hold('stepped')
hook = opt.register_step_pre_hook(pause)""")
    steps = ranks.assert_equal("int(next(iter(opt.state.values()))['step'])")
    cell = ranks.begin("%%ddp\ntrain(model, opt, 100)").wait_for("ready")
    ranks.interrupt()
    cell.wait_for("Interrupt stops the cell")
    ranks.open("stepped")
    assert cell.finish().error["ename"] == "KeyboardInterrupt"
    ranks.ddp("hook.remove()")
    assert ranks.assert_equal("int(next(iter(opt.state.values()))['step'])") == steps + 1


def test_timeout(ranks):
    code = "def nap(): time.sleep(600)\nif rank == 1: nap()\ndist.barrier()"
    text = ranks.fault(code, "timeout", [1], "--timeout 1")
    assert "Stack of rank 1" in text
    assert "in nap" in text
    assert "in barrier" in text
    ranks.fault("while True: pass", "timeout", ranks.all, "--timeout 0.5")


def test_a_cell_that_destroys_the_group_leaves_a_new_one(ranks):
    assert (
        "formed again"
        in ranks.ddp("import inspect; inspect.unwrap(dist.destroy_process_group)()").text
    )
    ranks.assert_sums()
    ranks.assert_trains_on()


def test_an_unrelated_thread_and_an_odd_tag_change_nothing(ranks):
    ranks.ddp("""
import enum
Tag = enum.IntEnum('Tag', 'A')
def monitor():
    while dist.is_available() and not os.path.exists('enough'): time.sleep(0.05)
threading.Thread(target=monitor, daemon=True).start()""")
    ranks.fault("if rank == 1: dist.send(x, 0, tag=Tag.A)", "deadlock", [0])
    ranks.open("enough")


def test_a_call_that_the_backend_refuses_upsets_no_later_verdict(ranks):
    refused = "try: dist.all_gather([x], x)\nexcept (RuntimeError, ValueError): pass\n"
    ranks.fault(f"{refused}dist.all_reduce(x)\nif rank: dist.barrier()", "deadlock", [0])

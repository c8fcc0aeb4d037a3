"""Each mode of --nccl-errors, and settings that a user may keep."""

import pytest
from faults import Ranks

pytestmark = [pytest.mark.gpu, pytest.mark.nccl]


def timed_out(ranks, name, code, shown):
    """Run `code` with rank 1 held back until the others' timeout has had its effect."""
    cell = ranks.begin(f"%%ddp\nif rank == 1: hold({name!r})\nelse: {code}").wait_for(shown)
    ranks.open(name)
    return cell


def shorten_timeout(ranks):
    """To less than the three silent seconds after which a cell shows its status."""
    ranks.ddp("import datetime; dist.barrier()")
    ranks.ddp("dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))")


def test_recover_aborts_and_the_ranks_live(tmp_path):
    with Ranks(tmp_path, "nccl", flags="--nccl-errors recover") as ranks:
        assert "NCCL errors: recover" in ranks.started
        pids, before = ranks.pids(), ranks.assert_equal()
        shorten_timeout(ranks)
        cell = timed_out(ranks, "go", "train(model, opt, 3)", "Interrupt stops the cell")
        assert "suspect" not in ranks.judged(cell, "deadlock", [1])
        assert (ranks.pids(), ranks.assert_equal()) == (pids, before)

        # A peer that comes after the timeout completes the collective, but the cell still fails.
        shorten_timeout(ranks)
        cell = ranks.begin("%%ddp\nif rank == 1: hold('then')\ndist.all_reduce(x)")
        cell.wait_for("Interrupt stops the cell")
        ranks.open("then")
        assert "a timeout" in cell.finish().traceback
        ranks.assert_trains_on()


def test_crash_ends_a_rank_whose_collective_times_out(tmp_path):
    with Ranks(tmp_path, "nccl", flags="--nccl-errors crash") as ranks:
        assert "NCCL errors: crash" in ranks.started
        ranks.fault("if rank: dist.barrier()", "deadlock", [0])
        shorten_timeout(ranks)
        cell = ranks.begin("""%%ddp
kept = rank
if rank == 0: dist.all_reduce(x); x.cpu(); hold('never')
else: hold('go')""").wait_for("died")
        ranks.open("go")
        assert "SIGABRT" in ranks.judged(cell, "died", [0])
        assert ranks.values("globals().get('kept')") == [None, *ranks.all[1:]]


def test_block_waits_in_the_call_and_raises_on_a_timeout(tmp_path):
    with Ranks(tmp_path, "nccl", flags="--nccl-errors block") as ranks:
        assert "NCCL errors: block" in ranks.started
        pids, before = ranks.pids(), ranks.assert_equal()
        calls = (
            "dist.all_reduce(x)",
            "dist.all_reduce(x, async_op=True).wait()",
            "model(batch()).sum().backward()",
        )
        for number, call in enumerate(calls):
            ranks.ddp("passed = False")
            code = f"for _ in range(3): dist.all_reduce(x)\nif rank != 1: {call}; passed = True"
            assert "rank 1 never joined all_reduce" in ranks.fault(code, "deadlock", [1])
            shorten_timeout(ranks)
            cell = timed_out(
                ranks, f"go{number}", f"{call}; passed = True", "not finished after 1 s"
            )
            assert "--collective-timeout" in cell.finish().traceback
            assert ranks.value("sys.last_value.kind") == "raised"
            assert ranks.values("passed") == [False] * ranks.n
        # Such a copy would hold the driver's lock.
        text = ranks.fault("if rank == 0: 1 / 0\ntrain(model, opt, 2); x.to('cpu')", "raised", [0])
        assert "could not be saved" not in text
        assert (ranks.pids(), ranks.assert_equal()) == (pids, before)
        ranks.assert_trains_on()


def test_connecting_on_first_use(tmp_path):
    with Ranks(tmp_path, "nccl", flags="--env NCCL_RUNTIME_CONNECT=1") as ranks:
        assert "NCCL_RUNTIME_CONNECT=1 is kept" in ranks.started
        ranks.ddp("sub = dist.new_group()")
        text = ranks.fault("if rank: dist.all_reduce(x, group=sub)", "deadlock", [0])
        assert "never joined all_reduce" in text
        # DDP makes its calls from C++, where only the last resort may see them.
        cell = ranks.begin("%%ddp --timeout 2\nif rank: train(model, opt)")
        assert cell.finish().error["ename"] == "RankError"
        ranks.assert_trains_on()


def test_where_torch_aborts_by_itself_no_garbage_passes_for_weights(tmp_path):
    with Ranks(tmp_path, "nccl", flags="--env TORCH_NCCL_ASYNC_ERROR_HANDLING=2") as ranks:
        before = ranks.assert_equal()
        shorten_timeout(ranks)
        text = (
            timed_out(ranks, "go", "train(model, opt, 3)", "Interrupt stops the cell")
            .finish()
            .traceback
        )
        assert "suspect" in text
        assert ranks.values("digest(model, opt)")[1] == before


def test_nccl2_where_it_has_no_recorder(tmp_path, kernel):
    if not kernel.value("__import__('importlib.metadata').metadata.version('torch')").startswith(
        "2.14"
    ):
        pytest.skip("only torch 2.14 has nccl2 without a flight recorder")
    with Ranks(tmp_path, "nccl", flags="--backend nccl2") as ranks:
        assert "gets no verdict until you Interrupt" in ranks.started
        before = ranks.assert_equal()
        ranks.interrupted("if rank: print('ready'); train(model, opt, 2)")
        assert ranks.assert_equal() == before

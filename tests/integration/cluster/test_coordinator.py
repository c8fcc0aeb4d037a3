"""The coordinator of ranks that are not kept: what its death, or its silence, costs."""

import signal

import psutil
import pytest
from faults import MODEL, SETUP
from harness import DEADLINE, Kernel, alive, until
from long_runs import COUNTING, LOOP, finish, in_background, under_way


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("coordinator")) as started:
        started.before_coordinator()
        started.run("%ddp start -n 2 --device cpu")
        started.ddp(SETUP + MODEL + LOOP + "\nkept = rank")
        yield started


def assert_nothing_is_lost(kernel):
    assert kernel.value("_dn.current().gather('kept')") == [0, 1]
    assert "diverged" not in kernel.ddp("train(model, opt, 2)").text
    assert len(set(kernel.values("digest(model, opt)"))) == 1


def test_cells_go_through_ipyparallels_controller(kernel):
    [controller] = [each.pid for each in kernel.roster().workers if each.rank == -1]
    psutil.Process(controller).suspend()
    try:
        cell = kernel.begin("%%ddp\nopen('ran', 'w').close()").wait_for("Running for")
        assert not (kernel.cwd / "ran").exists()
    finally:
        psutil.Process(controller).resume()
    assert cell.finish().error is None


def test_a_stock_client_reaches_idle_ranks(kernel):
    import ipyparallel

    with ipyparallel.Client(connection_info=kernel.roster().controller["client"]) as client:
        client.wait_for_engines(2, timeout=DEADLINE, interactive=False)
        assert sorted(client[:].pull("kept", block=True)) == [0, 1]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_idle_ranks_outlive_it_and_still_follow_the_notebook(kernel, number):
    kernel.run(f"%env SET_BEFORE={number:d}")
    kernel.ddp("pass")
    kernel.kill_coordinator(number)
    assert_nothing_is_lost(kernel)
    kernel.fail("%%ddp\nif rank: os._exit(1)")
    kernel.run("%ddp sync --from 0")
    assert kernel.values("os.environ['SET_BEFORE']") == [f"{number:d}"] * 2
    kernel.ddp("kept = rank")


def test_a_cell_in_the_foreground_goes_on_and_the_advice_follows_it(kernel):
    coordinator = kernel.coordinator()
    cell = kernel.begin(f"%%ddp\n{COUNTING}").wait_for("under way")
    coordinator.kill()
    assert "%ddp wait follows it" in cell.finish().traceback
    assert "After step" in kernel.ddp("dist.barrier()", "--now").text
    finish(kernel)
    assert_nothing_is_lost(kernel)


def test_a_fault_in_the_background_is_still_repaired_and_shown_under_its_cell(kernel):
    cell = under_way(kernel, COUNTING)
    kernel.kill_coordinator()
    (kernel.cwd / "fault").touch()
    assert "rank 1 raised ZeroDivisionError" in cell.later(lambda cell: cell.error).traceback
    assert "under way" in cell.text
    assert "Running" not in cell.text
    kernel.fail("%ddp wait")
    assert_nothing_is_lost(kernel)


@pytest.mark.parametrize(
    "place",
    [
        "jobs.supervisor.abort",
        "recovery.concluding.Recovery._recover",
        "recovery.repair.Repairer.run",
    ],
)
def test_a_kill_during_a_recovery_loses_nothing(kernel, place):
    die = "lambda *_, **__: os.kill(os.getpid(), 9)"
    kernel.in_coordinator(
        f"import os, unittest.mock as m; m.patch('ddp_notebook.coordinator.{place}', {die}).start()"
    )
    kernel.fail("%%ddp\nif rank: train(model, opt)", "ClusterError")
    kernel.begin("%ddp wait").finish()
    assert_nothing_is_lost(kernel)


def test_a_failed_cell_is_remembered_and_its_error_is_still_owed(kernel):
    in_background(kernel, "1 / rank").later(lambda cell: cell.error)
    until(lambda: "ZeroDivisionError" in kernel.run("%ddp status").text, "the cell's end")
    kernel.kill_coordinator()
    assert "rank 0 raised ZeroDivisionError" in kernel.fail("%%ddp\nran = True").traceback
    cell = kernel.begin("%ddp debug")
    kernel.answer("q")
    assert cell.finish().error is None
    assert kernel.values("'ran' in dir()") == [False, False]


def test_an_input_box_is_shown_again(kernel):
    kernel.ddp("name = input('Name? ')", "--background --ranks 0").later("shows its input box")
    kernel.kill_coordinator()
    cell = kernel.begin("%ddp wait")
    assert kernel.answer("me") == ["[rank 0] Name? "]
    assert cell.finish().error is None
    assert kernel.value("_dn.current().pull('name')") == "me"


def test_a_sharded_model_can_be_pulled_at_once(kernel):
    kernel.ddp("from torch.distributed.fsdp import fully_shard")
    kernel.ddp("sharded = fully_shard(torch.nn.Linear(4, 4))")
    kernel.kill_coordinator()
    assert kernel.value("list(_dn.current().pull('sharded').weight.shape)") == [4, 4]
    kernel.ddp("del sharded")


def test_an_interrupt_gives_control_back_when_it_is_frozen(kernel):
    coordinator = kernel.coordinator()
    cell = kernel.begin("%%ddp\nprint('ready'); hold('never')").wait_for("ready")
    coordinator.suspend()
    try:
        kernel.interrupt()
        assert "No answer from the coordinator" in cell.finish().traceback
    finally:
        coordinator.resume()
    assert_nothing_is_lost(kernel)


def test_stop_leaves_no_process_after_it_was_replaced(kernel):
    roster = kernel.roster()
    agent = psutil.Process(roster.hosts[0].machine.pid)
    processes = [kernel.coordinator(), agent, *agent.children(recursive=True)]
    kernel.run("%ddp stop")
    until(lambda: not alive(processes), "every process to end")
    assert kernel.descendants() == []


def test_another_coordinator_repairs_a_fault_on_any_backend(ranks):
    ranks.ddp(LOOP)
    cell = under_way(ranks, COUNTING)
    ranks.kill_coordinator()
    (ranks.cwd / "fault").touch()
    assert "The group was formed again" in cell.later(lambda cell: cell.error).traceback
    ranks.fail("%ddp wait")
    ranks.assert_trains_on()

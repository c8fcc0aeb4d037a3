"""Ranks on other hosts, through real SSH, Open MPI and Slurm."""

import ast
import contextlib
import os
import re
import shlex
import subprocess
import sys
import time

import nbformat
import psutil
import pytest
from faults import MODEL, SETUP
from harness import Kernel, connections, until
from hosts import Network, end, require, sh, slurm
from long_runs import COUNTING, LOOP, Keeping, finish, under_way

pytestmark = pytest.mark.multihost

WHERE = "(__import__('socket').gethostname(), local_rank, os.environ['LOCAL_WORLD_SIZE'])"


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("net")) as built:
        yield built


def notebook(network, **env):
    return Kernel(network.notebook_folder, {"TMPDIR": str(network.notebook_folder), **env})


@pytest.fixture(scope="module")
def four(network):
    start = f"%ddp start --hosts a:2,b:2 --device cpu --launcher-option config={network.config}"
    with notebook(network) as kernel:
        kernel.run(start)
        kernel.ddp(SETUP + MODEL)
        yield kernel


def assert_works(kernel, n):
    """Output, push, pull, a verdict and the recovery after it."""
    kernel.run("class Box: pass\nbox = Box(); box.data = bytes(5 << 20)")
    code = "t = torch.tensor(rank + 1); dist.all_reduce(t); print(rank); box.total = int(t)"
    assert kernel.ddp(code, "--push box").lines == [f"[rank {r}] {r}" for r in range(n)]
    assert (
        f"rank {n - 1} never joined"
        in kernel.fail(f"%%ddp\nif rank < {n - 1}: dist.barrier()").traceback
    )
    kernel.ddp("dist.barrier()")
    kernel.run(f"%ddp pull box --rank {n - 1}")
    assert kernel.value("(type(box) is Box, len(box.data), box.total)") == (
        True,
        5 << 20,
        n * (n + 1) // 2,
    )


def assert_trains_on(kernel):
    kernel.ddp("train(model, opt, 2)")
    assert len(set(kernel.values("digest(model, opt)"))) == 1


def follow_the_report(kernel, text):
    source = re.search(r"%ddp sync --from (\d)", text)[1]
    kernel.ddp(SETUP)
    kernel.run(f"%ddp sync model opt --from {source}")
    assert_trains_on(kernel)


def test_ranks_and_addresses_come_out_right(four, network):
    assert four.values(WHERE) == [(f"host-{h}", local, "2") for h in "ab" for local in (0, 1)]
    names = ("MASTER_ADDR", "GROUP_RANK", "GROUP_WORLD_SIZE", "GLOO_SOCKET_IFNAME")
    assert four.values(f"[os.environ[name] for name in {names}]")[3] == [
        network.ip["a"],
        "1",
        "2",
        "net0",
    ]
    assert four.value("[r['host'] for r in _dn.current().status().to_dict()['ranks']]") == [*"aabb"]
    assert four.values(f"os.listdir({str(network.notebook_folder)!r})") == [[]] * 4


@pytest.mark.slow
def test_an_exports_launch_lines_work(four, network):
    assert len(set(four.values("hash('a set has one order on all hosts')"))) == 1
    code = "%%ddp\nt = torch.tensor(rank); dist.all_reduce(t); print(f'rank {rank} has {t}')"
    saved, script = network.folder / "sum.ipynb", network.folder / "sum.py"
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)]), saved)
    said = four.run(f"%ddp export {script} --notebook {saved}").text
    # These hosts' names do not resolve, so Gloo cannot find its interface by itself.
    setup = f"export GLOO_SOCKET_IFNAME=net0 PATH={os.path.dirname(sys.executable)}:$PATH"
    with contextlib.ExitStack() as stack:
        runs = []
        for line, host in re.findall(r"(torchrun .*# on (\w+))", said):
            command = ["ssh", "-F", network.config, host, f"{setup}; {line}"]
            runs.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(end, runs[-1])
        printed = [sorted(re.findall(r"(\d) has 6", r.communicate(None, 120)[0])) for r in runs]
    assert printed == [["0", "1"], ["2", "3"]]


def test_hosts_get_the_projects_modules_and_not_the_environment(four, network):
    (package := network.notebook_folder / "nets" / "parts").mkdir(parents=True)
    (package / "head.py").write_text("from sizes import WIDTH\ndef width(): return WIDTH")
    (network.notebook_folder / "sizes.py").write_text("WIDTH = 1")
    (network.notebook_folder / "private.py").write_text("")
    four.ddp("from nets.parts.head import width")
    assert four.values("width()") == [1] * 4
    assert four.values("__import__('glob').glob(sys.path[-1] + '/p*.py')") == [[]] * 4
    four.run("%load_ext autoreload\n%autoreload 2")
    (package / "head.py").write_text("from sizes import WIDTH\ndef width(): return WIDTH + 1")
    assert four.values("width()") == [2] * 4
    four.run("%autoreload 0\n%env PRIVATE=1")
    assert "Use %env in a %%ddp cell" in four.ddp("assert 'PRIVATE' not in os.environ").text
    four.ddp("%env PRIVATE=2")
    assert four.values("os.environ['PRIVATE']") == ["2"] * 4


def test_cells_transfers_verdicts_and_splits(four):
    assert len(four.value("_dn.current().splits('model').to_dict()['graphs'][0]['splits']")) == 3
    assert_works(four, 4)
    text = four.fail("%%ddp\nif rank == 3: os._exit(5)\ntrain(model, opt)").traceback
    assert "rank 3 died: exit code 5" in text
    follow_the_report(four, text)


def test_a_total_after_fewer_batches_ends_no_rank(four):
    report = four.fail("%%ddp\ntrain(model, opt, 2 if rank == 3 else 3); dist.all_reduce(x)")
    assert "issued operations that do not match" in report.traceback
    assert len(set(four.values("digest(model, opt)"))) == 1


def test_what_the_notebook_listens_on_needs_a_key_that_no_command_line_has(four, network):
    import zmq.utils.monitor

    keys = [four.roster().endpoint[1], four.roster().controller["engine"]["curve_serverkey"]]
    descendants = [*four.descendants(), *network.processes("a"), *network.processes("b")]
    exposed = " ".join(word for p in descendants for word in (*p.cmdline(), *p.environ().values()))
    assert [len(key) for key in keys if key not in exposed] == [40, 40]

    listeners = [
        connection.laddr
        for process in [four.process, *four.descendants()]
        for connection in connections(process)
        if connection.status == psutil.CONN_LISTEN and connection.laddr.ip != "127.0.0.1"
    ]
    assert {address.ip for address in listeners} == {network.ip["notebook"]}
    context = zmq.Context()
    for address in listeners:
        stranger = context.socket(zmq.DEALER)
        events = stranger.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        stranger.connect(f"tcp://{address.ip}:{address.port}")
        assert events.poll(60_000)
        assert zmq.utils.monitor.recv_monitor_message(events)["event"] == zmq.EVENT_DISCONNECTED
    context.destroy(linger=0)


def test_a_host_that_crashes_is_started_again(four, network):
    cell = four.begin("%%ddp\nprint('ready')\nif rank > 1: time.sleep(600)\ndist.barrier()")
    cell.wait_for("ready")
    network.kill("b")
    assert "ranks 2-3 died" in cell.finish().traceback
    follow_the_report(four, cell.traceback)


@pytest.mark.slow
def test_a_cut_link_gives_a_verdict_and_the_work_is_kept(four, network):
    code = "%%ddp\nkept = rank\ndist.barrier(); print('ready')\nwhile True: dist.barrier()"
    cell = four.begin(code).wait_for("ready")
    cut_off = network.processes("b")
    network.link("b", "down")
    try:
        text = cell.finish(60).traceback
        assert "ranks 2-3 died: its host is gone, or out of reach" in text
        assert "%ddp pull NAME" in text
        assert four.value("_dn.current().pull('kept', rank=1)") == 1
        until(lambda: not set(cut_off) & set(network.processes("b")), "the ranks there to end", 60)
    finally:
        network.link("b", "up")
    follow_the_report(four, four.fail("%%ddp\npass").traceback)


def test_remote_ranks_outlive_their_coordinator(four):
    four.ddp("kept = rank")
    four.kill_coordinator()
    assert four.values("kept") == [0, 1, 2, 3]
    assert_works(four, 4)


def test_remote_ranks_end_with_the_notebook(four, network):
    folders = [h.machine.folder for h in four.roster().hosts if h.remote and not h.lost]
    assert list(map(os.path.exists, folders)) == [True, True]
    four.begin("%%ddp\nprint('ready'); time.sleep(600)").wait_for("ready")
    four.process.kill()
    until(lambda: not network.processes("a") + network.processes("b"), "the hosts to be idle", 20)
    assert list(map(os.path.exists, folders)) == [False, False]


def test_names_and_options_stay_text(network):
    marker = network.folder / "marker"
    start = f"%ddp start --launcher-option config={network.config}"
    with notebook(network) as kernel:
        for hosts in (f"-oProxyCommand=touch {marker}", f"a;touch {marker}", "a:0", "a,a"):
            assert "--hosts" in kernel.refuse(f"{start} {shlex.quote(f'--hosts={hosts}')}")
        python = shlex.quote(f"python; touch {marker}")
        text = kernel.fail(f"{start} --hosts a --python {python}", "ClusterError").traceback
        assert "could not start on a" in text
        assert "--python PATH" in text
        text = kernel.fail(f"{start} --hosts a --launcher-option Port=1", "ClusterError").traceback
        assert "Connection refused" in text
        assert kernel.descendants() == []
    assert not marker.exists()


@pytest.mark.slow
def test_mpi(network):
    require("mpiexec")
    options = {
        "allow-run-as-root": "",
        "mca.plm_rsh_agent": f"ssh -F {network.config}",
        "mca.oob_tcp_if_include": f"{network.ip['notebook'][:-1]}0/24",
    }
    flags = shlex.join(f"--launcher-option={key}={value}" for key, value in options.items())
    hosts = f"{network.ip['b']}:1,{network.ip['a']}:2"
    with notebook(network, NCCL_ALGO="Ring") as kernel:
        flags += " --env 'LD_LIBRARY_PATH=/my libs'"
        kernel.run(f"%ddp start --launcher mpi --hosts {hosts} --device cpu {flags}")
        kernel.ddp("import os, psutil; agent = psutil.Process().parent().parent()")
        found = "(os.environ['NCCL_ALGO'], agent.environ()['LD_LIBRARY_PATH'])"
        assert kernel.values(found) == [("Ring", "/my libs")] * 3
        assert kernel.values(WHERE) == [("host-b", 0, "1"), ("host-a", 0, "2"), ("host-a", 1, "2")]
        assert_works(kernel, 3)
        assert "Started a new process" in kernel.fail("%%ddp\nif rank == 1: os._exit(1)").traceback
        kernel.run("%ddp stop")
        until(
            lambda: not network.processes("a") + network.processes("b"), "the hosts to be idle", 20
        )

        alone = "--launcher-option allow-run-as-root= --launcher-option address=127.0.0.1"
        kernel.run(f"%ddp start --launcher mpi -n 1 --device cpu {alone}")
        assert kernel.values("world_size") == [1]


@pytest.mark.slow
def test_slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    start = "%ddp start --launcher slurm -n 2 --device cpu --launcher-option address=127.0.0.1"
    # The notebook is itself a job, which has asked for its memory in another way.
    own_job = {"SLURM_MEM_PER_CPU": "1", "SLURM_MEM_PER_GPU": "1"}
    with slurm(folder, "127.0.0.1") as env, Kernel(folder, env | own_job) as kernel:

        def jobs():
            return sh(
                "env", f"SLURM_CONF={env['SLURM_CONF']}", "squeue", "-h", "--format=%k"
            ).strip()

        text = kernel.fail(f"{start} --launcher-option partition=none", "ClusterError").traceback
        assert "invalid partition" in text
        cell = kernel.begin(f"{start} --launcher-option hold= --launcher-option comment=held")
        cell.wait_for("is PENDING")
        kernel.interrupt()
        assert (cell.finish().error["ename"], jobs()) == ("KeyboardInterrupt", "")

        comment = "a b; `touch marker` --nodes=9"
        start += " --launcher-option ntasks-per-node=2"
        cell = kernel.run(
            f"{start} --python {sys.executable} --launcher-option 'comment={comment}'"
        )
        assert "ntasks-per-node=2: each node runs one task" in cell.text
        assert jobs() == comment
        assert not os.path.exists(folder / "marker")
        assert (
            ast.literal_eval(kernel.ddp("import os; os.environ['SLURMD_NODENAME']").text) == "node"
        )
        assert_works(kernel, 2)
        assert "Started a new process" in kernel.fail("%%ddp\nif rank == 1: os._exit(1)").traceback
        kernel.process.kill()
        until(lambda: not jobs(), "the job to end with the notebook", 30)


@pytest.mark.slow
def test_hosts_without_a_shared_disk_are_told_why_they_cannot_save(network, tmp_path):
    config = f"--launcher-option config={network.config}"
    with notebook(network) as kernel:
        kernel.run(f"%ddp start --hosts a:1,b:1 --device cpu {config}")
        text = kernel.fail("%%ddp\nddp_notebook.save('/dev/shm/ckpt', n=rank)").traceback
        assert "save on rank 1: host-b does not see what rank 0 writes in /dev/shm" in text
        shared = repr(str(tmp_path / "ckpt"))
        kernel.ddp(f"ddp_notebook.save({shared}, n=rank)")
        assert kernel.values(f"ddp_notebook.load({shared})['n']") == [0, 1]


LINK_DOWN_SECONDS = float(os.environ.get("LINK_DOWN_SECONDS", 35))  # past every timeout of ours


@pytest.fixture
def kept(tmp_path):
    """Kept ranks that train on two hosts of their own."""
    with Network(tmp_path) as network, Keeping(tmp_path) as keeping:
        keeping.network, config = network, f"--launcher-option config={network.config}"
        keeping.kernel.run(f"%ddp start --hosts a:1,b:1 --device cpu --keep 1h {config}")
        keeping.kernel.ddp(SETUP + MODEL + LOOP)
        keeping.cell = under_way(keeping.kernel, COUNTING)
        yield keeping


def assert_nothing_was_missed(kernel):
    lines = [line for line in finish(kernel).lines if "line" in line]
    [steps, _] = kernel.values("step")
    assert int(lines[-1].split()[-1]) == steps // 10 * 10
    chart = kernel.value("_dn.current().metrics().to_dict()['count']")
    assert chart["min"] == chart["max"]
    assert len(chart["steps"]) == steps // chart["steps_per_point"] + (
        steps % chart["steps_per_point"] > 0
    )


def test_kept_ranks_on_hosts_outlive_the_kernel_and_a_dead_one_is_replaced(kept):
    kept.kill_kernel()
    kept.await_steps(20)
    assert "is running" in kept.terminal("status").stdout
    kept.kernel.run("%ddp attach")
    assert_nothing_was_missed(kept.kernel)
    assert "rank 1 died" in kept.kernel.fail("%%ddp\nif rank: os._exit(3)").traceback
    kept.kernel.run("%ddp sync --from 0")
    cell = kept.kernel.begin("%%ddp\nprint('ready'); hold('never')").wait_for("ready")
    kept.network.kill("b")
    kept.kernel.interrupt()
    cell.finish()
    until(lambda: kept.kernel.begin("%ddp sync --from 0").finish().error is None, "the host")
    assert_trains_on(kept.kernel)
    kept.kill_kernel()
    assert kept.terminal("stop").stdout == "Stopped run1.\n"
    until(lambda: not kept.network.processes("a") + kept.network.processes("b"), "their end")
    assert list(kept.network.folder.glob("a/runtime/ddp_notebook/*")) == []


@pytest.mark.slow
def test_ranks_on_hosts_that_expire_leave_their_report(tmp_path):
    with Network(tmp_path) as network, Keeping(tmp_path) as keeping:
        config = f"--launcher-option config={network.config}"
        keeping.kernel.run(f"%ddp start --hosts a:1 --device cpu --keep 1s {config}")
        keeping.kernel.fail("%%ddp\nprint('last words'); 1 / 0")
        keeping.kernel.process.suspend()  # as a laptop that sleeps, and loses its link
        try:
            for ssh in keeping.kernel.descendants():
                ssh.kill()
            until(lambda: not network.processes("a"), "their end")
        finally:
            keeping.kernel.process.resume()
        until(lambda: not list(tmp_path.glob("a/runtime/ddp_notebook/*")), "its folder to go")
        for _ in range(2):
            text = keeping.kernel.fail("%ddp attach", "ClusterError").text
            assert "last words" in text
            assert "ZeroDivisionError" in text


@pytest.mark.slow
@pytest.mark.timeout(LINK_DOWN_SECONDS + 400)
@pytest.mark.parametrize("asleep", [False, True])
def test_kept_ranks_survive_a_notebook_that_loses_its_link_or_sleeps(kept, asleep):
    network, frozen = kept.network, [kept.kernel.process, *kept.kernel.descendants()] * asleep
    waiting = kept.kernel.begin("%ddp wait").wait_for("Following") if asleep else None
    drop = ["ip", "route", "add", "blackhole"]
    for host in "ab":  # the notebook's packets to the hosts, and not theirs to each other
        sh(*drop, network.ip[host])
    try:
        for process in frozen:
            process.suspend()
        back_at = time.monotonic() + LINK_DOWN_SECONDS
        if not asleep:
            kept.cell.later("out of reach")
        while time.monotonic() < back_at:
            kept.await_steps(20)
    finally:
        for process in frozen:
            process.resume()
        for host in "ab":
            sh("ip", "route", "del", "blackhole", network.ip[host])
    if waiting:
        (kept.cwd / "stop").touch()
        assert waiting.finish().error is None
    else:
        assert "After step" in kept.kernel.ddp("dist.barrier()", "--now").text
    assert_nothing_was_missed(kept.kernel)

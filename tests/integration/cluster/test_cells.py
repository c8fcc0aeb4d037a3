"""`%%ddp` on two real ranks, through a real kernel."""

from pathlib import Path

import psutil
import pytest
from harness import connections


def test_ranks_start_with_their_names_and_torchruns_variables(pair):
    assert pair.values("(rank, local_rank, world_size, str(device), dist.get_backend())") == [
        (0, 0, 2, "cpu", "gloo"),
        (1, 1, 2, "cpu", "gloo"),
    ]
    env = pair.values("dict(os.environ)")[1]
    assert [env[k] for k in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")] == list(
        "1122"
    )
    assert env["MASTER_ADDR"] == "127.0.0.1"
    assert int(env["MASTER_PORT"]) > 0
    assert env["TORCHELASTIC_RUN_ID"]
    assert pair.values("torch.get_num_threads()")[0] == int(env["OMP_NUM_THREADS"])
    assert pair.values("type(get_ipython().kernel).__mro__[1].__module__")[0].startswith(
        "ipyparallel"
    )


def test_the_notebook_stays_clean(pair):
    assert pair.value("['torch' in sys.modules, 'rank' in globals()]") == [False, False]
    assert pair.value("'px' in get_ipython().magics_manager.magics['line']") is False


def test_ranks_follow_the_notebooks_folder_and_path(pair):
    assert pair.values("(sys.executable, os.getcwd())")[1] == (
        pair.value("sys.executable"),
        str(pair.cwd),
    )
    (pair.cwd / "lib").mkdir()
    (pair.cwd / "lib" / "late.py").write_text("ANSWER = 42")
    pair.run("import os, sys; sys.path.append(os.path.abspath('lib')); os.chdir('lib')")
    assert pair.values("(__import__('late').ANSWER, os.getcwd())")[1] == (42, str(pair.cwd / "lib"))
    pair.run("os.chdir('..')")


def test_variables_and_context_persist(pair):
    pair.ddp("import decimal\ndecimal.getcontext().prec = 7\nmine = rank + 10")
    assert pair.values("(mine, decimal.getcontext().prec)") == [(10, 7), (11, 7)]


def test_ipython_syntax(pair):
    cell = pair.ddp("import asyncio\nawait asyncio.sleep(0)\nword = !echo hi\n%env A=1\nword[0]")
    assert cell.lines == ["env: A=1", "'hi'"]
    assert "Wall time" in pair.ddp("%%time\npass").text
    assert pair.ddp("1 + 1;").lines == []
    assert "Return the number of items" in pair.ddp("len?").text


def test_shared_output_appears_once_and_in_order(pair):
    cell = pair.ddp(
        "import ctypes\nprint('out')\nprint('err', file=sys.stderr)\nprint('mine', rank)\n"
        "ctypes.CDLL(None).puts(b'from C')\nos.write(2, b'fd 2\\n')\ntorch.ones(2)"
    )
    assert cell.lines == [
        *["out", "err", "[rank 0] mine 0", "[rank 1] mine 1"],
        *["from C", "fd 2", "tensor([1., 1.])"],
    ]


def test_output_is_live_and_a_late_rank_still_merges(pair):
    cell = pair.begin(
        "%%ddp\nwhile rank and not os.path.exists('go'): time.sleep(0.01)\nprint('hello')"
    )
    cell.wait_for("[rank 0] hello")
    (pair.cwd / "go").touch()
    assert cell.finish().lines == ["hello"]


def test_text_is_never_html(pair):
    cell = pair.ddp("print('<img src=x>', rank)\n'<b>x</b>'")
    assert "[rank 1] <img src=x> 1" in cell.lines
    assert not cell.bundles("text/html")


def test_rich_displays_and_their_updates(pair):
    cell = pair.ddp(
        "from IPython.display import HTML\nprint('before')\n"
        "handle = display(HTML('<i>0</i>'), display_id=True)\nprint('after')\n"
        "handle.update(HTML('<i>1</i>'))\nHTML(f'<b>{rank}</b>')"
    )
    assert cell.bundles("text/html") == ["<i>1</i>", "<b>0</b>", "<b>1</b>"]
    assert [line for line in cell.lines if "object" not in line] == [
        *["before", "after", "[rank 0]", "[rank 1]"]
    ]
    pair.ddp("handle.update(HTML('<i>2</i>'))")
    assert cell.bundles("text/html")[0] == "<i>2</i>"


def test_figures(pair):
    assert (
        len(pair.ddp("import matplotlib.pyplot as plt\nplt.plot([1, 2]);").bundles("image/png"))
        == 1
    )
    assert len(pair.ddp("plt.plot([1, rank]);").bundles("image/png")) == 2


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto"])
def test_bars_redraw_in_place(pair, module):
    cell = pair.ddp(
        f"from {module} import tqdm\n"
        f"shape = dict(mininterval=0, bar_format='{{desc}}{{n}}/{{total}}')\n"
        "for i in tqdm(range(3), desc='outer ', **shape):\n"
        "    for j in tqdm(range(50), leave=False, **shape): pass\n    print('epoch', i)"
    )
    assert cell.lines == ["outer 3/3", "epoch 0", "epoch 1", "epoch 2"]


def test_a_flood(pair):
    before = pair.process.memory_info().rss
    cell = pair.ddp("for i in range(200_000): print(f'line {i} of rank {rank}', 'x' * 60)")
    for rank in (0, 1):
        assert f"line 0 of rank {rank}" in cell.text
        assert f"line 199999 of rank {rank}" in cell.text
    assert "%ddp logs" in cell.text
    assert cell.bytes < 3_000_000
    assert pair.process.memory_info().rss - before < 30 << 20
    assert "line 100000 of rank 1" in pair.run("%ddp logs --rank 1").text
    assert "%ddp logs --rank 1" in pair.run("%ddp logs").text


def test_a_flood_of_displays(pair):
    cell = pair.ddp("for i in range(3000): display({'text/html': f'<p>{i}</p>'}, raw=True)")
    html = cell.bundles("text/html")
    assert (html[0], html[-1]) == ("<p>0</p>", "<p>2999</p>")
    assert cell.bytes < 3_000_000


def test_an_error_is_shown_once_with_the_cells_own_lines(pair):
    cell = pair.fail("%%ddp\n\ndef half(x):\n    return x / 0\nhalf(1)")
    assert cell.traceback.count("Traceback") == 1
    assert "ranks 0-1" in cell.traceback
    assert "line 4, in half\n    return x / 0" in cell.traceback
    assert "File" not in cell.traceback
    assert "ZeroDivisionError" not in cell.text
    assert pair.value("(sys.last_value.kind, sys.last_value.culprits)") == ("raised", [0, 1])


def test_distinct_errors_are_each_shown(pair):
    text = pair.fail("%%ddp\n[][0] if rank else {}['key']").traceback
    first, second = text.split("On rank ")[1:]
    assert first.startswith("0:")
    assert "KeyError: 'key'" in first
    assert second.startswith("1:")
    assert "IndexError" in second


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("x = (", "SyntaxError"),
        ("%nope", "UsageError"),
        ("exit()", "SystemExit"),
        ("%%time\n1/0", "Zero"),
    ],
)
def test_other_ways_to_fail(pair, code, name):
    assert name in pair.fail(f"%%ddp\n{code}").traceback
    assert pair.values("rank") == [0, 1]


def test_ranks_and_local(pair):
    pair.ddp("where = 'all'")
    assert pair.ddp("where = 'one'; print(where)", "--ranks 1").lines == ["one"]
    assert pair.values("where") == ["all", "one"]
    pair.ddp("both = 5", "--local  # a comment")
    assert (pair.value("both"), pair.values("both")) == (5, [5, 5])
    assert pair.begin("%%ddp --local\nrank").finish().error["ename"] == "NameError"


@pytest.mark.parametrize(
    "wait", ["time.sleep(600)", "while True: pass", "await asyncio.sleep(600)"]
)
def test_interrupt(pair, wait):
    cell = pair.begin(f"%%ddp\nimport asyncio\nkept = 1\nprint('ready')\n{wait}").wait_for("ready")
    pair.interrupt()
    assert cell.finish().error["ename"] == "KeyboardInterrupt"
    assert "ddp_notebook" not in cell.traceback
    assert pair.values("world_size") == [2, 2]


@pytest.mark.parametrize(
    ("code", "named"),
    [
        ("%ddp strat", "'strat'"),
        ("%ddp start --gpu 0", "--gpu"),
        ("%ddp start -n two", "'two'"),
        ("%ddp start -n 3", "%ddp restart"),
        ("%ddp stop now", "now"),
        ("%ddp restart --gpus 99", "99"),
        ("%ddp restart --backend glo", "glo"),
        ("%ddp restart -n 100000", "memory"),
        ("%ddp restart --env RANK=3", "RANK"),
        ("%ddp restart --env NOVALUE", "NOVALUE"),
        ("%ddp logs --rank 5", "rank 5"),
        ("%ddp splits 'open", "'open"),
        ("%%ddp --rank 0\npass", "--rank"),
        ("%%ddp --ranks 0,2\npass", "rank 2"),
        ("%%ddp --ranks x\npass", "'x'"),
    ],
)
def test_mistakes_leave_the_ranks_alone(pair, code, named):
    before = pair.pids()
    text = pair.refuse(code)
    assert named in text
    assert len(text) < 400
    assert pair.pids() == before


def test_start_again_keeps_the_ranks(pair):
    before = pair.pids()
    assert "Keeping" in pair.run("%ddp start -n 2 --device cpu").text
    assert pair.pids() == before
    assert str(before[1]) in pair.run("%ddp").bundles("text/html")[0]


def test_sockets_are_on_loopback_and_keys_stay_secret(pair):
    descendants = pair.descendants()
    listening = [
        connection.laddr.ip
        for process in [pair.process, *descendants]
        for connection in connections(process)
        if connection.status == psutil.CONN_LISTEN
    ]
    assert len(listening) > 10
    assert set(listening) == {"127.0.0.1"}
    keys = [pair.roster().controller["engine"]["curve_serverkey"]]
    assert Path(pair.roster().folder, "side").is_socket()
    assert Path(pair.roster().folder).stat().st_mode & 0o077 == 0
    exposed = repr(pair.values("dict(os.environ)")) + repr([p.cmdline() for p in descendants])
    assert not [key for key in keys if key in exposed]

"""The chart, the status panel, completion, the debugger, input and auto."""

import json
import re
import subprocess
import sys

import pytest

from ddp_notebook.magics import commands, flags  # noqa: F401  (importing commands declares them)


def test_log_draws_while_the_cell_runs_and_leaves_a_figure(pair):
    assert pair.value("_dn.current().metrics().to_dict()") == {}
    cell = pair.begin("""%%ddp
        total = torch.zeros(1)
        for step in range(3):
            total += rank + 1
            dn.log(total=total, lr=0.5)
        while not os.path.exists('logged'): time.sleep(0.01)
        if rank == 0: dn.log(step=7, **{'<b>$odd': float('nan')})""").wait_for("total")
    assert "data:image/svg+xml" in cell.bundles("text/html")[0]
    (pair.cwd / "logged").touch()
    assert len(cell.finish().bundles("image/png")) == len(cell.bundles("text/html")) == 1
    pair.ddp("pass")
    found = pair.value("_dn.current().metrics().to_dict()")
    assert found["total"] == {
        "steps": [0, 1, 2],
        "mean": [1.5, 3, 4.5],
        "min": [1, 2, 3],
        "max": [2, 4, 6],
        "ranks": {"0": [1, 2, 3], "1": [2, 4, 6]},
        "steps_per_point": 1,
        "retries": [],
    }
    assert (found["<b>$odd"]["steps"], found["<b>$odd"]["mean"]) == ([7], [None])
    assert pair.run("_dn.current().metrics().plot()").bundles("image/png")
    pair.run("_dn.current().metrics().save('chart.html')")
    assert "&lt;b&gt;$odd" in (pair.cwd / "chart.html").read_text()


def test_log_reads_no_tensor_on_the_training_thread(pair):
    pair.ddp("""
        from torch.overrides import TorchFunctionMode
        calls = set()
        class Spy(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                calls.add(function.__name__)
                return function(*args, **kwargs or {})
        loss = torch.ones((), requires_grad=True) * 2
        with Spy():
            for _ in range(100): dn.log(loss=loss)""")
    assert pair.values("calls - {'__get__'}") == [{"detach", "numel", "is_complex", "clone"}] * 2
    assert pair.value("_dn.current().metrics().to_dict()['loss']['mean']") == [2] * 100


def test_log_in_a_compiled_step_in_a_failing_cell_and_with_bad_values(pair):
    pair.fail("""%%ddp
        @torch.compile(backend='eager')
        def step(x):
            dn.log(x=x * 2)
            return x + 1
        x = torch.zeros(())
        for _ in range(12): x = step(x)
        1 / 0""")
    assert pair.value("_dn.current().metrics().to_dict()['x']['mean']") == [*range(0, 24, 2)]
    for given_, words in {
        "x=torch.ones(2)": "shape [2]",
        "x='1'": "x='1'",
        "step=0.5": "0.5",
    }.items():
        assert words in pair.fail(f"%%ddp\ndn.log({given_})").traceback


@pytest.mark.slow
def test_a_million_steps_stay_small(pair):
    cell = pair.ddp("for step in range(1_000_000): dn.log(loss=step)", "--ranks 0")
    loss = pair.value("_dn.current().metrics().to_dict()['loss']")
    assert (len(loss["steps"]), loss["steps"][-1], loss["mean"][0]) == (1954, 999_999, 255.5)
    assert len(json.dumps(cell.outputs)) < 100_000


@pytest.mark.parametrize(("rank", "printed"), [(0, "step 0: loss 0.5, lr 2\n"), (1, "")])
def test_log_prints_from_rank_0_in_a_script(rank, printed):
    code = f"import os, ddp_notebook as d; os.environ['RANK'] = '{rank}'; d.log(loss=0.5, lr=2)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == printed


def test_status_shows_memory(pair):
    [panel] = pair.run("%ddp").bundles("text/html")
    assert " ".join(re.findall(r"<th [^>]*>(\w+)", panel)) == "rank host pid device memory state"
    assert len(re.findall(r"\d+ MiB RAM", panel)) == 2
    assert "over gloo (" in panel


def test_completion(pair):
    pair.ddp(
        "on_rank = dn.wrap(nn.Sequential(nn.Linear(1, 1)), compile=False); sizes = {'wide': 1}"
    )
    pair.ddp("class Loud:\n    text = property(lambda _: dist.barrier() or '')\nloud = Loud()")
    pair.ddp("only_on_one = 1", "--ranks 1")
    pair.run("on_notebook = 1")
    for typed, expected in {
        "%%ddp\nx = on_": ["x = on_rank"],
        "%%ddp\nprint(on_rank.module.named_par": ["print(on_rank.module.named_parameters"],
        "%%ddp\nsizes['w": ["sizes['wide"],
        "%%ddp --ranks 1\nonly_": ["only_on_one"],
        "%%ddp\nloud.text.spl": [],
        "%%ddp\nloud.text[on_": ["loud.text[on_rank"],
        "%%ddp\nloud.text.count(on_": ["loud.text.count(on_rank"],
        "%%ddp\non_rank.device.ty": ["on_rank.device.type"],
        "on_": ["on_notebook"],
        "%ddp s": [f"%ddp {word}" for word in ("splits", "start", "status", "stop", "sync")],
        "%ddp start -n 2 --nc": ["%ddp start -n 2 --nccl-errors"],
        "%ddp restart --nccl-errors b": ["%ddp restart --nccl-errors block"],
        "%ddp start --device=cp": ["%ddp start --device=cpu"],
        "%ddp help sy": ["%ddp help sync"],
        "%ddp push on_": ["%ddp push on_notebook"],
        "%ddp pull on_": ["%ddp pull on_rank"],
        "%%ddp --rank": ["%%ddp --rank0-first", "%%ddp --ranks"],
        "%%ddp --pull sizes,on_": ["%%ddp --pull sizes,on_rank"],
    }.items():
        assert sorted(pair.completions(typed)) == expected, typed


def test_the_help_names_every_subcommand_and_flag(pair):
    line, cell = (
        pair.value(f"get_ipython().object_inspect_text({name!r})") for name in ("%ddp", "%%ddp")
    )
    for name, parser in flags.subcommands().items():
        assert [word for word in (f"%ddp {name}", *parser.flags) if word not in line] == []
    assert [flag for flag in flags.COMMANDS["%%ddp"].flags if flag not in cell] == []


def test_post_mortem(pair):
    pair.fail("""%%ddp
        def work(secret):
            if rank == 1: raise ValueError('bad batch')
            dist.barrier()
        work(41 + rank)""")
    cell = pair.begin("%ddp debug")
    assert pair.answer("secret", "where", "q") == ["[rank 1] (Pdb) "] * 3
    text = cell.finish().text
    assert cell.error is None
    assert text.startswith("ValueError: bad batch\n")
    assert "\n42\n" in text
    assert "-> work(41 + rank)" in text
    assert "shell.py" not in text
    cell = pair.begin("%ddp debug --rank 0")
    assert pair.answer("secret", "c") == ["[rank 0] (Pdb) "] * 2
    assert "\n41\n" in cell.finish().text

    pair.ddp("dist.barrier()")
    assert "raised no error" in pair.refuse("%ddp debug")
    assert "On rank 1: its last cell raised nothing" in pair.refuse("%ddp debug --rank 1")
    pair.fail("%%ddp\n1 +")
    assert "before any code ran" in pair.refuse("%ddp debug")


def test_peers_wait_for_a_breakpoint(pair):
    cell = pair.begin("""%%ddp
        def work():
            x = torch.ones(1)
            if rank == 1: breakpoint()
            dist.all_reduce(x)
            return x.item()
        print(work())""")
    # The first command takes long enough for many rounds of supervision.
    pair.answer("!time.sleep(1.5)", "x += 10", *["next"] * (3 + (sys.version_info >= (3, 13))))
    assert pair.answer("next") == ["[rank 1] (Pdb) "]  # and off the end of the cell
    assert cell.finish().error is None, cell.traceback
    assert "12.0" in cell.text
    assert "ddp_notebook" not in cell.text
    assert pair.values("sys.gettrace()") == [None] * 2


def test_input(pair):
    cell = pair.begin(
        "%%ddp\nprint('before')\ndist.barrier()\nname = input('Name? ')\nprint('after')"
    )
    for _ in range(2):
        prompt = pair.prompt()["prompt"]
        pair.client.input(f"<{prompt}>")
    assert (cell.finish().lines[0], cell.lines[-1][-5:]) == ("before", "after")
    assert pair.values("name") == ["<[rank 0] Name? >", "<[rank 1] Name? >"]

    cell = pair.begin("%%ddp --ranks 0\nimport getpass; word = getpass.getpass()")
    assert pair.prompt()["password"]
    pair.client.input("hunter2")
    assert "hunter2" not in cell.finish().text + pair.run("%ddp logs").text
    assert "takes no input" in pair.begin("%%ddp\ninput()", allow_stdin=False).finish().traceback


@pytest.mark.parametrize("call", ["input()", "breakpoint()"])
def test_an_interrupt_at_the_input_box(pair, call):
    cell = pair.begin(f"%%ddp\nif rank == 1: {call}\ndist.barrier()")
    pair.prompt()
    pair.interrupt()
    assert "the cell was interrupted" in cell.finish().traceback
    assert pair.ddp("dist.barrier(); print('fine')").lines == ["fine"]


def test_auto(pair):
    pair.run("%ddp auto on")
    try:
        assert pair.run("where = 'ranks'\nrank").lines == ["[rank 0] 0", "[rank 1] 1"]
        assert pair.run("%%local\nwhere = 'notebook'\nwhere").lines == ["'notebook'"]
        assert "[rank 1] ranks 1" in pair.run("%%time\nprint(where, rank)").lines
        assert pair.run("!echo once >> chore").lines == []
        assert (pair.cwd / "chore").read_text() == "once\n"
        assert ", line 2: 1 / rank" in pair.fail("\n1 / rank\n").traceback.replace("\n    ", ": ")
        assert pair.begin("where", store_history=False).finish().lines == ["'notebook'"]
        assert pair.completions("world_s") == ["world_size"]
        assert pair.run("%%local\n%%time\nprint(where)").lines[0] == "notebook"
        assert "%%local" in pair.fail("dn.current()").traceback
        pair.fail("%%local\n1 / 0", "ZeroDivisionError")
    finally:
        pair.run("%ddp auto off")
    assert pair.value("where") == "notebook"
    assert "invalid choice" in pair.refuse("%ddp auto maybe")

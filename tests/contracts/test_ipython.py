"""The adapters that hide the differences between versions of IPython and of ipykernel."""

from types import SimpleNamespace

import adapter_calls
import pytest
from harness import Kernel, until
from IPython.core.completer import IPCompleter, provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook._compat import ipython


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as started:
        started.run("from ddp_notebook._compat import comms, ipython")
        started.run(adapter_calls.IN_ANOTHER_PROCESS)
        yield started


COMPLETER = """
from ddp_notebook.records.jobs import Completions
def complete(code, cursor):
    if code.startswith('ours'):
        return Completions('wo', {f'word{len(code)}_{cursor}': 'keyword'})
for _ in range(2):
    ipython.add_completer(get_ipython(), complete)
wonderful = 1
"""


def test_a_completer_sees_the_whole_cell_and_may_pass(kernel):
    kernel.run(COMPLETER)
    assert kernel.completions("ours\n\nx = wo") == ["x = word12_12"]
    assert kernel.completions("x = wonder") == ["x = wonderful"]


def test_a_key_is_told_from_other_completions():
    own = IPCompleter(
        InteractiveShell.instance(), {"sizes": {"wide": 1}, "width": 2}, use_jedi=False
    )
    with provisionalcompleter():
        found = [each for code in ("sizes['wi", "wid") for each in own.completions(code, len(code))]
    assert [each.text for each in found if ipython.is_dict_key(each)] == ["wide"]
    InteractiveShell.clear_instance()


HARMLESS = """
from IPython.core.completer import provisionalcompleter
class Loud:
    text = property(lambda _: runs.append(1) or '')
loud, runs, found = Loud(), [], []
with provisionalcompleter(), ipython.harmless_completer(get_ipython()) as own:
    for code in ('loud.text.spl', 'loud .text(k', 'loud.text["', 'other.item() + le'):
        found += [each.text for each in own.completions(code, len(code))]
"""


def test_the_completer_runs_no_property(kernel):
    kernel.run(HARMLESS)
    assert kernel.value("(runs, 'len' in found)") == ([], True)


def test_an_inspector_may_answer_or_pass(kernel):
    ours = "lambda code, *_: {'text/plain': 'our help'} if code == 'ours' else None"
    kernel.run(f"ipython.add_inspector(get_ipython(), {ours})")
    assert kernel.help("ours") == "our help"
    assert "number of items" in kernel.help("len")


def test_a_widgets_messages_are_diverted_and_delivered(kernel):
    kernel.run("import ipywidgets; sent = []; comms.divert(lambda *given: sent.append(given))")
    kernel.run("slider = ipywidgets.IntSlider(3); own = slider.model_id")
    opened = "[(s[0], s[2], s[3]['state']['value']) for s in sent if s[1] == own]"
    assert kernel.value(opened) == [("jupyter.widget", "comm_open", 3)]
    kernel.run("comms.deliver(own, {'method': 'update', 'state': {'value': 7}}, [])")
    assert kernel.value("slider.value") == 7


def test_a_cells_frames_keep_pythons_name(kernel):
    kernel.run("ipython.keep_code_names(get_ipython())")
    assert kernel.value("sys._getframe().f_code.co_name") == "<module>"


@pytest.mark.parametrize(
    ("metadata", "found"),
    [
        ({"cellId": "a", "deletedCells": ["b"]}, ("a", ["b"])),
        ({"colab": {"cell_id": "c"}}, ("c", [])),
        ({}, (None, [])),
    ],
)
def test_cell_ids_come_from_either_front_end(kernel, metadata, found):
    note = "lambda info: globals().update(ids=ipython.cell_ids(get_ipython(), info))"
    kernel.run(f"get_ipython().events.register('pre_run_cell', {note})")
    assert kernel.begin("print(ids)", metadata).finish().lines == [repr(found)]
    assert ipython.cell_ids(object(), SimpleNamespace(cell_id=None)) == (None, [])


@pytest.mark.parametrize(("source", "quiet"), [("x; # c", True), ("x; y", False), ("';'", False)])
def test_a_semicolon_hides_the_result(source, quiet):
    assert ipython.ends_with_semicolon(source) is quiet


def test_a_commands_output_can_be_assigned():
    translate = ipython.transformer().transform_cell
    assert translate("files = !ls -a") == "files = get_ipython().getoutput('ls -a')\n"
    assert translate("same = a != b\ntext = f'{a!r}'\n") == "same = a != b\ntext = f'{a!r}'\n"


def test_autoreloads_mode_and_its_reloads_can_be_read(kernel):
    (path := kernel.cwd / "edited.py").write_text("def f(): return 1")
    kernel.run("from edited import f\ntimes = {}")
    kernel.run("ipython.make_autoreload_importable()")
    read = "(mode := ipython.autoreload_of(get_ipython(), times))"
    assert kernel.value(f"{read}.everything") is False
    kernel.run("%load_ext autoreload\n%autoreload 2\n%aimport -other")
    assert kernel.value(f"({read}.everything, [*mode.skipped])") == (True, ["other"])
    kernel.run("%autoreload 0")
    path.write_text("def f(): return 22")
    kernel.run("%autoreload")
    assert kernel.value(f"({read}.everything, [*mode.reloaded])") == (False, ["edited"])
    path.write_text("def f(): return 333")
    assert (
        kernel.value("ipython.reload(sys.modules['edited'], {}) or sys.modules['edited'].f()")
        == 333
    )


def test_a_running_cell_can_tell_that_its_kernel_is_to_shut_down(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run("import time; from ddp_notebook._compat import ipython")
        kernel.run(adapter_calls.IN_ANOTHER_PROCESS)
        code = "assert not ipython.is_shutting_down(get_ipython()); print('waiting', flush=True)\n"
        code += "while not ipython.is_shutting_down(get_ipython()): time.sleep(0.01)\n"
        kernel.begin(code + "open('noticed', 'w').close()").wait_for("waiting")
        kernel.manager.request_shutdown()
        until((tmp_path / "noticed").exists, "the cell to notice")

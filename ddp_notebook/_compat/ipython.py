"""What differs between IPython 7, which Colab and Kaggle have, and later versions."""

import contextlib
import importlib
import sys
import tokenize
import traceback
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import IPython
from IPython.core import completer, inputtransformer2
from IPython.core.displayhook import DisplayHook

from ddp_notebook.records.jobs import Autoreload, Completions

# It gets a cell's code and the cursor's offset in it. None leaves the completion to IPython.
Complete = Callable[[str, int], Completions | None]


def add_completer(shell: Any, complete: Complete) -> None:
    """Have Tab ask `complete` first. A later call replaces an earlier one's function."""
    if hasattr(completer, "context_matcher"):
        _add_matcher(shell.Completer, complete)
    elif hasattr(shell, "kernel"):  # before IPython 8.6 a matcher does not see the whole cell
        _wrap_kernel(shell.kernel, complete)


def _add_matcher(owner: Any, complete: Complete) -> None:
    @completer.context_matcher(identifier="ddp_notebook", priority=10)  # type: ignore[untyped-decorator]
    def match(context: "completer.CompletionContext") -> "completer.SimpleMatcherResult":
        above = context.full_text.split("\n")[: context.cursor_line]
        cursor = sum(len(line) + 1 for line in above) + len(context.text_until_cursor)
        if (found := complete(context.full_text, cursor)) is None:
            return {"completions": [], "suppress": False}
        offered = [completer.SimpleCompletion(text, type=k) for text, k in found.kinds.items()]
        return {"completions": offered, "matched_fragment": found.typed, "suppress": True}

    others = (each for each in owner.custom_matchers if getattr(each, "__module__", "") != __name__)
    owner.custom_matchers[:] = [*others, match]


def _wrap_kernel(kernel: Any, complete: Complete) -> None:
    def do_complete(code: str, cursor_pos: int | None) -> Any:
        end = len(code) if cursor_pos is None else cursor_pos
        if (found := complete(code, end)) is None:
            return type(kernel).do_complete(kernel, code, cursor_pos)
        start, matches = end - len(found.typed), sorted(found.kinds)
        types = [{"start": start, "end": end, "text": m, "type": found.kinds[m]} for m in matches]
        reply = {"status": "ok", "matches": matches, "cursor_start": start, "cursor_end": end}
        return {**reply, "metadata": {"_jupyter_types_experimental": types}}

    kernel.do_complete = do_complete


def add_inspector(shell: Any, describe: Callable[[str, int, int], dict[str, str] | None]) -> None:
    """Have Shift+Tab ask `describe(code, cursor, detail)` first. None leaves it to the kernel."""
    if (kernel := getattr(shell, "kernel", None)) is None:
        return

    def do_inspect(code: str, cursor_pos: int, detail_level: int = 0, *more: Any, **k: Any) -> Any:
        if (data := describe(code, cursor_pos, detail_level)) is None:
            return type(kernel).do_inspect(kernel, code, cursor_pos, detail_level, *more, **k)
        return {"status": "ok", "found": bool(data), "data": data, "metadata": {}}

    kernel.do_inspect = do_inspect


@contextlib.contextmanager
def harmless_completer(shell: Any) -> Iterator[Any]:
    """The shell's completer, which within the block runs no property and is quick."""
    own = shell.Completer
    own.use_jedi = False  # it takes seconds to read torch, and the next cell would wait
    before = own.namespace, own.global_namespace
    if IPython.version_info < (8, 8):  # it evaluates what is typed, so it gets only plain values
        plain = (dict, str, list, ModuleType, FunctionType)
        values = {name: v if type(v) in plain else None for name, v in shell.user_ns.items()}
        own.namespace = own.global_namespace = values
    try:
        yield own
    finally:
        own.namespace, own.global_namespace = before


def is_dict_key(completion: completer.Completion) -> bool:
    """Whether IPython offers this as a key of the dict that is being indexed."""
    return "dict_key" in completion._origin


def cell_ids(shell: Any, info: Any) -> tuple[str | None, list[str]]:
    """The front end's id of the cell that is about to run, and the ids of deleted cells."""
    metadata: dict[str, Any] = {}
    with contextlib.suppress(AttributeError, KeyError):  # a terminal has no kernel
        metadata = shell.kernel.get_parent()["metadata"]
    on_colab = metadata.get("colab", {}).get("cell_id")
    return info.cell_id or on_colab, metadata.get("deletedCells", [])


def ends_with_semicolon(source: str) -> bool:
    """Whether IPython would hide the result of this code."""
    if hasattr(DisplayHook, "semicolon_at_end_of_expression"):
        return bool(DisplayHook.semicolon_at_end_of_expression(source))
    history = SimpleNamespace(input_hist_parsed=[source])  # IPython 7 looks only there
    hook: Any = SimpleNamespace(shell=SimpleNamespace(history_manager=history))
    return bool(DisplayHook.quiet(hook))


def autoreload_of(
    shell: Any, times: dict[str, float], earlier: Autoreload | None = None
) -> Autoreload:
    """What `%autoreload` does in a shell. It updates `times`, to tell next what was reloaded."""
    magics = shell and shell.magics_manager.registry.get("AutoreloadMagics")
    if not magics:
        return Autoreload()
    own, reloaded = magics._reloader, dict(earlier.reloaded if earlier else {})
    if own.modules_mtimes != times:
        reloaded |= {name: t for name, t in own.modules_mtimes.items() if times.get(name, t) != t}
        times.update(own.modules_mtimes)
    return Autoreload(
        everything=own.enabled and own.check_all,
        chosen=frozenset(own.modules if own.enabled else ()),
        skipped=frozenset(own.skip_modules),
        adds_names=getattr(own, "autoload_obj", False),
        reloaded=reloaded,
    )


def make_autoreload_importable() -> None:
    """Mend `%load_ext autoreload` on IPython 7, which needs a module that Python 3.12 removed."""
    if IPython.version_info < (8,) and not {"imp", "autoreload"} & sys.modules.keys():
        imp: Any = SimpleNamespace(reload=importlib.reload)
        sys.modules["imp"] = imp
        try:
            sys.modules["autoreload"] = importlib.import_module("IPython.extensions.autoreload")
        finally:
            del sys.modules["imp"]


def reload(module: ModuleType, old_objects: dict[Any, Any], shell: Any = None) -> None:
    """Reload a module, and update its old classes, their objects and its old functions.

    A `shell` gets the module's new names as variables, which needs IPython 8.
    """
    make_autoreload_importable()
    from IPython.extensions.autoreload import superreload

    superreload(module, importlib.reload, old_objects, *filter(None, [shell]))


def keep_code_names(shell: Any) -> None:
    """Keep IPython 7.34 from calling a cell's frames "<cell line: 3>" instead of "<module>"."""
    shell._update_code_co_name = lambda code: code


def transformer() -> inputtransformer2.TransformerManager:
    """A translator from IPython's syntax to Python, which understands ``files = !ls``."""
    manager = inputtransformer2.TransformerManager()
    if IPython.version_info < (8, 14):
        manager.token_transformers.append(_SystemAssign)
    return manager


class _SystemAssign(inputtransformer2.SystemAssign):
    """Python 3.12 made "!" an operator, and IPython before 8.14 looks for an error token."""

    @classmethod
    def find(cls, tokens_by_line: list[list[tokenize.TokenInfo]]) -> Any:
        def as_before(token: tokenize.TokenInfo) -> tokenize.TokenInfo:
            return token._replace(type=tokenize.ERRORTOKEN) if token.string == "!" else token

        return super().find([list(map(as_before, line)) for line in tokens_by_line])


def cell_sender(shell: Any) -> Callable[[str, dict[str, Any]], None]:
    """A function that sends a kind of output to the running cell, from any thread and later too."""
    publisher = shell.display_pub
    session, socket, parent = publisher.session, publisher.pub_socket, dict(publisher.parent_header)

    def send(kind: str, content: dict[str, Any]) -> None:
        session.send(socket, kind, content, parent=parent)

    return send


def rendered(error: BaseException) -> list[str]:
    """The lines that IPython would show for an error, by its own method if it has one."""
    return list(getattr(error, "_render_traceback_", lambda: traceback.format_exception(error))())


def is_shutting_down(shell: Any) -> bool:
    """Whether the kernel was asked to shut down or restart. It notes that even during a cell."""
    return bool(shell.exit_now)

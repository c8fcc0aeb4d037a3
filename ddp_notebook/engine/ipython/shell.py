"""The IPython shell that runs cells on a rank."""

import codeop
import contextlib
import inspect
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any

from ipykernel.zmqshell import ZMQDisplayPublisher, ZMQInteractiveShell, ZMQShellDisplayHook
from IPython.core import page
from IPython.core.compilerop import CachingCompiler
from IPython.core.interactiveshell import ExecutionResult
from traitlets import Type

from ddp_notebook._compat import ipython
from ddp_notebook._compat.patching import attributes_kept
from ddp_notebook.engine.distributed import scripts
from ddp_notebook.engine.ipython import loop_variables, widgets
from ddp_notebook.engine.ipython.rank_dependence import RankDependence
from ddp_notebook.engine.runtime import tracebacks
from ddp_notebook.records.jobs import Cell
from ddp_notebook.records.messages import Clear, Display
from ddp_notebook.views.words import too_large

_DISPLAY_BYTES = 10 << 20


def _send(data: Any, metadata: Any, display_id: str | None = None, update: bool = False) -> None:
    data, metadata = widgets.plain(data), widgets.plain(metadata or {})
    if (size := len(json.dumps([data, metadata]))) > _DISPLAY_BYTES:
        limit = f"one may have {_DISPLAY_BYTES >> 20} MiB"
        data, metadata = {"text/plain": too_large(size, limit)}, {}
    widgets.show(Display(data, metadata, display_id, update))


class _Publisher(ZMQDisplayPublisher):
    def publish(self, data: Any, metadata: Any = None, **options: Any) -> None:  # type: ignore[override]
        for name, value in (("data", data), ("metadata", {} if metadata is None else metadata)):
            if not isinstance(value, dict):
                raise TypeError(f"{name} must be a dict, got: {value!r:.60}")
        display_id = (options.get("transient") or {}).get("display_id")
        _send(data, metadata, display_id, options.get("update", False))

    def clear_output(self, wait: bool = False) -> None:
        widgets.show(Clear(bool(wait)))


class _ResultHook(ZMQShellDisplayHook):
    source = ""

    def quiet(self) -> bool:
        return ipython.ends_with_semicolon(self.source)

    def write_format_data(self, format_dict: Any, md_dict: Any = None) -> None:
        _send(format_dict, md_dict)

    def flush(self) -> None:
        """Forget the results, as `%reset out` asks. IPython leaves some of its references."""
        super().flush()
        assert self.shell is not None
        hidden = self.shell.user_ns_hidden
        for name in [name for name in hidden if re.fullmatch(r"_{1,3}|_\d+", name)]:
            if self.shell.user_ns.get(name) is hidden.pop(name):
                self.shell.user_ns.pop(name, None)

    def log_output(self, format_dict: Any) -> None:
        pass  # IPython would keep every result's text for good


class _Compiler(CachingCompiler):
    """A compiler that names a cell alike on all ranks, so that their tracebacks can be merged."""

    next_name = "<cell>"

    def __init__(self) -> None:
        super().__init__()
        # With this flag, an unclosed bracket is only "incomplete input".
        self.flags &= ~getattr(codeop, "PyCF_ALLOW_INCOMPLETE_INPUT", 0)

    def get_code_name(self, raw_code: str, transformed_code: str, number: int) -> str:
        return self.next_name


class RankShell(ZMQInteractiveShell):
    """A shell that hands errors to its caller instead of printing them."""

    displayhook_class = Type(_ResultHook)
    display_pub_class = Type(_Publisher)

    before_statement: Callable[[], None]
    given: Mapping[str, Any] = {}  # the names that every rank starts with
    _error: BaseException | None = None
    _in_cell = False

    def init_instance_attrs(self) -> None:
        self.compiler_class = _Compiler
        self.dependence = RankDependence()
        self.input_transformer_manager = ipython.transformer()
        ipython.keep_code_names(self)
        super().init_instance_attrs()

    def init_user_ns(self) -> None:
        """Add the predefined variables. `%reset` calls this too."""
        super().init_user_ns()
        self.user_ns.update(self.given)

    def init_prompts(self) -> None:
        """Set no `sys.ps1`, from which Lightning would conclude that it must fork to train."""

    def init_hooks(self) -> None:
        super().init_hooks()
        self.set_hook("show_in_pager", page.as_hook(page.display_page), 1)

    async def run_user_cell(self, cell: Cell) -> None:
        """Run a cell, and raise what it raised. Another may be paused beneath it."""
        with self.paused_cell_kept(cell) if self._in_cell else contextlib.nullcontext():
            await self.run_whole_cell(cell)

    @contextlib.contextmanager
    def paused_cell_kept(self, cell: Cell) -> Iterator[None]:
        """Keep what is the paused cell's, while this one runs in the block."""
        assert isinstance(self.displayhook, _ResultHook)
        paused, now = self.displayhook.source, self.transform_cell(cell.code)
        with (
            attributes_kept(self, "_error", "_in_cell"),
            attributes_kept(self.displayhook, "source", "exec_result"),
            loop_variables.kept(self.user_ns, paused, now),
        ):
            yield

    async def run_whole_cell(self, cell: Cell) -> None:
        assert isinstance(self.compile, _Compiler)
        assert isinstance(self.displayhook, _ResultHook)
        self.compile.next_name = cell.filename
        self._error, self._in_cell = None, True
        self.user_ns.update({name: v for name, v in self.given.items() if name not in self.user_ns})
        try:
            # IPython drops leading blank lines. Put back enough to match the editor's numbers.
            blank = cell.code[: len(cell.code) - len(cell.code.lstrip())].count("\n")
            source = "\n" * (cell.first_line - 1 + blank) + self.transform_cell(cell.code)
            self.displayhook.source = source
            self.dependence.follow(source)
            # Unlike `run_cell`, this keeps no copy of the output, and allows top-level await.
            result = await self.run_cell_async(cell.code, transformed_cell=source)
            self.events.trigger("post_execute")
            self.events.trigger("post_run_cell", result)
        except Exception as error:
            self._error = self._error or error
        finally:
            self._in_cell = False
        assert self.payload_manager is not None
        self.payload_manager.clear_payload()
        raised, self._error = self._error, None
        if raised and not scripts.ended_well(cell.code, raised):
            raise raised

    async def run_code(
        self, code_obj: CodeType, result: ExecutionResult | None = None, *, async_: bool = False
    ) -> bool:
        try:
            await self.run_statement(code_obj, async_)
        except BaseException as error:
            self._error = error
        return self._error is not None

    async def run_function(self, work: Callable[[], Any]) -> Any:
        """Run a function of the user's in place of a cell, and return its value."""
        try:
            return await self.run_statement(work, is_async=False)
        finally:
            self.events.trigger("post_execute")  # which shows matplotlib's figures

    async def run_statement(self, code: CodeType | Callable[[], Any], is_async: bool) -> Any:
        """Run the user's code. An Interrupt is raised only under this frame."""
        self.before_statement()
        if not isinstance(code, CodeType):
            return await value if inspect.iscoroutine(value := code()) else value
        if is_async:
            return await eval(code, self.user_global_ns, self.user_ns)
        exec(code, self.user_global_ns, self.user_ns)
        return None

    def showtraceback(self, exc_tuple: Any = None, *_: Any, **__: Any) -> None:
        """Keep the error for `run_user_cell`. Magics and formatters call this, and carry on."""
        error = (exc_tuple or sys.exc_info())[1]
        if self._in_cell and not widgets.capturing():
            self._error = self._error or error
        elif error:  # a widget's callback
            print(tracebacks.describe(error).traceback, file=sys.stderr)

    def safe_execfile(self, fname: Any, *args: Any, **kwargs: Any) -> None:
        """Note the file that `%run` runs, so that reports name its lines as they do a cell's."""
        tracebacks.scripts.add(os.path.realpath(os.path.expanduser(fname)))
        super().safe_execfile(fname, *args, **kwargs)

    def showsyntaxerror(self, *_: Any, **__: Any) -> None:
        self.showtraceback()

    def ask_exit(self) -> None:
        raise SystemExit

"""Registers ``%ddp``, ``%%ddp`` and ``%%local`` with IPython, and dispatches them to `Commands`."""

import contextlib
import re
from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class

from ddp_notebook import logs
from ddp_notebook._compat import ipython
from ddp_notebook.cluster.keyboard import interrupts_after_imports
from ddp_notebook.export.recording import CellObserver, earlier_cells
from ddp_notebook.magics import auto, completion, flags
from ddp_notebook.magics.batch import BatchGuard
from ddp_notebook.magics.commands import Commands
from ddp_notebook.records.errors import ArgumentError, interruption
from ddp_notebook.records.journal import Journal, LocalCell
from ddp_notebook.views.frontend import prompt_number

_HELP = {"-h", "--help"}
_ON_RANKS_ALONE = re.compile(r"\s*%%ddp\b(?!.*--(local|pull))")


def load(shell: InteractiveShell) -> None:
    """Register the magics. Loading again keeps the existing journal and hooks."""
    if DDPMagics.__name__ not in shell.magics_manager.registry:
        shell.register_magics(DDPMagics)


@magics_class
class DDPMagics(Magics):
    """The `%ddp`, `%%ddp` and `%%local` magics, and the shell hooks that feed the journal."""

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._shell, self._auto, self._journal = shell, auto.AutoMode(shell), Journal()
        # What `%ddp?` and the like show.
        helps = {typed: each.format_help() for typed, each in flags.COMMANDS.items()}
        own = vars(DDPMagics)
        own["run"].__doc__, own["stay"].__doc__ = helps.pop("%%ddp"), helps.pop("%%local")
        own["manage"].__doc__ = "\n".join([flags.overview(), "", *helps.values()])
        self._commands = Commands(shell, self._auto, self._journal)
        self._batch = BatchGuard(shell)
        self._observed: list[tuple[Any, int, CellObserver]] = []  # a cell may run another
        if shell.history_manager:
            self._journal.history += earlier_cells(shell.history_manager.input_hist_raw)
        shell.events.register("pre_run_cell", self._begin_cell)
        shell.events.register("post_run_cell", self._end_cell)
        shell.events.register("post_run_cell", self._batch.end_cell)
        shell.input_transformers_cleanup.append(auto.without_local_line)
        completion.register(shell, self._auto)
        ipython.make_autoreload_importable()

    @line_magic("ddp")  # type: ignore[arg-type]
    def manage(self, line: str) -> None:
        name, *words = flags.split(line) or ["status"]
        self._run(flags.subcommand("help" if name in _HELP else name), words)

    @cell_magic("ddp")  # type: ignore[arg-type]
    def run(self, line: str, cell: str) -> None:
        __tracebackhide__ = True
        try:
            self._run(flags.COMMANDS["%%ddp"], flags.split(line), code=cell)
        except UsageError:
            self._journal.keep_cell()
            raise

    @cell_magic("local")  # type: ignore[arg-type]
    def stay(self, line: str, cell: str) -> None:
        __tracebackhide__ = True
        self._run(flags.COMMANDS["%%local"], flags.split(line), code=cell)

    def _run(self, command: flags.Command, words: list[str], **cell: str) -> None:
        __tracebackhide__ = True
        if _HELP.intersection(words):
            self._journal.keep_cell()
            self._commands.help(command.prog)
            return
        keywords = command.parse(words)
        if keywords.get("background") and self._batch.is_in_last_cell():
            keywords["background"] = False
        runs_here = command.prog == "%%local" or keywords.get("local")  # it runs the user's code
        marking = contextlib.nullcontext() if runs_here else logs.marking_bugs()
        try:
            with interrupts_after_imports(), marking:
                command.method(self._commands, **keywords, **cell)
        except ArgumentError as error:
            raise UsageError(str(error)) from None
        except KeyboardInterrupt as error:
            # Those that we raise have a message, and one in the user's code keeps its traceback.
            if error.args or runs_here:
                raise
            raise interruption(f"{command.prog} was interrupted.") from None

    def _begin_cell(self, info: Any) -> None:
        self._auto.begin_cell(info)
        if info.store_history:  # else it is one that a magic or the front end runs
            self._journal.begin_cell(*ipython.cell_ids(self._shell, info), info.raw_cell)
            if self._auto.taken is None:
                number = (prompt_number() or 0) + 1  # IPython has yet to store this cell
                self._journal.history.append(LocalCell(f"In[{number}]", info.raw_cell))
                if not _ON_RANKS_ALONE.match(info.raw_cell):
                    observer = CellObserver(self._shell.user_ns, self._shell.user_ns_hidden)
                    self._observed.append((info, len(self._journal.history) - 1, observer))

    def _end_cell(self, result: Any) -> None:
        if result and self._observed and self._observed[-1][0] is result.info:
            _, position, observer = self._observed.pop()
            cell = self._journal.history[position]
            line = None if result.success else observer.failed_line(result.error_in_exec)
            effects = observer.effects(cell.source)
            self._journal.history[position] = replace(cell, failed_line=line, effects=effects)

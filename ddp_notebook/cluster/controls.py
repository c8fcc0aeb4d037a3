"""The buttons under a cell: Stop, Debug, Sync and Apply. What each does, and for how long."""

import contextlib
import functools
import shlex
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ddp_notebook.logs import contained
from ddp_notebook.protocol import calls
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.graphs import ModelSplits
from ddp_notebook.records.journal import CONTROL, Step
from ddp_notebook.records.verdicts import Verdict
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.views.controls.slot import Probe, Slot
from ddp_notebook.views.frontend import any_shell
from ddp_notebook.views.output.areas import OutputArea, RunningArea, redirected
from ddp_notebook.views.verdict import advice
from ddp_notebook.views.words import count

if TYPE_CHECKING:
    from ddp_notebook.cluster.session import Session
    from ddp_notebook.views.controls.panel import Control, Panel

# The calls that leave the ranks' variables as they are. Any other makes earlier controls stale.
_READING = {"ping", "overview", "metrics", "profile", "memory", "logs", "splits", "names"}
_READING |= {"complete", "describe", "debug", "interrupt", "take_up", "pause", "resume"}
_READING |= {"common_error", "variables", "begin_pull", "read", "end_pull", "drop_transfer"}
_OF_THE_LAST_CELL = {"wait", "wait_for_turn"}
_STALE = "Nothing was run, since the ranks have been used or stopped since this was shown."

_probe = Probe()
_panels: "weakref.WeakSet[Panel]" = weakref.WeakSet()


def new_slot() -> Slot | None:
    """A place for controls under the running cell, if a person may be looking at it."""
    area = RunningArea()
    return Slot(area) if area.is_notebook and not area.is_headless else None


class Controls:
    """The maker of one session's controls. It counts the calls that may change the ranks."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._changes = 0
        self._last_cell = 0  # that count, when the last cell began
        self._is_acting = False  # a control is changing the ranks

    def note_call(self, name: str) -> Callable[[BaseException], None]:
        """Count a call. Returns a function that gives its error the controls."""
        in_pause = self._session.client.in_pause
        if name not in _READING | _OF_THE_LAST_CELL:
            self._changes += 1
        if name == "run" and not in_pause:
            self._last_cell = self._changes
        is_cells = name in {"run", "take_up", *_OF_THE_LAST_CELL}
        moment = self._last_cell if name in _OF_THE_LAST_CELL else self._changes

        def equip(error: BaseException) -> None:
            if isinstance(error, RankError) and not in_pause and moment == self._changes:
                error._can_debug = is_cells  # noqa: SLF001
                error._offer = functools.partial(self._offer_repairs, moment, is_cells)  # noqa: SLF001

        return equip

    def note_ending(self, error: BaseException) -> None:
        """Give the controls to the error of the cell in the background, which has just ended."""
        self._last_cell = self._changes  # what was done in its pauses came before its end
        self.note_call("wait")(error)

    def offer_stop(self, slot: Slot | None) -> None:
        """Offer Stop for as long as the cell that is running now runs."""
        if not (slot and (token := self._running())):
            return

        def is_current() -> bool:
            return self._running(ask=True) == token

        def stop() -> str:
            if not is_current():
                raise ClusterError("This run has already ended.")
            return self._session.call(calls.interrupt()).partition("\n")[0]

        def controls() -> "list[Control]":
            from ddp_notebook.views.controls.panel import Action, Control

            return [Control("Stop", {"": Action("%ddp interrupt", stop)})]

        _offer(slot, controls, is_current)

    def offer_apply(self, model: ModelSplits, run: Callable[[str], object]) -> None:
        """Offer to wrap the model again at another bucket size. `run` runs code on every rank."""
        if not (model.predictions and model.line.targets and (slot := new_slot())):
            return
        moment = moment_shown = self._changes

        def apply(code: str, label: str) -> str:
            nonlocal moment
            with self._acting(moment, _step("Apply", moment_shown, code=code)):
                try:
                    run(code)
                finally:
                    moment = self._changes
            return f"Applied {label}. The next step compiles it, and %ddp splits then shows that."

        def controls() -> "list[Control]":
            from ddp_notebook.views.controls.panel import Action, Control

            actions = {}
            for each in model.predictions:
                code = model.line.text(f"bucket_cap_mb={each.cap_mb:g}")
                label = f"{each.cap_mb:g} MiB ({count(sum(map(len, each.graphs)), 'split')})"
                actions[label] = Action(f"%%ddp\n{code}", functools.partial(apply, code, label))
            gaps = [abs(each.cap_mb - max(model.caps) / 2**20) for each in model.predictions]
            return [Control("Apply", actions, gaps.index(min(gaps)))]

        _offer(slot, controls, lambda: self._is_current(moment) or self._is_acting)

    def _offer_repairs(
        self, moment: int, can_debug: bool, verdict: Verdict, area: OutputArea
    ) -> None:
        line, ranks = advice.sync_line(verdict), advice.debuggable(verdict) if can_debug else []
        if not ((line or ranks) and self._is_current(moment)):
            return

        def sync() -> str:
            *names, _, source = shlex.split(line)[2:]
            step = _step("Sync", moment, command=" ".join(["%ddp sync", *names]))
            with self._acting(moment, step):
                request = calls.sync(names, int(source))
                return "\n".join(self._session.call_after_changes(request, advised=True))

        def debug(rank: int) -> str:
            with self._acting(moment):
                self._session.call_after_changes(calls.debug(rank), advised=True)
            return "The debugger has closed."

        def controls() -> "list[Control]":
            from ddp_notebook.views.controls.panel import Action, Control

            debuggers = {
                f"Rank {rank}": Action(advice.debug_line(rank), functools.partial(debug, rank))
                for rank in ranks
            }
            offered = [Control("Sync", {"": Action(line, sync)})] if line else []
            return offered + ([Control("Debug this rank", debuggers)] if ranks else [])

        _offer(Slot(area), controls, lambda: self._is_current(moment))

    @contextlib.contextmanager
    def _acting(self, moment: int, step: Step | None = None) -> Iterator[None]:
        """Take a turn, unless the ranks have changed since `moment`, and record the step."""
        session = self._session
        if not self._is_current(moment):
            raise ClusterError(_STALE)
        if self._running(ask=True):
            raise ClusterError("Nothing was run, since a cell is running. Try again once it ends.")
        _end_debuggers(but=redirected.get())
        with session.turn(now=False, advised=True), contextlib.ExitStack() as stack:
            if not self._is_current(moment):
                raise ClusterError(_STALE)
            if step and session.has_journal:
                stack.enter_context(session.recording(step, "", advised=True))
            self._is_acting = step is not None
            try:
                yield
            finally:
                self._is_acting = False

    def _is_current(self, moment: int) -> bool:
        return moment == self._changes and not self._session.closed

    def _running(self, *, ask: bool = False) -> str:
        """The token of the cell that is running, or nothing."""
        if ask:
            with contextlib.suppress(ClusterError):
                self._session.call_if_quick(calls.ping())
        cells = () if self._session.closed else self._session.connection.standing.cells[:1]
        return next((cell.token for cell in cells if cell.ending == "running"), "")


def _step(name: str, moment: int, *, code: str = "", command: str = "") -> Step:
    """Another click on the same button takes this step's place, as another run of a cell would."""
    return Step(f"the {name} button", code, command=command, cell=f"{CONTROL}{name} {moment}")


def _offer(
    slot: Slot, controls: Callable[[], "list[Control]"], is_current: Callable[[], bool]
) -> None:
    def show() -> None:
        from ddp_notebook.views.controls.panel import Panel  # late: it loads ipywidgets

        with contained("show the buttons"):
            if is_current():
                _end_debuggers_before_cells()
                _panels.add(panel := Panel(controls(), slot))
                panel.show_while(is_current)

    with contained("show the buttons"):
        _probe.when_answered(show)


def _end_debuggers(but: OutputArea | None = None) -> None:
    for panel in list(_panels):
        if panel is not but:
            panel.end_input()


@functools.cache
def _end_debuggers_before_cells() -> None:
    """A debugger holds the ranks' turn, so a cell would wait for one that was left open."""

    def before_cell(info: Any) -> None:
        if info.store_history:
            _end_debuggers()

    any_shell().events.register("pre_run_cell", before_cell)

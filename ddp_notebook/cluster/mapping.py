"""`Cluster.map`: gives each free rank the next item, and collects the results as they come.

The items run within one job. A rank that dies can be replaced only between jobs, so after a death
the others finish their items, and a new job takes the rest.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ddp_notebook.cluster import calling, item_labels
from ddp_notebook.cluster.session import Session
from ddp_notebook.diagnosis.verdict import judge
from ddp_notebook.protocol import calls, events
from ddp_notebook.records.errors import ArgumentError, ClusterError, Refusal, interruption
from ddp_notebook.records.functions import FUNCTION, ITEM, RESULT, Free, Item
from ddp_notebook.records.jobs import Cell
from ddp_notebook.records.transfers import Holdings
from ddp_notebook.records.verdicts import Evidence, Verdict
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.serialization import errors
from ddp_notebook.serialization.packing import parcel_of
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.serialization.unpacking import Arrival
from ddp_notebook.views.output.areas import RunningArea
from ddp_notebook.views.verdict.text import verdict_text
from ddp_notebook.views.words import count, listed, ranks_text

_REPORTS_SHOWN = 3  # whole
_REASONS_SHOWN = 12
_LABELS_SHOWN = 8
_WHERE = (
    "ddp_notebook.current().results has the results, with an exception in the place of each "
    "missing one."
)


class _Failed(NamedTuple):
    """An item that has no result."""

    error: BaseException  # which stands in the list of results
    report: str
    ranks: tuple[int, ...] = ()
    is_death: bool = False


class Map:
    """One call of `map`. `results` has an exception in the place of each item that has none."""

    def __init__(
        self, session: Session, function: Callable[[Any], Any], items: Sequence[Any]
    ) -> None:
        self._session, self._function, self._items = session, function, items
        self._labels = item_labels.labels(calling.name_of(function), items, session.item_labels)
        self._waiting = deque(range(len(items)))
        self._running: dict[int, int] = {}  # by rank, an item's position
        self._finished: dict[int, Any] = {}
        self._failed: dict[int, _Failed] = {}
        self._ours, self._theirs = calling.own_holdings(), Holdings(frozenset())
        self._needs: set[str] = set()  # the ranks' variables that the function uses
        self._repairs = ""  # what the last failed job has left for the user to do

    @property
    def results(self) -> list[Any]:
        unfinished = _Failed(interruption("This item did not finish."), "")
        return [
            self._finished[n] if n in self._finished else self._failed.get(n, unfinished).error
            for n in range(len(self._items))
        ]

    def run(self, new_label: Callable[[], str], *, return_exceptions: bool) -> list[Any]:
        """Run all items. Call it within a turn."""
        calling.warn_of_lost_writes(self._function)
        try:
            while self._waiting:
                self._run_job(new_label())
        except KeyboardInterrupt as stop:
            done = f"{len(self._finished):,} of {count(len(self._items), 'item')} had finished."
            raise self._with_results(interruption(f"{done} {_WHERE}\n\n{stop}".strip())) from None
        except (Refusal, RankError) as error:
            if not (self._finished or self._failed):
                raise
            self._failed |= dict.fromkeys(self._waiting, _Failed(error, f"Not run: {error}"))
        finally:
            if self._repairs:
                RunningArea().warn(self._repairs)
        if self._failed and not return_exceptions:
            raise self._with_results(RankError(self._verdict()))
        return self.results

    def _run_job(self, label: str) -> None:
        ranks, before = self._prepare(), len(self._finished) + len(self._failed)
        order = calls.Order(Cell("", label, function="map"), "", ranks)
        try:
            self._session.run(order, now=False, on_event=self._take)
        except RankError as error:
            self._blame(error)
            if len(self._finished) + len(self._failed) == before:
                raise
            self._repairs = "\n".join(error._verdict.repairs)  # noqa: SLF001
        finally:
            self._waiting.extendleft(sorted(self._running.values(), reverse=True))
            self._running.clear()
            self._session.connection.notify(calls.forget_call(False))

    def _prepare(self) -> list[int]:
        """Send the function. Returns the ranks that have the variables of theirs which it uses."""
        is_first, lacking = not (self._finished or self._failed), self._send()
        able = [rank for rank, names in lacking.items() if not names]
        if not able:
            raise ClusterError(
                f"The function uses {listed(sorted(self._needs))}, and no rank has all of those. "
                "Run the %%ddp cells that make them again."
            )
        if len(able) < len(lacking) and not is_first and self._session.connection.standing.unsynced:
            RunningArea().warn("\n".join(self._session.call(calls.sync((), able[0]))))
            lacking, self._repairs = self._send(), ""
        for rank, names in lacking.items():
            if names:
                RunningArea().warn(f"Rank {rank} takes no items, since it lacks {listed(names)}.")
        return [rank for rank, names in lacking.items() if not names]

    def _send(self) -> dict[int, list[str]]:
        """Returns, for each rank, the variables that it lacks and that another rank has had."""
        manifest, self._theirs = calling.send(self._session, {FUNCTION: self._function})
        held = self._session.call(calls.variables(manifest.unbound))
        self._needs.update(*held.values())
        return {rank: sorted(self._needs - names) for rank, names in held.items()}

    def _take(self, event: events.RankIsFree) -> None:
        rank, free = event.rank, event.notice
        if rank in self._running:
            self._note(self._running.pop(rank), rank, free)
        item = None
        while self._waiting and not (item or free.is_last):
            if item := self._packed(position := self._waiting.popleft()):
                self._running[rank] = position
        self._session.connection.notify(calls.give_item(rank, item, self._progress()))

    def _packed(self, position: int) -> Item | None:
        try:
            value = parcel_of({ITEM: self._items[position]}, self._theirs, calling.refuse_unfit)
        except SerializationError as error:
            self._refuse(position, calling.unsendable("The item", error))
            return None
        return Item(value, self._labels[position], self._ours)

    def _note(self, position: int, rank: int, free: Free) -> None:
        if free.result:
            try:
                self._finished[position] = Arrival.of(free.result).load("cpu")[RESULT]
            except SerializationError as error:
                self._refuse(position, f"The result could not be loaded in the notebook ({error}).")
        elif free.failure:
            verdict = judge(Evidence([rank], [rank], failures={rank: free.failure}, is_cell=True))
            assert verdict
            cause = RankError(verdict)
            if own := errors.loaded(free.error) if free.error else None:
                own.__cause__ = cause
            report = verdict_text(replace(verdict, headline=""))
            self._failed[position] = _Failed(own or cause, report, (rank,))

    def _refuse(self, position: int, why: str) -> None:
        self._failed[position] = _Failed(ArgumentError(why), why)

    def _blame(self, error: RankError) -> None:
        """Give a job's failure to the items that its culprits were running."""
        verdict = error._verdict  # noqa: SLF001
        own = tuple(each for each in verdict.ranks if each.rank in verdict.culprits)
        report = verdict_text(replace(verdict, ranks=own, repairs=()))
        for rank in self._running.keys() & verdict.culprits:
            self._failed[self._running.pop(rank)] = _Failed(
                error, report, (rank,), verdict.kind == "died"
            )

    def _progress(self) -> str:
        ended, total = len(self._finished) + len(self._failed), len(self._items)
        failed = f", {len(self._failed):,} failed" * bool(self._failed)
        doing = (f"\n  rank {r}  {self._labels[n]}" for r, n in sorted(self._running.items()))
        bar = f"|{'█' * (20 * ended // total):20}|"
        return f"{bar} {ended:,} of {count(total, 'item')}{failed}{''.join(doing)}"

    def _verdict(self) -> Verdict:
        failed, alike = dict(sorted(self._failed.items())), dict[str, list[int]]()
        for position, each in failed.items():
            alike.setdefault(each.report, []).append(position)
        parts = []
        for number, (report, positions) in enumerate(list(alike.items())[:_REASONS_SHOWN]):
            error = failed[positions[0]].error
            first_line = f"{type(error).__name__}: {error}".splitlines()[0]
            labels = listed((self._labels[each] for each in positions), _LABELS_SHOWN)
            parts.append(f"{labels}:\n{report if number < _REPORTS_SHOWN else first_line}\n")
        culprits = sorted({rank for each in failed.values() for rank in each.ranks})
        kind = "died" if any(each.is_death for each in failed.values()) else "raised"
        where = f", on {ranks_text(culprits)}" if culprits else ""
        headline = f"{len(failed):,} of {count(len(self._items), 'item')} failed{where}"
        return Verdict(kind, tuple(culprits), headline, (), (), (*parts, _WHERE))

    def _with_results(self, error: BaseException) -> BaseException:
        vars(error)["results"] = self.results
        return error

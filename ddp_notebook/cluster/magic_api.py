"""What the magics need of the running cluster beyond its public methods.

They import nothing else that reaches the ranks. `api` is imported late, so `%load_ext` is instant.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ddp_notebook.records.errors import ClusterError
from ddp_notebook.records.journal import Journal, Step

if TYPE_CHECKING:
    from ddp_notebook.cluster.api import Cluster
    from ddp_notebook.cluster.session import Session
    from ddp_notebook.config.planning import Plan
    from ddp_notebook.reports.splits import Splits


class JournalKeeper:
    """The link between the notebook's journal, which outlasts any ranks, and the running ones."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.plan: Plan | None = None  # of the ranks that the journal is about

    def follow(self) -> None:
        """If other ranks are running now, begin the journal afresh, or from where theirs is."""
        if (cluster := running()) and cluster.plan is not self.plan:
            self.plan = cluster.plan
            _session().keep_journal(self.journal)

    def refresh(self) -> None:
        """As `follow`, and learn how a cell in the background has ended."""
        self.follow()
        if running():
            _session().refresh_journal()

    @contextlib.contextmanager
    def recording(self, step: Step, steering: str = "", *, advised: bool = False) -> Iterator[None]:
        """Take a turn on the ranks, and record the step. `steering` is its command, under --now.

        If a failed cell's report may have `advised` it, that cell's error is not raised for it.
        """
        self.follow()
        with _session().recording(step, steering, advised=advised):
            yield


def running() -> "Cluster | None":
    from ddp_notebook.cluster import api

    with contextlib.suppress(ClusterError):
        return api.current()
    return None


def started() -> "Cluster":
    """The running ranks, or else new ones. If another kernel has taken ours, that is said once."""
    from ddp_notebook.cluster import api

    api.forget_taken_ranks()
    return running() or api.start()


@contextlib.contextmanager
def turn(*, now: bool) -> Iterator[None]:
    """Wait for the cell in the background, or with `now` pause it once for the whole block."""
    with _session().turn(now=now):
        yield


def push_and_say(values: Mapping[str, Any], *, now: bool) -> None:
    """Push to all ranks, and print what was sent."""
    from ddp_notebook.cluster.push_pull import push

    with (session := _session()).turn(now=now):
        push(session, values, list(range(len(session.plan.placement.devices))), say=True)


def wait() -> None:
    """As `Cluster.wait`, without fetching the output a second time."""
    from ddp_notebook.protocol import calls

    _session().call(calls.wait(None, False))


def offer_apply(report: "Splits") -> None:
    """Add a slider and Apply under the explorer that the running cell has just shown."""
    from ddp_notebook.cluster import api

    _session().controls.offer_apply(report._first.model, api.current().run)  # noqa: SLF001


def describe(code: str, cursor: int, rank: int, detail: int) -> dict[str, str] | None:
    """Shift+Tab's help at `code[cursor]` by MIME type, or None on a busy rank."""
    from ddp_notebook.protocol import calls

    return _session().call_if_quick(calls.describe(rank, code, cursor, detail))


def changed_variables() -> list[str]:
    """The environment variables that the ranks have taken from the notebook since they started."""
    return _session().changes.environment.since_start() if running() else []


def kept_elsewhere() -> list[str]:
    """The lines that tell of kept ranks to which this kernel is not attached."""
    from ddp_notebook.cluster.keeping.kept import others_note

    return others_note()


def last_ended() -> list[str]:
    """The lines that tell of the kept ranks that have ended last."""
    from ddp_notebook.cluster.keeping.kept import ended_note

    return ended_note()


def diagnosis() -> object:
    """The report of `%ddp doctor`."""
    from ddp_notebook.cluster.doctor import diagnose

    return diagnose(running())


def _session() -> "Session":
    from ddp_notebook.cluster import api

    return api.current()._session  # noqa: SLF001

"""The folders that describe this user's kept ranks, one for each set."""

import contextlib
import itertools
import json
import os
import socket
import time
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from ddp_notebook.cluster.keeping.remote import Relay
from ddp_notebook.protocol import greeting
from ddp_notebook.protocol import home as homes
from ddp_notebook.protocol.greeting import Hello, Welcome
from ddp_notebook.protocol.home import Home
from ddp_notebook.protocol.report import RunReport
from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.views.words import duration, listed

FORMAT = 2
_REPORTS = 20  # of ranks that have ended; older ones are removed
_ABANDONED_SECONDS = 3600  # after which a folder that has no connection file is removed
_SUMMARY_SECONDS = 2.0

ours: set[Path] = set()  # the folders of the ranks that this process is attached to


@dataclass(frozen=True)
class Connection:
    """The content of a connection file. docs/long-runs.md describes it."""

    name: str
    machine: str
    keep_seconds: float
    headline: str
    hosts: list[str]  # none if the ranks are on `machine`
    relay: list[str] | None = None  # these two are for a coordinator on the first host
    folder: str | None = None

    @property
    def relay_host(self) -> str:
        return self.hosts[0] if self.relay else ""

    @property
    def is_elsewhere(self) -> bool:
        """Whether only the machine that has started them can reach them."""
        return not self.relay and self.machine != socket.gethostname()


class ClusterFolder:
    """The folder of one kept cluster. It is also its coordinator's, unless that is on a host."""

    def __init__(self, path: Path) -> None:
        self.path, self.home, self._file = path, Home(path), path / "connection.json"

    @property
    def document(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self._file.read_bytes()))
        return {}

    @property
    def name(self) -> str:
        return str(self.document.get("name", self.path.name))

    @property
    def connection(self) -> Connection:
        """The connection file. Raises if it is in a format that this version does not know."""
        document = self.document
        if (version := document.get("format")) in (1, FORMAT):
            with contextlib.suppress(TypeError):
                known = (each.name for each in fields(Connection) if each.name in document)
                return Connection(**{name: document[name] for name in known})
        raise ClusterError(
            f"The connection file of {self.name} has format {version!r}, and this ddp_notebook "
            f"reads format {FORMAT}. Use the version that started them, or upgrade."
        )

    @property
    def is_listed(self) -> bool:
        return self._file.exists()

    @property
    def is_format_1(self) -> bool:
        """Whether they have no coordinator, and so can only be listed and stopped."""
        return self.document.get("format") == 1

    @property
    def is_ours(self) -> bool:
        return self.path in ours

    @property
    def has_ended(self) -> bool:
        """Whether its ranks are known to have ended."""
        try:
            own, home = self.connection, self.home
        except ClusterError:
            return False
        if own.relay:
            return home.report.exists()
        if (
            own.is_elsewhere
            or self.is_ours
            or any(map(homes.is_held, [home.lock, home.agent_lock]))
        ):
            return False
        return not (own.hosts and (self.is_format_1 or home.roster.exists()))

    @property
    def report(self) -> RunReport | None:
        return RunReport.read(self.home.report)

    def write(self, connection: Connection) -> None:
        try:
            self.home.write(
                self._file, json.dumps({"format": FORMAT, **asdict(connection)}, indent=1)
            )
        except OSError as error:
            raise ClusterError(f"--keep needs to write in {self.path}: {error.strerror}.") from None

    def require_attachable(self) -> Connection:
        own = self.connection
        if self.is_format_1:
            raise ClusterError(
                f"{own.name} was started by an earlier version of ddp_notebook. Attach from a "
                "kernel that has that one. Or end the ranks, which loses their variables:\n"
                f"    python -m ddp_notebook stop {own.name}"
            )
        if own.is_elsewhere:
            raise ClusterError(f"{own.name} is on {own.machine}. Attach from a kernel there.")
        return own

    def dial(self) -> socket.socket:
        """A socket to the coordinator. Raises ClusterError if the ranks have ended."""
        if (own := self.connection).relay:
            return Relay(own.relay_host, own.relay, own.folder, self.store_report).dial()
        if connection := self.home.reach():
            return connection
        raise ClusterError(f"The ranks of {own.name} have ended.")

    def ask(self, hello: Hello, connection: socket.socket, seconds: float) -> Welcome:
        """The coordinator's answer to a request that does not attach. Raises OSError if none."""
        with connection, connection.makefile("rb") as file:
            connection.settimeout(seconds)
            greeting.send(connection, hello)
            return greeting.read(file, Welcome)

    def summary(self, state: str = "") -> str:
        """One line that says which ranks these are, and their `state`, or else what is known."""
        try:
            own = self.connection
        except ClusterError as error:
            return str(error)
        away = "" if own.machine == socket.gethostname() else f", started from {own.machine}"
        hosts = f" on {listed(own.hosts)}" if own.hosts else ""
        how = f"kept{hosts} for {duration(own.keep_seconds)}{away}"
        return "; ".join(filter(None, [f"{own.name}: {own.headline}", how, state or self._state()]))

    def _state(self) -> str:
        if self.is_format_1:
            return "started by an earlier version"
        if self.has_ended and (report := self.report):
            how = "ended" if report.expired else "ended unexpectedly, some time after"
            return "; ".join(filter(None, [f"{how} {report.when}", report.ending]))
        with contextlib.suppress(OSError):
            if connection := self.home.connect():
                return self.ask(Hello("summary"), connection, _SUMMARY_SECONDS).text
        return ""

    def store_report(self, text: str) -> None:
        self.home.write(self.home.report, text)


def everything() -> list[ClusterFolder]:
    """This user's kept ranks by name, and then those that have ended, the latest first.

    Of ranks that have ended only the report stays, and only of the latest.
    """
    living, ended = [], []
    for folder in map(ClusterFolder, homes.root().glob("kept-*")):
        with contextlib.suppress(OSError):
            if (found := folder.path.stat()).st_uid != os.getuid():
                continue
            if not folder.document:
                is_old = time.time() - found.st_mtime > _ABANDONED_SECONDS
                if is_old and not (folder.is_ours or homes.is_held(folder.home.lock)):
                    folder.home.remove()
            elif not folder.has_ended:
                living.append(folder)
            elif folder.home.report.exists() and (written := folder.home.report.stat()).st_size:
                folder.home.keep_only("connection.json", folder.home.report.name)
                ended.append((written.st_mtime, folder))
            else:
                folder.home.remove()
    ended.sort(key=lambda each: -each[0])
    for _, folder in ended[_REPORTS:]:
        folder.home.remove()
    return [*sorted(living, key=lambda k: k.name), *(folder for _, folder in ended[:_REPORTS])]


def others_note() -> list[str]:
    """A note that names the kept ranks which this process does not have, or no note."""
    lines = [f"  {each.summary()}" for each in everything() if not (each.is_ours or each.has_ended)]
    advice = (
        "%ddp attach NAME joins them, once %ddp stop has ended any ranks of this kernel's.\n"
        "To end them instead: python -m ddp_notebook stop NAME"
    )
    return ["\n".join(["These kept ranks hold their devices:", *lines, advice])] * bool(lines)


def ended_note() -> list[str]:
    """A note on the kept ranks that have ended last, or no note."""
    last = next((each for each in everything() if each.has_ended), None)
    return [f"{last.summary()}\n%ddp attach {last.name} shows what is left."] if last else []


def find(name: str | None) -> ClusterFolder:
    """The kept ranks with this name, or with no name the only ones. Else the last to have ended."""
    known = everything()
    found = [each for each in known if name in (None, each.name)]
    if found and (name or sum(not each.has_ended for each in found) < 2):
        return found[0]
    if not known:
        raise ClusterError(
            "There are no kept ranks: none were started with %ddp start --keep, or they have ended."
        )
    which = "Several are kept" if name is None else f"None are kept as {name!r}"
    raise ArgumentError(
        "\n  ".join([f"{which}. Name one of these:", *(each.summary() for each in known)])
    )


def free_name(asked: str | None) -> str:
    """The name for new kept ranks. Those that this process has are about to be replaced."""
    others = [each for each in everything() if not each.is_ours]
    if asked in {each.name for each in others if not each.has_ended}:
        raise ArgumentError(
            f"Ranks are already kept as {asked}. Choose another --name, or join them with:\n"
            f"    %ddp attach {asked}"
        )
    taken = {each.name for each in others}
    return asked or next(f"run{n}" for n in itertools.count(1) if f"run{n}" not in taken)

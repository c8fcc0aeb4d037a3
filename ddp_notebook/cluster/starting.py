"""Starts a coordinator and its ranks, joins one that is kept, and ends either."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace

from ddp_notebook.cluster.keeping import kept, remote
from ddp_notebook.cluster.keeping.ended import refuse_if_ended
from ddp_notebook.cluster.keeping.kept import ClusterFolder, Connection
from ddp_notebook.cluster.keyboard import held_interrupts
from ddp_notebook.cluster.notebook_changes import NotebookChanges
from ddp_notebook.cluster.session import Session
from ddp_notebook.config import container, environment, resources
from ddp_notebook.config.settings import completed
from ddp_notebook.protocol import calls
from ddp_notebook.protocol.home import Home
from ddp_notebook.records.errors import ClusterError, InterruptCount
from ddp_notebook.records.launch import Settings

_STOP_SECONDS = 60.0
_UNREACHED_SECONDS = 20.0
_EXIT_SECONDS = 10.0


def start(
    settings: Settings, interrupts: InterruptCount, others: int, stop_others: Callable[[], None]
) -> Session:
    """Start ranks. `stop_others` ends the previous session's, of which there are `others`.

    It is called as late as possible, so that bad settings leave them running.
    """
    settings = completed(settings)
    environment.refuse_reserved(settings.env)
    freed = others * container.RANK_BYTES
    if not settings.launcher:
        resources.refuse_too_many(settings.n or 0, freed)
    resources.refuse_too_few_descriptors(settings.n or 2)
    if settings.keep:
        settings = replace(settings, name=kept.free_name(settings.name))
    if settings.launcher == "slurm":
        stop_others()  # or the new job might queue behind the old one
    home = Home.make("kept-") if settings.keep else Home(resources.scratch_folder())
    with contextlib.ExitStack() as on_error:
        on_error.callback(home.remove)
        relay = (
            remote.Relay.for_new(settings, ClusterFolder(home.path).store_report)
            if settings.keep and settings.launcher == "ssh"
            else None
        )
        session = _new_session(settings, home, relay)
        on_error.callback(stop, session)
        session.client.call(
            calls.plan(settings, freed, relay.peers if relay else None),
            lambda: session.changes.at_start,
        )
        if interrupts.count:
            raise KeyboardInterrupt
        stop_others()
        _list(session, settings, "starting", relay)  # first, so that none are kept unlisted
        session.plan = session.call(calls.launch())
        _list(session, settings, session.plan.headline, relay)
        on_error.pop_all()
    return session


def attach(folder: ClusterFolder, *, force: bool) -> Session:
    """Join kept ranks. If that fails or is interrupted, they are left as they were."""
    own = folder.require_attachable()
    session = Session(folder.home, folder.dial, host=own.relay_host, force=force)
    session.connection.open()
    try:
        session.plan, journal = session.call(calls.attach())
    except BaseException:
        session.connection.close("The attach has failed.")
        refuse_if_ended(folder)
        raise
    session.client.settings = session.plan.settings
    session.changes = NotebookChanges(session.plan.settings)
    session.inherit_journal(journal)
    kept.ours.add(folder.path)
    return session


def detach(session: Session, why: str) -> None:
    """Leave kept ranks running, for another process to attach to."""
    with contextlib.suppress(ClusterError):
        session.client.call_within(_EXIT_SECONDS, calls.detach(why))
        session.connection.join(_EXIT_SECONDS)
    session.connection.close(why)
    kept.ours.discard(session.home.path)


def stop(session: Session) -> None:
    """End the ranks and their coordinator. An Interrupt does not cut that short."""
    connection, home, ended = session.connection, session.home, False
    if connection.closed and session.folder.is_listed:  # another process has them
        return
    with held_interrupts(), contextlib.suppress(ClusterError):
        call = session.client.begin(calls.stop(), seconds=_UNREACHED_SECONDS)
        ended = call.result(_STOP_SECONDS, interruptible=False)
        connection.join(_EXIT_SECONDS)
    connection.close("The ranks were stopped.")
    kept.ours.discard(home.path)
    if process := home.process:
        try:
            process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    if ended or not session.folder.is_listed:
        home.remove()  # which also ends an agent that has lost its coordinator
    else:
        print(
            "Some hosts did not answer, and may still run ranks. Once they can be reached, run: "
            f"python -m ddp_notebook stop {session.folder.name}",
            file=sys.stderr,
        )


def _new_session(settings: Settings, home: Home, relay: remote.Relay | None) -> Session:
    if relay:
        session = Session(home, relay.dial, host=relay.host)
    else:
        home.prepare(kept=bool(settings.keep))
        first = [home.start()]
        session = Session(home, lambda: first.pop() if first else _dial_again(home))
    session.client.settings, session.changes = settings, NotebookChanges(settings)
    kept.ours.add(home.path)
    session.connection.open()
    return session


def _dial_again(home: Home) -> socket.socket:
    if connection := home.reach():
        return connection
    said = f" It said:\n{last}" if (last := home.last_words()) else ""
    raise ClusterError(f"The coordinator has ended, and no ranks are left.{said}")


def _list(session: Session, settings: Settings, headline: str, relay: remote.Relay | None) -> None:
    if not (settings.keep and settings.name):
        return
    nodes = session.plan.nodes if headline != "starting" and settings.launcher else ()
    session.folder.write(
        Connection(
            name=settings.name,
            machine=socket.gethostname(),
            keep_seconds=settings.keep,
            headline=headline,
            hosts=[node.name for node in nodes] or [name for name, _ in settings.hosts or ()],
            relay=relay.command if relay else None,
            folder=relay.folder if relay else None,
        )
    )

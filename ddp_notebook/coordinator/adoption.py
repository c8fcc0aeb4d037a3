"""Takes over the ranks of a coordinator that was killed, and the cell that they are running."""

import logging
import math
import time
from pathlib import Path

from ddp_notebook import channel, logs
from ddp_notebook.coordinator.jobs.retries import RetryHistory
from ddp_notebook.coordinator.jobs.runs import Run
from ddp_notebook.coordinator.launch.hosts import SILENT_SECONDS, AgentGroup, Host
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.output.transcript import Transcript
from ddp_notebook.coordinator.roster import RosterFiles
from ddp_notebook.coordinator.rpc.client import Calls, RpcClient
from ddp_notebook.coordinator.rpc.worker import Worker
from ddp_notebook.coordinator.session import Session
from ddp_notebook.protocol import codec
from ddp_notebook.protocol.home import Home
from ddp_notebook.protocol.report import RunReport
from ddp_notebook.records import requests
from ddp_notebook.records.jobs import Cell
from ddp_notebook.records.messages import Text
from ddp_notebook.records.roster import EndedCell, OpenCell, Roster
from ddp_notebook.records.verdicts import CellEnding
from ddp_notebook.views.verdict.text import verdict_text

_log = logging.getLogger(__name__)
_ASK_SECONDS = 0.1
_SIDE_SECONDS = 2.0  # a rank that holds the GIL has connected by then, though it cannot say so
_IDLE_SECONDS = 10.0
_GAP = (
    "The coordinator was killed during this cell, and another has taken over. %ddp logs has the "
    "earlier output. The chart may have a gap."
)


def adopt(home: Home) -> Session | None:
    """None if no rank is left."""
    roster: Roster = codec.loads(home.roster.read_text())
    endpoint = channel.Endpoint(*roster.endpoint) if roster.endpoint else None
    workers = WorkerGroup(roster.plan.settings, home, Path(roster.folder), roster.ip, endpoint)
    logs.write_to(workers.folder, "coordinator")
    _log.warning("Taking over from a coordinator that was killed")
    _restore(roster, workers)
    session = Session(roster.plan, workers, home)
    new = session.runner.replacements
    new.ever, new.incomplete, new.empty = map(set, roster.replaced)
    session.tracker.take_over(roster.changes)
    report, cell = RunReport.read(home.report) or RunReport(), RosterFiles(home).noted_cell()
    workers.rpc.transcripts.store.restore(report.metrics)
    if isinstance(cell, EndedCell):
        _recall(session, cell, report)
    run = _run_of(cell) if isinstance(cell, OpenCell) else None
    if run:  # first, so that it gets the output that has been waiting
        run.transcript.charted = report.outcome == "running" and bool(report.metrics)
        workers.rpc.transcripts.receive_into(run.transcript)
    workers.transport.start()
    if not _greet(workers):
        workers.close()
        return None
    if run and isinstance(cell, OpenCell):
        run.supervisor = session.runner.take_over(cell.job, cell.turns[0], cell.timeout)
        session.cells.start(run)
    else:
        rpc = workers.rpc
        session.runner.take_over(-1, rpc.living, None)
        # Until they have answered, a pull would take idle ranks for busy ones.
        rpc.wait(lambda: not any(rpc.workers[rank].busy for rank in rpc.living), _IDLE_SECONDS)
    return session


def _restore(roster: Roster, workers: WorkerGroup) -> None:
    hosts = {}
    for entry in roster.hosts:
        name = entry.identity.partition("/")[0]
        group = workers.hosts.groups.setdefault(name, AgentGroup(entry.name, entry.remote))
        host = hosts[entry.identity] = Host(entry.identity, entry.machine, group, entry.loaded)
        group.arrived[entry.machine.index], host.given_up = host, entry.lost
    workers.nodes = [hosts[identity] for identity in roster.nodes]
    for each in roster.workers:
        workers.add(Worker(each.name, each.rank, hosts[each.host], each.pid))
    workers.cwd, workers.path = roster.cwd, roster.path
    workers.use_controller(roster.controller["engine"], roster.controller["client"])
    workers.reservation.close()


def _run_of(cell: OpenCell) -> Run[None]:
    work, transcript = requests.run_cell(cell.cell), Transcript(cell.ranks)
    run = Run(work, cell.ranks, cell.timeout, cell.turns[1:], transcript, token=cell.token)
    run.warnings.append(_GAP)
    if left := cell.retries:
        run.retries = RetryHistory(left.key, left.count, left.epochs, left.replacements)
    return run


def _recall(session: Session, cell: EndedCell, report: RunReport) -> None:
    """Make the cell that has ended the last one again, with as much output as the report has."""
    work, transcript = requests.run_cell(Cell("", cell.label)), Transcript(cell.ranks)
    for screen in transcript.screens.values() if report.label == cell.label else ():
        screen.write(Text(report.output))
    run = session.cells.last = Run(work, cell.ranks, None, [], transcript, token=cell.token)
    run.verdict, run.interrupted, run.error_is_owed = (
        cell.verdict,
        cell.interrupted,
        cell.error_is_owed,
    )
    run.effects, run.moved, run.ended = cell.effects, cell.moved, True
    verdict, session.runner.failed = cell.verdict, list(cell.failed)
    ending = (verdict.kind, verdict_text(verdict)) if verdict else ("finished", "")
    session.runner.last_cell = CellEnding(cell.label, *ending)


def _greet(workers: WorkerGroup) -> bool:
    """Wait for the nannies to connect, and learn which ranks have died. False if all have."""
    rpc = workers.rpc
    codes = _exit_codes(rpc)
    for rank, worker in rpc.workers.items():
        if rank in codes:
            worker.exit_code = codes[rank] if worker.exit_code is None else worker.exit_code
        elif worker.pid is None:  # the order to start it was never sent
            worker.host.gone.add(worker.name)
    rpc.wait(lambda: all(rpc.workers[rank].listening for rank in rpc.living), _SIDE_SECONDS)
    rpc.call_side(rpc.living, requests.register(workers.engine_info))
    asking = rpc.call_side(rpc.living, requests.open_prompt()).results_within(_SIDE_SECONDS)
    workers.prompts |= {rank: prompt for rank, prompt in asking.items() if prompt}
    return bool(rpc.living)


def _exit_codes(rpc: RpcClient) -> dict[int, int | None]:
    """Each nanny's answer. What is sent before one has connected is lost, so ask until then."""
    asked, asked_at = list[Calls[int | None]](), -math.inf

    def answers() -> dict[int, int | None]:
        return {rank: code for each in asked for rank, code in each.succeeded.items()}

    def all_answered() -> bool:
        nonlocal asked_at
        silent = [r for r, w in rpc.workers.items() if r not in answers() and not w.nanny_gone]
        if time.monotonic() - asked_at > _ASK_SECONDS:
            asked_at = time.monotonic()
            asked.append(rpc.call_nanny(silent, requests.flush_output()))
        return not silent

    rpc.wait(all_answered, SILENT_SECONDS + 3)
    return answers()

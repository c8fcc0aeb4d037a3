"""Turns the evidence from a failed job into a verdict: the cause, and each rank's part."""

from collections.abc import Collection

from ddp_notebook.diagnosis import deadlock, hints
from ddp_notebook.records.snapshots import ShapeMismatchError, Snapshot
from ddp_notebook.records.verdicts import Blockage, Evidence, RankVerdict, Verdict
from ddp_notebook.views.verdict.operations import operation_text
from ddp_notebook.views.words import alike, ending, listed, ranks_text


def judge(evidence: Evidence, notebook_names: Collection[str] = ()) -> Verdict | None:
    """The verdict on a job, or None if nothing went wrong."""
    if evidence.deaths:
        kind, culprits = "died", sorted(evidence.deaths)
        by_code = alike(dict(sorted(evidence.deaths.items())))
        headline = "; ".join(f"{ranks_text(r)} died: {ending(c)}" for c, r in by_code.items())
    elif evidence.failures and all(each.nonfinite for each in evidence.failures.values()):
        kind, (culprits, headline) = "nonfinite", _nonfinite(evidence)
    elif {each.type for each in evidence.failures.values()} == {ShapeMismatchError.__name__}:
        # Whichever rank came later has raised, and is no more at fault than those that it left.
        left = (b.rank for b in evidence.blockages if evidence.failures.keys() & b.absent)
        kind, culprits = "deadlock", sorted({*evidence.failures, *left})
        headline = "the ranks gave a collective tensors that do not match"
    elif evidence.failures:
        kind, culprits = "raised", sorted(evidence.failures)
        types = dict.fromkeys(evidence.failures[rank].type for rank in culprits)
        headline = f"{ranks_text(culprits)} raised {', '.join(types)}"
    elif evidence.timeout is not None:
        running = [rank for rank in evidence.chosen if rank not in evidence.finished]
        kind = "timeout"
        culprits = [r for r in running if not evidence.snapshots.get(r, Snapshot()).wait] or running
        who = ranks_text(culprits)
        headline = f"timeout after {evidence.timeout:g} s, with {who} still running"
    elif evidence.interrupted:
        kind, culprits, headline = "interrupted", [], "the cell was interrupted"
    elif evidence.blockages:
        kind, culprits = "deadlock", deadlock.culprits(evidence.blockages)
        headline = f"deadlock: {_deadlock(evidence.blockages, culprits)}"
    else:
        return None
    ranks = tuple(_part_of(rank, evidence, kind, culprits) for rank in evidence.ranks)
    return Verdict(kind, tuple(culprits), headline, ranks, hints.of(evidence, kind, notebook_names))


def _nonfinite(evidence: Evidence) -> tuple[list[int], str]:
    found = {rank: f.nonfinite for rank, f in sorted(evidence.failures.items()) if f.nonfinite}
    # Often only rank 0 logs, and so knows the user's numbers best.
    counts = ("log", "variable", "optimizer")
    best = min(found.values(), key=lambda each: (counts.index(each.counted_by), each.step.order))
    step = str(best.step)
    if best.counted_by == "optimizer":
        step = f"{step} of the cell" if best.step.step > 1 else "the cell's first step"
    if spoiled := [each for each in found.values() if each.spoiled]:
        names = listed(list(dict.fromkeys(each.spoiled for each in spoiled)))
        if all(each.by_an_update for each in spoiled):
            return [], f"an update before {step} left a NaN or an infinity in {names}"
        return [], f"a NaN or an infinity was already in {names} before this cell began to train"
    own = {rank: each.where for rank, each in found.items() if each.where}
    # A rank whose gradients went bad later has only been sent another's.
    own = {r: where for r, where in own.items() if not found[r].after_backward} or own
    own = own or dict.fromkeys(found, "that came of summing the ranks' finite gradients")
    places = (
        f"{ranks_text(r)} had a NaN or an infinity {where}" for where, r in alike(own).items()
    )
    return sorted(own), f"in {step}, {'; '.join(places)}"


def _deadlock(blockages: list[Blockage], culprits: list[int]) -> str:
    if any(blockage.clashing for blockage in blockages):
        return f"{ranks_text(culprits)} issued operations that do not match"
    if failed := next((b for b in blockages if b.operation.error and not b.absent), None):
        operation = operation_text(failed.operation, failed.wait)
        return f"NCCL reported {failed.operation.error} in {operation} on {ranks_text(culprits)}"
    if set(culprits) & {blockage.rank for blockage in blockages}:
        return f"{ranks_text(culprits)} wait on each other"
    first = next(b for b in blockages if set(b.absent) & set(culprits))
    return f"{ranks_text(culprits)} never joined {operation_text(first.operation, first.wait)}"


def _part_of(rank: int, evidence: Evidence, kind: str, culprits: list[int]) -> RankVerdict:
    snapshot = evidence.snapshots.get(rank, Snapshot())
    consequence = evidence.consequences.get(rank)
    own = [blockage for blockage in evidence.blockages if blockage.rank == rank]
    blockage = min(own, key=lambda each: (each.operation.done, each.wait is None), default=None)
    at = f"\n{snapshot.place}" if snapshot.place else ""
    detail = snapshot.stack
    if rank in evidence.deaths:
        state, summary, detail = "died", f"died: {ending(evidence.deaths[rank])}", ""
    elif kind == "nonfinite" and rank in evidence.failures.keys() - culprits:
        state = "stopped"
        summary = "stopped too; its own loss and gradients were finite" if culprits else "stopped"
        detail = evidence.failures[rank].traceback
    elif failure := evidence.failures.get(rank):
        state, detail = "raised", failure.traceback
        summary = f"raised {failure.type}" + (f"\n{failure.place}" if failure.place else "")
    elif blockage and not (kind == "timeout" and rank in culprits):
        state, summary = "waiting", _waiting(blockage, at)
    elif rank not in evidence.chosen:
        state, summary = "left out" if evidence.is_cell else "idle", evidence.absence(rank)
    elif rank in evidence.finished:
        state, summary = "absent" if rank in culprits else "finished", "finished the cell"
    elif kind == "timeout" or rank in evidence.unstopped:
        state = "waiting" if snapshot.wait and rank not in culprits else "running"
        summary = f"{snapshot.activity or 'not answering'}{at}"
    else:
        place = f"\n{consequence.place}" if consequence and consequence.place else at
        state, summary = "stopped", f"stopped{place}"
        detail = consequence.traceback if consequence else detail
    freed_by = consequence.traceback if consequence and state == "waiting" else ""
    output = evidence.output.get(rank, "")
    unfolded = evidence.failures[rank].unfolded if state == "raised" else ""
    message = evidence.failures[rank].message if state == "raised" else ""
    return RankVerdict(
        rank, state, summary, detail, freed_by, output, snapshot.operations, unfolded, message
    )


def _waiting(blockage: Blockage, at: str) -> str:
    operation = operation_text(blockage.operation, blockage.wait)
    awaited = f" for {ranks_text(blockage.absent)}" if blockage.absent else ""
    awaited = "" if blockage.operation.route else awaited  # the operation names its peer
    issued = f"\n{blockage.operation.place}" if blockage.operation.place else ""
    if blockage.operation.done:
        return f"finished {operation} without a match{issued}"
    if not blockage.wait:
        return f"left {operation} waiting{awaited}{issued}"
    if not blockage.operation.issued_at or issued in ("", at):
        return f"waited{awaited} in {operation}{at}"
    # On a GPU the call returns, and the rank waits at a later line.
    return f"waited{awaited} in {operation}{issued}" + at.replace("\n", "\nblocked at ", 1)

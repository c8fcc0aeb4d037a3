"""The checks of `%ddp doctor`: an all-reduce and recovery drills on the ranks."""

import time
from typing import cast

from ddp_notebook.coordinator.session import Session
from ddp_notebook.records import requests
from ddp_notebook.records.checkup import Check, RankInfo
from ddp_notebook.records.errors import Refusal
from ddp_notebook.records.requests import JobRequest, T
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.views.verdict.text import verdict_text
from ddp_notebook.views.words import size

_LIMIT_SECONDS = 300.0
_GPU_DRILLS = ("stuck stream", "driver's lock", "out of memory", "Inductor", "profiler")


def examine(session: Session) -> tuple[dict[int, RankInfo], list[Check]]:
    """Each rank's setup, and the checks up to the first that could not be made."""
    ranks, checks, stage = dict[int, RankInfo](), list[Check](), "all-reduce"
    try:
        session.wait_for_turn()
        ranks = _run(session, requests.examine())
        times = (f"{size(n)} in {s * 1000:.3g} ms" for n, s in ranks[0].all_reduce.items())
        checks.append(Check(stage, True, ", ".join(times)))
        stage = "recovery drill"
        checks.append(_recovery_drill(session))
        if "nccl" in session.plan.placement.backend:
            for stage in _GPU_DRILLS:
                drill = _memory_drill if stage == "out of memory" else _gpu_drill
                checks.append(drill(session, stage))
    except (Refusal, RankError) as error:
        checks.append(Check(stage, False, str(error)))
    return ranks, checks


def _run(session: Session, work: JobRequest[T]) -> dict[int, T]:
    outcomes, _ = session.runner.run(work, session.rpc.ranks, _LIMIT_SECONDS)
    return {rank: cast(T, outcomes[rank].value) for rank in sorted(outcomes)}


def _gpu_drill(session: Session, name: str) -> Check:
    checks = _run(session, requests.gpu_drill(name))
    for rank, check in checks.items():
        if not check.passed:
            return Check(name, False, f"on rank {rank}, {check.detail}")
    return checks[min(checks)]


def _memory_drill(session: Session, name: str) -> Check:
    try:
        verdict = session.runner.rehearse(requests.fill_memory(), _LIMIT_SECONDS)
    finally:
        rpc = session.rpc
        rpc.call_side(rpc.living, requests.free_memory()).results_within(_LIMIT_SECONDS)
    if not verdict or "OutOfMemoryError" not in verdict.headline or session.runner.unfinished:
        return Check(name, False, verdict_text(verdict) if verdict else "no error")
    _run(session, requests.examine())
    return Check(name, True, "the group was formed again while torch's memory was full")


def _recovery_drill(session: Session) -> Check:
    last, began = session.rpc.ranks[-1], time.monotonic()
    verdict = session.runner.rehearse(requests.fail_on_last_rank(), _LIMIT_SECONDS)
    seconds = time.monotonic() - began
    as_expected = verdict and (verdict.kind, verdict.culprits) == ("raised", (last,))
    if not as_expected or session.runner.unfinished:
        return Check("recovery drill", False, verdict_text(verdict) if verdict else "no verdict")
    _run(session, requests.examine())
    detail = f"rank {last} raised and was named, and a new group worked {seconds:.2f} s later"
    return Check("recovery drill", True, detail)

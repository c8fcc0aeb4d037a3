"""What follows a cell's output: a warning of NaNs, its profile, and a compiled model's splits."""

import contextlib

from ddp_notebook.coordinator.jobs.runs import AnyRun
from ddp_notebook.coordinator.rpc.client import RpcClient
from ddp_notebook.diagnosis.hints import GOOD_WEIGHTS
from ddp_notebook.diagnosis.overlap import overlap
from ddp_notebook.records import requests
from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.records.profiles import Overlap
from ddp_notebook.reports.profile import Profile
from ddp_notebook.reports.splits import Splits
from ddp_notebook.views.words import alike, listed, ranks_text

_NO_STEPS = (
    "No step was profiled. The cell must run a DDP or FSDP2 model's forward and backward, with no "
    "other profiler on. A model's first step, and those that compile, are left out: run a few more."
)
_WEIGHTS_SECONDS = 30.0
_READ_SECONDS = 120.0  # for a rank to read its profiler's events


def add_reports(rpc: RpcClient, run: AnyRun) -> Overlap | None:
    """Add them to a cell's run that has ended. Returns what a profile has measured."""
    if run.function == "map":  # its models were the items' own
        return None
    run.warnings += _nonfinite_warning(rpc, run)
    profiled = run.work.name == requests.profile_cell.name
    measured = _measured(rpc, run) if profiled else None
    if profile := Profile(measured) if measured else None:
        run.reports.append({"text/plain": repr(profile), "text/html": profile._repr_html_()})
    if run.error or any(rpc.workers[rank].busy for rank in rpc.ranks):
        return measured
    run.warnings += [_NO_STEPS] * (profiled and not measured)
    model = measured.model if measured and not measured.sharded else None
    earlier = (name for outcome in run.outcomes.values() for name in outcome.compiled[:-1] if name)
    for name in dict.fromkeys(earlier):  # such as a GAN's generator
        if name != model:
            run.reports += _closing_line(rpc, name, only_with_news=True)
    if model or any(outcome.compiled for outcome in run.outcomes.values()):
        run.reports += _closing_line(rpc, model, only_with_news=False)
    return measured


def _closing_line(
    rpc: RpcClient, name: str | None, *, only_with_news: bool
) -> list[dict[str, str]]:
    with contextlib.suppress(ArgumentError, ClusterError):  # the cell itself has succeeded
        calls = rpc.call_main(rpc.ranks, requests.splits(name, unnamed_too=True))
        # A replacement rank, or one outside the model's group, does not have it.
        report = Splits(calls.results_within(None) or calls.results())
        if report._has_headline() or not only_with_news:  # noqa: SLF001
            return [report._closed()]  # noqa: SLF001
    return []


def _nonfinite_warning(rpc: RpcClient, run: AnyRun) -> list[str]:
    if run.verdict and run.verdict.kind == "nonfinite":
        return []
    trained = [r for r, o in run.outcomes.items() if o.trained and not o.snapshot.thread_trains]
    free = [rank for rank in trained if rank in rpc.living and not rpc.workers[rank].busy]
    found = rpc.call_main(free, requests.nonfinite_weights()).results_within(_WEIGHTS_SECONDS)
    lines = list(filter(None, [run.transcript.nonfinite_note]))
    for names, ranks in alike({rank: tuple(names) for rank, names in found.items()}).items():
        if names:
            lines.append(f"On {ranks_text(ranks)}, a NaN or an infinity is now in {listed(names)}.")
    if any(found.values()):
        lines.append(GOOD_WEIGHTS)
    if lines and free and not run.work.args[0].finite:
        lines.append(
            "From good weights, run the cell under %%ddp --finite. It stops before it applies such "
            "a gradient, and says on which rank and in which module that began."
        )
    return ["\n".join(lines)] * bool(lines)


def _measured(rpc: RpcClient, run: AnyRun) -> Overlap | None:
    free = [rank for rank in run.ranks if rank in rpc.living and not rpc.workers[rank].busy]
    taken = rpc.call_side(free, requests.take_profile(run.label)).results_within(_READ_SECONDS)
    return overlap({rank: each for rank, each in taken.items() if each})

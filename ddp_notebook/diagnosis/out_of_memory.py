"""Says what held a rank's memory when it ran out, and which next steps fit."""

import signal
from collections.abc import Mapping

from ddp_notebook.records.usage import MemoryUse
from ddp_notebook.records.verdicts import Evidence
from ddp_notebook.views.words import alike, ranks_text, size, spans

_WORTH_IT = 0.02  # of the memory in use, which a step must free to be named
_SMALLER = (
    "Use a smaller batch, and accumulate the gradients of several to keep the same total. That "
    "needs no restart."
)
CAUGHT_IN_BACKWARD = (
    "A backward ran out of memory, and your code caught the error. That left DDP's all-reduces "
    "half done, so a rank cannot try again by itself. Choose the size before the loop, with a "
    "step(model, n) that returns the loss of n rows:\n"
    "  size = ddp_notebook.find_batch_size(model, step, optimizer=optimizer)"
)


def hints(evidence: Evidence) -> list[str]:
    """One hint for the ranks that raised such an error, and one for those that were killed."""
    found = []
    full = {rank: f.memory for rank, f in sorted(evidence.failures.items()) if f.memory}
    if full:
        rank, use = max(full.items(), key=lambda item: item[1].in_use)
        held = f"Rank {rank} held {size(use.in_use)} on {use.device}: {summary(use)}."
        found.append("\n  ".join([held, *next_steps(full)]))
    if killed := [rank for rank, code in evidence.deaths.items() if code == -signal.SIGKILL]:
        lines = ["Unless you sent it, SIGKILL most often means that memory ran out."]
        if seen := max(evidence.resident.get(rank, 0) for rank in killed):
            lines.append(f"When last seen, {ranks_text(killed)} had {size(seen)} of RAM.")
        for rank, use in sorted(evidence.memory.items())[:1]:
            lines.append(f"Rank {rank} holds {size(use.in_use)} on {use.device}: {summary(use)}.")
            lines += next_steps({rank: use}) if use.device == "cpu" else []
        if not any(use.device == "cpu" for use in evidence.memory.values()):
            lines.append("For less RAM, use fewer loader workers or a smaller batch.")
        found.append("\n  ".join(lines))
    return found


def summary(use: MemoryUse) -> str:
    rest = "the program itself" if use.device == "cpu" else "workspaces"
    parts = {
        "parameters": use.parameters,
        "gradients": use.gradients,
        "optimizer state": use.optimizer,
        "DDP's buckets": use.buckets,
        "other variables": use.tensors,
        "what only old wrappers and outputs hold": _stale(use),
        f"activations and {rest}": use.other + use.stale.get("traceback", 0),
    }
    ordered = sorted(parts.items(), key=lambda item: -item[1])
    return ", ".join(f"{size(n)} of {name}" for name, n in ordered if n)


def next_steps(uses: Mapping[int, MemoryUse]) -> list[str]:
    use = max(uses.values(), key=lambda each: each.in_use)
    least = _WORTH_IT * use.in_use
    steps = [_SMALLER, *savings(uses)]
    if (outside := sum(use.other_processes.values())) > max(least, use.capacity / 10):
        steps.append(f"{size(outside)} of that GPU is held outside this rank's allocator.")
    return [*steps, "%ddp memory shows more."]


def savings(uses: Mapping[int, MemoryUse]) -> list[str]:
    """What would free memory on these ranks, and leave the training as it is."""
    use = max(uses.values(), key=lambda each: each.in_use)
    least, steps = _WORTH_IT * use.in_use, _deletions(uses)
    if (twice := use.copied_gradients) > least:
        steps.append(
            f"To free {size(twice)}, wrap the model again with gradient_as_bucket_view=True."
        )
    if (output := use.stale.get("output", 0)) > least:
        steps.append(
            f"To free {size(output)} of cells' results, run in a %%ddp cell: %reset -f out"
        )
    return steps


def _deletions(uses: Mapping[int, MemoryUse]) -> list[str]:
    """Cells that delete large variables, each on just the ranks where that frees memory."""
    holders: dict[str, tuple[int, ...]] = {}
    for rank, use in uses.items():
        for name, n in use.spare_variables.items():
            if n > _WORTH_IT * use.in_use:
                holders[name] = (*holders.get(name, ()), rank)
    cells = []
    for ranks, names in alike(holders).items():
        freed = {sum(uses[rank].spare_variables[name] for name in names) for rank in ranks}
        amount = f"{'at least ' if len(freed) > 1 else ''}{size(min(freed))}"
        where = f"{'each of ' if len(ranks) > 1 else ''}{ranks_text(ranks)}"
        cells.append(  # what is in a cycle needs the collector
            f"To free {amount} on {where}, if you no longer need {', '.join(names)}, run:\n"
            f"    %%ddp --ranks {spans(ranks)}\n"
            f"    del {', '.join(names)}; import gc; gc.collect();"
        )
    return cells


def _stale(use: MemoryUse) -> int:
    return sum(n for holder, n in use.stale.items() if holder != "traceback")

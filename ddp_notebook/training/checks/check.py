"""`check`: whether compiled DDP agrees with eager DDP, and the ranks with one process."""

import contextlib
import sys
from dataclasses import replace
from typing import Any

import torch

from ddp_notebook._compat import dynamo, features
from ddp_notebook.records.trials import Difference
from ddp_notebook.reports.check import Check
from ddp_notebook.training import model_records
from ddp_notebook.training.checks import batches, isolation, one_process
from ddp_notebook.training.checks.gradients import Run, autocast_types
from ddp_notebook.training.checks.trial_runs import Step, Trials, stance
from ddp_notebook.training.wrapper import split_records, wrap_snippet
from ddp_notebook.views.explorer import flows


def check(model: torch.nn.Module, step: Step, *, batch: Any = None) -> Check:
    """Compare compiled DDP's gradients with eager DDP's, and given a batch, with one process's.

    Every rank must make the call, and all get the same report, which is true if they agree. On a
    difference it names the cause and the fix.

    Args:
        model: A module, wrapped or not. Copies of it are run, from the same random state.
        step: A function that returns the loss: `step(model, batch)`, or with no `batch`,
            `step(model)`, which must then use the same data each time.
        batch: This rank's batch: a tensor, or a tuple or dict of them, with its rows along the
            first dimension. One process gets the ranks' batches joined. A model that was wrapped
            with `compile=False` is then not compiled.

    Raises:
        TypeError: `model` is no module or is sharded, or `step` returns no loss with a graph.
        ValueError: `step` does not call the model that it is given.

    Example:
        >>> assert check(model, lambda m, b: loss_fn(m(b[0]), b[1]), batch=(x, y))
    """
    variables = sys._getframe(1).f_globals
    model = wrap_snippet.as_called(model, variables)
    with Trials("check", model, step, None if batch is None else "batch") as trials:
        trials.enter_context(isolation.modules_kept(trials.module))  # a step may reach it too
        if batch is None:
            return _check_compiler(trials, None)
        if trials.settings.ddp is not None and not trials.is_compiled:
            report = Check([], False, None, None)
        else:
            report = _check_compiler(trials, batch)
        found = one_process.compare(trials, batch, variables)
        return replace(report, _one_process=found, _not_kept=sorted(trials.not_kept))


def _check_compiler(trials: Trials, batch: Any) -> Check:
    eager, _ = _run(trials, batch, False)

    def differences(compile: Any) -> tuple[list[Difference], dict[str, int] | None]:
        run, homes = _run(trials, batch, compile)
        by_name = zip(*trials.gathered(eager.compare(run)), strict=True)
        return [max(by_rank, key=lambda each: each.error) for by_rank in by_name], homes

    found, homes = differences(trials.settings.compile_options)
    repeatable = unsplit_ok = None
    if any(each.too_large for each in found):
        repeatable = not any(d.too_large for d in differences(False)[0])
    if repeatable:
        with dynamo.without_ddp_optimizer():
            unsplit_ok = not any(
                d.too_large for d in differences(trials.settings.compile_options)[0]
            )
    everyones = trials.gathered(homes)
    found = [replace(each, split=(everyones[0] or {}).get(each.name)) for each in found]
    return Check(found, {} not in everyones, repeatable, unsplit_ok, sorted(trials.not_kept))


def _run(trials: Trials, batch: Any, compile: Any) -> tuple[Run, dict[str, int] | None]:
    """One run on a new copy, and each parameter's split, where those can be seen."""
    ddp = trials.wrapped_copy(
        {"compile": compile, **trials.settings.switches, **trials.settings.caps}
    )
    given = [] if batch is None else [batches.copied(batch)]
    types = autocast_types(ddp) if compile is False else contextlib.nullcontext(set[torch.dtype]())
    trials.reseed()
    with stance(compile is not False), dynamo.with_eager_random(), types as kinds:  # for dropout
        run = Run.of(ddp, trials.run(ddp, *given), kinds)
    watched = model_records.of(ddp)
    if watched is None or compile is False or features.unavailable("splits"):
        return run, None
    return run, flows.homes(split_records.record(watched, None, compiled_outside=False))

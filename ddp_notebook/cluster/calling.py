"""`Cluster.call`: sends a function to the ranks, runs it as a cell, and brings back its value.

The function takes the notebook's variables that it uses along, as they are now. Of a rank's own it
sees those that the notebook lacks.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

from ddp_notebook.cluster import function_sources, item_labels, push_pull
from ddp_notebook.cluster.session import Session
from ddp_notebook.protocol import calls
from ddp_notebook.records.errors import ArgumentError, ClusterError, interruption
from ddp_notebook.records.functions import ARGUMENTS, FUNCTION, MODULES, RESULT, UNSENT_RESULT
from ddp_notebook.records.jobs import Cell
from ddp_notebook.records.transfers import Holdings, Manifest
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.serialization import definitions, errors, fingerprints
from ddp_notebook.serialization.packing import pack
from ddp_notebook.serialization.pickling import SerializationError
from ddp_notebook.serialization.scattered import ScatteredBytes
from ddp_notebook.views.output.areas import RunningArea
from ddp_notebook.views.words import listed

_SET_UP_HERE = (
    "it holds {}, which has taken the notebook's device and number of processes for its own. "
    "Make that within the function"
)
_UNFIT = {  # by package and class
    ("optuna", "InMemoryStorage"): (
        "it holds an Optuna study, which would learn nothing from its copies on the ranks. Call "
        "trial.suggest_... in the notebook, and pass the values"
    ),
    ("transformers", "TrainingArguments"): _SET_UP_HERE.format("TrainingArguments"),
    ("accelerate", "Accelerator"): _SET_UP_HERE.format("an Accelerator"),
    ("accelerate", "PartialState"): _SET_UP_HERE.format("Accelerate's PartialState"),
}


class _NotToBeCopied(Exception):
    """The reason why a value that could be pickled must stay in the notebook."""


def call(
    session: Session,
    label: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> Any:
    """Run the function on every rank, and return rank 0's value. Call it within a turn."""
    __tracebackhide__ = True
    ranks = range(len(session.plan.placement.devices))
    warn_of_lost_writes(function)
    send(session, {FUNCTION: function, ARGUMENTS: (args, kwargs)})
    run = item_labels.call_label(name_of(function), args, kwargs, session.item_labels)
    try:
        session.run(calls.Order(Cell("", label, function="call", run=run), "", ranks), now=False)
    except BaseException as failure:
        own = isinstance(failure, RankError) and _common_error(session, failure, len(ranks))
        session.connection.notify(calls.forget_call(False))
        if isinstance(own, Exception):
            raise own from failure.with_traceback(None)
        raise
    kept = f"The function has run. The ranks have its result in the variable {UNSENT_RESULT}."
    is_lost = True
    try:
        result, is_lost = push_pull.pull(session, [RESULT], 0)[RESULT], False
    except ArgumentError as error:
        raise ArgumentError(f"{error}\n{kept}") from None
    except KeyboardInterrupt:
        raise interruption(kept) from None
    finally:
        session.connection.notify(calls.forget_call(is_lost))
    return result


def send(session: Session, values: Mapping[str, Any]) -> tuple[Manifest, Holdings]:
    """Have every rank hold these for its next job. Also returns the classes that they all have."""
    theirs = Holdings(frozenset())

    def packed(holdings: Holdings) -> tuple[Manifest, ScatteredBytes]:
        nonlocal theirs
        theirs = Holdings(holdings.classes)
        settings = function_sources.ModuleSettings()

        def noted(value: Any) -> Any:
            settings.note(value)
            return refuse_unfit(value)

        try:
            # The settings come last, since pickling the values fills them in.
            return pack({**values, MODULES: settings.by_module}, theirs, noted)
        except SerializationError as error:
            culprit = _unpicklable_global(values[error.name], theirs)
            name = f"{culprit}, which {name_of(values[FUNCTION])} uses," if culprit else error.name
            raise ArgumentError(f"{unsendable(name, error)} Nothing was run.") from None

    ranks = range(len(session.plan.placement.devices))
    return push_pull.transfer(session, ranks, packed, done="run"), theirs


def unsendable(name: str, error: SerializationError) -> str:
    if isinstance(error.cause, _NotToBeCopied):
        return f"{name} cannot go to the ranks: {error.cause}."
    return f"{name} cannot be pickled ({error}). Make it within the function."


def refuse_unfit(value: Any) -> Any:
    """The value itself, unless a copy of it would silently be of no use."""
    for kind in type(value).__mro__:
        if why := _UNFIT.get((str(kind.__module__).partition(".")[0], kind.__name__)):
            raise _NotToBeCopied(why)
    return value


def warn_of_lost_writes(function: Any) -> None:
    if names := function_sources.filled_globals(function):
        RunningArea().warn(
            f"{name_of(function)} gets a copy of {listed(names)}, so what it puts there does not "
            "reach the notebook. Return it instead."
        )


def require_function(function: object, method: str) -> None:
    if not callable(function):
        raise ArgumentError(
            f"{method} takes a function, not {function!r:.60}. For one that a %%ddp cell has "
            f"defined, write cluster.{method}(lambda x: fit(x), ...)."
        )


def name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def own_holdings() -> Holdings:
    return Holdings(frozenset(fingerprints.own_classes()))


def _unpicklable_global(value: Any, theirs: Holdings, seen: frozenset[str] = frozenset()) -> str:
    """The name of a variable that keeps a function from being pickled, or nothing."""
    if not (definitions.from_cell(value) and hasattr(value, "__code__")):
        return ""
    used = dict.fromkeys(definitions.globals_used(value.__code__))
    for name in (each for each in used if each in value.__globals__ and each not in seen):
        try:
            pack({name: value.__globals__[name]}, theirs, refuse_unfit)
        except SerializationError:
            if inner := _unpicklable_global(value.__globals__[name], theirs, seen | {name}):
                return inner
            if not definitions.from_cell(value.__globals__[name]):
                return name
    return ""


def _common_error(session: Session, failure: RankError, world_size: int) -> Exception | None:
    """Rank 0's exception, if every rank has raised one of that class."""
    if failure.kind == "raised" and len(failure.culprits) == world_size:
        with contextlib.suppress(ClusterError):
            copies = session.call(calls.common_error(own_holdings()))
            return errors.loaded(copies) if copies else None
    return None

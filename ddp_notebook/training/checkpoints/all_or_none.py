"""Runs one stage of a save or a load on every rank, so that it fails on all or on none."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from ddp_notebook.views.words import alike, ranks_text

T = TypeVar("T")
_KINDS = (FileNotFoundError, FileExistsError, OSError, TypeError, ValueError, RuntimeError)


def on_every_rank(verb: str, stage: Callable[[], T], sequel: str) -> list[T]:
    """Each rank's result. If any raises, all raise its error, which `sequel` ends."""
    result = failure = None
    cause: BaseException | None = None
    try:
        result = stage()
    except Exception as error:
        failure, cause = _described(error), error
    answers: list[Any] = [(result, failure)] * dist.get_world_size()
    if len(answers) > 1:
        dist.all_gather_object(answers, answers[0])
    failures = {rank: each for rank, (_, each) in enumerate(answers) if each}
    for (kind, text), ranks in alike(failures).items():
        where = f" on {ranks_text(ranks)}" if len(ranks) < len(answers) else ""
        if cause and type(cause) in (*_KINDS[:-1], TimeoutError):  # ours, whose text says it all
            cause = cause.__cause__
        raise kind(f"{verb}{where}: {text} {sequel}") from cause
    return [each for each, _ in answers]


def _described(error: BaseException) -> tuple[type[Exception], str]:
    kind = next((each for each in _KINDS if isinstance(error, each)), RuntimeError)
    text = str(error) if isinstance(error, _KINDS) else f"{type(error).__name__}: {error}"
    return kind, f"{text.rstrip('.')}."

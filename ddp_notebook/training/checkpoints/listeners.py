"""Lets other features finish their changes to the training state before `save` reads it."""

from collections.abc import Callable

before_save: list[Callable[[], None]] = []


def announce_save() -> None:
    for listener in list(before_save):
        listener()

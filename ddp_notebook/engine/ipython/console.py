"""Replaces `input()` and `getpass()` on a rank, so that the notebook's input box answers them."""

import builtins
import contextlib
import getpass
import itertools
import os
import queue
import threading
from collections.abc import Iterator

from ddp_notebook._compat.patching import never_compile
from ddp_notebook.engine.runtime.nanny_link import nanny
from ddp_notebook.records.messages import Answer, Prompt


class Console:
    """Stand-ins for `input` and `getpass`. They ask one question at a time, within `watched`."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._answers: queue.Queue[Answer] = queue.Queue()
        self._turn = threading.Lock()
        self._watched_pid: int | None = None
        self.open_prompt: Prompt | None = None
        builtins.input = self._input
        getpass.getpass = self._getpass

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        outer, self._watched_pid = self._watched_pid, os.getpid()
        try:
            yield
        finally:
            self._watched_pid = outer
            if outer is None and self._turn.locked():  # a thread that the cell left behind
                self.answer(Answer(None, refusal="The cell has ended."))

    def answer(self, answer: Answer) -> None:
        self._answers.put(answer)

    def _input(self, prompt: object = "", /) -> str:
        return self._ask(str(prompt), secret=False)

    def _getpass(self, prompt: str = "Password: ", stream: object = None, **_: object) -> str:
        return self._ask(prompt, secret=True)

    @never_compile
    def _ask(self, text: str, *, secret: bool) -> str:
        if self._watched_pid != os.getpid():
            raise EOFError("A rank can ask for input only in its own process, during a cell.")
        with self._turn:
            try:
                prompt = self.open_prompt = Prompt(next(self._ids), text, secret)
                nanny.send(prompt)
                while (answer := self._answers.get()).id not in (prompt.id, None):
                    pass  # to a question that was interrupted
            finally:
                self.open_prompt = None
        if answer.refusal:
            raise EOFError(answer.refusal)
        return answer.text

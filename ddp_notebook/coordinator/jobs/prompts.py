"""Forwards the ranks' `input()` and `getpass()` calls to the user, one at a time."""

import builtins
import getpass
import math
import time
from collections.abc import Collection

from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.output.transcript import Transcript
from ddp_notebook.coordinator.rpc.keyboard import InterruptCount, raised_interrupts
from ddp_notebook.records import requests
from ddp_notebook.records.messages import Answer, Prompt

# After an answer, other ranks' prompts wait this long, so that debuggers do not interleave.
_TURN_SECONDS = 1.5


class Prompter:
    """The relay between one job's `input()` calls on the ranks and the notebook's input box."""

    def __init__(self, workers: WorkerGroup, transcript: Transcript) -> None:
        self._workers, self._transcript = workers, transcript
        self._turn = (-1, -math.inf)  # a rank, and until when

    def serve(self, busy: Collection[int], interrupts: InterruptCount, *, stopped: bool) -> float:
        """Answer one waiting prompt, or refuse it if `stopped`. Returns the seconds it took."""
        waiting = [rank for rank in busy if rank in self._workers.prompts]
        holder, until = self._turn
        began = time.monotonic()
        if holder in waiting:
            waiting = [holder]
        elif not waiting or (holder in busy and began < until and not stopped):
            return 0.0
        rank = min(waiting)
        if (prompt := self._workers.prompts.get(rank)) is None:  # another thread has refused it
            return 0.0
        try:
            refused = Answer(prompt.id, refusal="The cell was stopped.")
            answer = refused if stopped else self._ask(rank, prompt)
        except KeyboardInterrupt:
            interrupts.count += 1  # the prompt stays, to be refused once the cell has been stopped
        else:
            self._workers.prompts.pop(rank, None)
            self._workers.rpc.call_side([rank], requests.answer(answer))
        self._turn = rank, time.monotonic() + _TURN_SECONDS
        return time.monotonic() - began

    def _ask(self, rank: int, prompt: Prompt) -> Answer:
        self._workers.rpc.transcripts.break_off(self._transcript)
        ask = getpass.getpass if prompt.secret else builtins.input
        try:
            with raised_interrupts():
                return Answer(prompt.id, ask(f"[rank {rank}] {prompt.text}"))
        except EOFError:
            return Answer(prompt.id, refusal="The input has ended.")
        except (NotImplementedError, OSError):
            return Answer(prompt.id, refusal="This front end takes no input. Use a variable.")

"""Forwards the ranks' `input()` and `getpass()` calls to the user, one at a time."""

import math
import time
from collections.abc import Collection
from dataclasses import replace

from ddp_notebook.coordinator import callers
from ddp_notebook.coordinator.launch.worker_group import WorkerGroup
from ddp_notebook.coordinator.output.transcript import Transcript
from ddp_notebook.protocol.events import AskUser
from ddp_notebook.records import requests
from ddp_notebook.records.errors import InterruptCount
from ddp_notebook.records.messages import Answer, Prompt

# After an answer, other ranks' prompts wait this long, so that debuggers do not interleave.
_TURN_SECONDS = 1.5
_OUTPUT_SECONDS = 1.0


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
        refused = Answer(prompt.id, refusal="The cell was stopped.")
        answer = refused if stopped else self._ask(rank, prompt)
        if answer and answer.id is None:
            interrupts.count += 1  # the prompt stays, to be refused once the cell has been stopped
        elif answer:
            self._workers.prompts.pop(rank, None)
            self._workers.rpc.call_side([rank], requests.answer(replace(answer, id=prompt.id)))
        self._turn = rank, time.monotonic() + _TURN_SECONDS
        return time.monotonic() - began

    def _ask(self, rank: int, prompt: Prompt) -> Answer | None:
        """The user's answer. It has no id after an Interrupt, and is None with no kernel."""
        rpc, caller = self._workers.rpc, callers.current()
        if not (caller.client and caller.present):
            return None
        # What the other ranks have printed so far belongs above the box.
        rpc.call_nanny(rpc.living, requests.flush_output()).results_within(_OUTPUT_SECONDS)
        rpc.transcripts.break_off(self._transcript)
        text = f"[rank {rank}] {prompt.text}"
        question = caller.client.ask(lambda n: AskUser(caller.call.id, n, text, prompt.secret))
        while not (question.settled.wait(_OUTPUT_SECONDS) or rpc.closed):
            pass
        answer: Answer | None = question.value
        return answer

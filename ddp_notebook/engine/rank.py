"""One rank: its parts, and the handlers that the notebook may call."""

import asyncio
import contextlib
import inspect
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook.engine import side, tracebacks, variables
from ddp_notebook.engine.group import Group
from ddp_notebook.engine.interrupts import Interrupts
from ddp_notebook.engine.outlet import outlet
from ddp_notebook.engine.shell import RankShell
from ddp_notebook.records.errors import Refusal
from ddp_notebook.records.jobs import Cell, Outcome, Preamble
from ddp_notebook.records.launch import RankSpec
from ddp_notebook.records.messages import Reply, Request
from ddp_notebook.training import watching


class Rank:
    """Built before the engine, so that torch loads while the controller starts."""

    def __init__(self, spec: RankSpec) -> None:
        self._spec = spec
        self._group = Group(spec)
        self._interrupts = Interrupts()
        self.enlistment: Future[tuple[dict[str, Any], str]] = Future()
        watching.install()
        watching.before_forward.append(lambda _: self._interrupts.at_boundary())
        side.serve(
            spec,
            {
                "enlist": lambda info, folder: self.enlistment.set_result((info, folder)),
                "interrupt": self._interrupts.interrupt,
            },
        )

    def attach(self, shell: RankShell) -> None:
        """Take the engine's shell, and give it the names that every rank starts with."""
        spec = self._spec
        self._shell = shell
        shell.before_statement = self._interrupts.check
        shell.user_ns.update(
            {
                "rank": spec.rank,
                "local_rank": spec.local_rank,
                "world_size": spec.world_size,
                "device": self._group.device,
                "torch": torch,
                "dist": dist,
            }
        )
        self._interrupts.listen()
        self._variables = variables.Variables(shell)
        self._handlers: dict[str, Callable[..., Any]] = {
            "ping": lambda: None,
            "host_store": self._group.host_store,
            "join": self._group.join,
            "run": self._run,
            "splits": self._variables.splits,
        }

    async def handle(self, request: Request) -> None:
        """Answer a request on the main thread. The reply follows the output it made."""
        try:
            value = self._handlers[request.handler](**request.arguments)
            reply = Reply(request.id, await value if inspect.isawaitable(value) else value)
        except Refusal as refusal:
            reply = Reply(request.id, error=str(refusal))
        except BaseException as error:
            reply = Reply(request.id, error=tracebacks.describe(error).traceback)
        outlet.send(reply)

    async def _run(self, job: int, preamble: Preamble, cell: Cell) -> Outcome:
        self._catch_up(preamble)
        with self._interrupts.during(job):
            error = await self._shell.run_user_cell(cell)
        stopped = self._interrupts.was_interrupted(job) and isinstance(
            error, KeyboardInterrupt | asyncio.CancelledError
        )
        return Outcome(
            failure=tracebacks.describe(error) if error else None,
            stopped=stopped,
            epochs=self._variables.epochs(),
        )

    def _catch_up(self, preamble: Preamble) -> None:
        if preamble.cwd is not None:
            with contextlib.suppress(OSError):
                os.chdir(preamble.cwd)
        sys.path[:0] = [entry for entry in preamble.path if entry not in sys.path]
        self._variables.set_epochs(preamble.epochs)

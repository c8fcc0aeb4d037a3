"""An ipyparallel engine whose kernel has our shell, and takes our requests beside its own."""

import asyncio
import contextvars
import json
import os
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import ipyparallel.engine.app
from ipyparallel.engine.kernel import IPythonParallelKernel
from traitlets import Type

from ddp_notebook._compat import ipp_client

Attach = Callable[[Any, Callable[[bytes], object]], None]
Handle = Callable[[bytes], Coroutine[Any, Any, None]]


def run(
    info: dict[str, Any], name: str, folder: str, shell: type, attach: Attach, handle: Handle
) -> None:
    """Register with the controller as `name`, and serve until SIGTERM.

    `attach(shell, schedule)` is called once the shell exists. `handle` runs on the main thread for
    each payload from `DirectQueue.send`, and for each that any thread gives to `schedule`.
    """
    # One context for all cells: torch's config keeps its overrides in context variables.
    context = contextvars.copy_context()
    path, users_folder = list(sys.path), os.environ.get("IPYTHONDIR")

    def start(payload: bytes) -> "asyncio.Task[None]":
        return asyncio.create_task(handle(payload), context=context)

    async def receive(stream: object, ident: object, message: dict[str, Any]) -> None:
        await start(message["buffers"][0])

    class Kernel(IPythonParallelKernel):  # type: ignore[misc]
        shell_class = Type(shell)

        def start(self) -> Any:
            del os.environ["IPYTHONDIR"]
            os.environ.update({} if users_folder is None else {"IPYTHONDIR": users_folder})
            # Only a newer ipykernel sets these. Without them rich draws no progress bar.
            os.environ.update(FORCE_COLOR="1", CLICOLOR_FORCE="1")
            self.log.setLevel("CRITICAL")  # or it makes records that its handler drops
            loop = asyncio.get_running_loop()
            attach(self.shell, lambda payload: loop.call_soon_threadsafe(start, payload))
            self.shell_handlers[ipp_client.REQUEST_TYPE] = receive
            return super().start()

        def _publish_status(self, status: str, channel: str, parent: Any = None) -> None:
            """Nobody listens for "busy" and "idle" around our requests."""
            header = (parent or self.get_parent(channel)).get("header", {})
            if header.get("msg_type") != ipp_client.REQUEST_TYPE:
                super()._publish_status(status, channel, parent)

        def pre_handler_hook(self) -> None:
            """Leave the SIGINT handler alone, so that no Interrupt lands in the kernel's code."""

        def post_handler_hook(self) -> None:
            pass

    class Engine(ipyparallel.engine.app.IPEngine):  # type: ignore[misc]
        out_stream_factory = display_hook_factory = None  # the nanny reads stdout

        def _signal_stop(self, *_: object) -> None:
            self.loop.asyncio_loop.call_soon_threadsafe(sys.exit)

    # IPython makes ~/.ipython, whatever its options say, unless this is set while it starts.
    os.environ["IPYTHONDIR"] = folder
    ipp_client.retry_slowly()
    ipyparallel.engine.app.Kernel = Kernel
    engine = Engine.instance(connection_info_env=json.dumps(info), ident=name)
    options = [f"--profile-dir={os.path.join(folder, name)}", "--IPEngine.auto_create=True"]
    options += ["--log-level=CRITICAL", "--timeout=120", "--HistoryManager.enabled=False"]
    # Our own nanny reports a death, and also holds the output and Gloo's sockets.
    options += ["--IPEngine.enable_nanny=False", "--IPEngine.max_heartbeat_misses=0"]
    engine.initialize(options)
    sys.path[:] = path
    engine.start()

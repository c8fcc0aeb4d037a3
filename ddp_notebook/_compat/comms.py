"""Diverts the comms of a rank's kernel, over which ipywidgets talks to a front end."""

from collections.abc import Callable
from typing import Any

import ipykernel.comm.comm
from ipykernel.kernelbase import Kernel

# It gets a comm's target name and id, and a message's type, data and buffers.
Publish = Callable[[str, str, str, Any, Any], None]


def divert(publish: Publish) -> None:
    """Hand every message that a comm sends to `publish`, instead of to the kernel's socket."""

    def send(
        comm: Any, kind: str, data: Any = None, metadata: Any = None, buffers: Any = None, **_: Any
    ) -> None:
        comm.kernel = Kernel.instance()  # ipywidgets sends no update over a comm that has none
        publish(comm.target_name, comm.comm_id, kind, data, buffers)

    module: Any = ipykernel.comm.comm
    if hasattr(module, "BaseComm"):
        module.BaseComm.publish_msg = send
    else:  # ipykernel before 6.18, which does not use the comm package
        module.Comm._publish_msg = send


def deliver(comm_id: str, data: Any, buffers: list[memoryview]) -> None:
    """Give a front end's message to the comm with this id, if it is still open."""
    kernel: Any = Kernel.instance()
    if comm := kernel.comm_manager.comms.get(comm_id):
        comm.handle_msg({"content": {"data": data}, "buffers": buffers})

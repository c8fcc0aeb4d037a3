"""Has common calls wait for the device beforehand, where their own wait would stop other threads.

A stream that is stuck behind a collective moves again only when the side thread aborts that, and
the side thread needs the GIL. Saving the weights first also needs the driver's lock. Most of torch
waits without either. These are the common calls that do not.
"""

import io
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._compat import c10d, patches, patching, torch_nn
from ddp_notebook.engine.distributed.collectives import OperationTracker
from ddp_notebook.engine.runtime.device import Accelerator, bytes_of


def install(
    accelerator: Accelerator, tracker: OperationTracker, after_wait: Callable[[], None]
) -> None:
    """Wrap those calls. `after_wait` is called where an abort may have ended a wait."""
    kind, pid = accelerator.device.type, os.getpid()

    def await_stream() -> None:
        if threading.current_thread() is threading.main_thread():
            accelerator.note_stream().synchronize()
            after_wait()
        else:
            torch.accelerator.current_stream(accelerator.device.index).synchronize()

    @patches.storage_copy.wrap  # under storage.cpu(), deepcopy and torch.load
    def copy(original: Any, target: Any, source: Any, non_blocking: bool | None = None) -> Any:
        kinds = {getattr(each, "device", torch.device("meta")).type for each in (target, source)}
        plain = type(source) is torch.UntypedStorage and len(source) == len(target)
        if not plain or kinds not in ({kind}, {kind, "cpu"}):
            return original(target, source, non_blocking)
        if target.device.type == "cpu" and not non_blocking:
            await_stream()
        bytes_of(target).copy_(bytes_of(source), bool(non_blocking))
        return target

    @patches.tensor_download.wrap
    def download(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        parts = [tensor] if type(tensor) is torch.Tensor else torch_nn.plain_parts(tensor)
        if parts and parts[0].device == accelerator.device:
            await_stream()
        return original(tensor, *args, **kwargs)

    torch_nn.allow_on_lazy_parameters(torch.Tensor.cpu)

    def load_kernel(original: Any, kernel: Any) -> Any:
        # A peer may join an asynchronous operation only after what this rank does next.
        if kernel.module is None and not (accelerator.is_capturing() or tracker.calls.left_open()):
            accelerator.synchronize()
            after_wait()
        return original(kernel)

    patching.after_import("triton.compiler.compiler", lambda: patches.kernel_load.wrap(load_kernel))

    @patches.destroy_group.wrap  # it waits with a lock held that the abort needs
    def destroy(original: Any, group: Any = None) -> None:
        if group in list(c10d.live_groups())[1:] and c10d.is_streamed(group):
            accelerator.synchronize()
            after_wait()
        original(group)

    @patches.storage_pickling.wrap
    def write(original: Any, storage: Any, *args: Any, **kwargs: Any) -> Any:
        if storage.device.type == kind:
            await_stream()
        return original(storage, *args, **kwargs)

    # Before the file is opened: an abort must not leave garbage, or half a file, in its place.
    @patches.save.wrap
    def save(original: Any, *args: Any, **kwargs: Any) -> Any:
        in_memory = any(isinstance(each, io.BytesIO) for each in (*args[1:], *kwargs.values()))
        # A DataLoader's worker is a fork, which has a main thread too and may not touch the GPU.
        in_cell = os.getpid() == pid and threading.current_thread() is threading.main_thread()
        if in_cell and not in_memory:
            await_stream()
        return original(*args, **kwargs)

    @patches.empty_cache.wrap
    def empty_cache(original: Any) -> None:
        accelerator.release_cache()

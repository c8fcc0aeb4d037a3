"""`wrap` and `unwrap`: put a module under DDP and `torch.compile`, and take it out again."""

import os
import shutil
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import dynamo, features, torch_ddp, torch_nn
from ddp_notebook.training import model_records, process
from ddp_notebook.training.compile import buckets
from ddp_notebook.training.compile.capture import is_ours
from ddp_notebook.training.wrapper import forward_cache
from ddp_notebook.training.wrapper.wrapper_settings import WrapperSettings


class CompiledDDP(torch_ddp.CompilingDDP):
    """DDP that compiles the call to its module, and leaves the module itself as it is."""

    _compile_options: dict[str, Any]

    def _prepare(self) -> None:
        self._compiled = forward_cache.CompiledForward(self, self._compile_options)
        self._may_snap = False
        if not features.unavailable("alignment"):
            self._may_snap = self.static_graph or not self.find_unused_parameters

    def _after_forward(self) -> None:
        """Once the cuts are known, and before any backward, make the buckets end at them.

        This takes no collective. The reducer's one rebuild later spreads rank 0's layout.
        """
        if not (self._may_snap and torch.is_grad_enabled()):
            return
        self._may_snap = False
        if watched := model_records.of(self):
            calls, caps = watched.capture.calls, torch_ddp.bucket_caps(self)
            watched.snapped_caps = buckets.snapped_caps(calls, watched.parameters, caps)
            if watched.snapped_caps:
                watched.renew_reducer()
                torch_ddp.begin_forward(self)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_compiled"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare()


def wrap(
    model: torch.nn.Module,
    *,
    compile: bool | Mapping[str, Any] = True,
    keep_settings: bool = False,
    **ddp_kwargs: Any,
) -> DistributedDataParallel:
    """Move a module to this rank's device, wrap it in DDP and compile it through DDPOptimizer.

    Every rank must make the call. The result's `.module` is `model`, and its `state_dict` keys are
    those of plain DDP. Wrapping a model again replaces the earlier wrapper.

    Args:
        model: The module.
        compile: True, False, or a dict of `torch.compile`'s arguments.
        keep_settings: Keep the earlier wrapper's compile options, DDP keywords, group and hooks,
            except for those given here.
        ddp_kwargs: `DistributedDataParallel`'s keywords, such as `bucket_cap_mb`.

    Raises:
        TypeError: `model` is not a module, or `compile` is of another type.
        RuntimeError: Inductor needs a C or C++ compiler, and none is installed.

    Example:
        >>> model = wrap(Net(), compile={"backend": "aot_eager"}, bucket_cap_mb=5)
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"wrap needs a torch.nn.Module, such as Net(), and got {model!r:.80}.")
    if not isinstance(compile, bool | Mapping):
        raise TypeError(
            f"compile={compile!r}: give True, False or a dict of torch.compile's arguments, "
            "such as {'backend': 'aot_eager'}."
        )
    kept = WrapperSettings.of(model) if keep_settings else WrapperSettings(None, {})
    model = unwrap(model)
    device = process.local_device()
    options = dict(compile) if isinstance(compile, Mapping) else kept.compile_options
    own_caps = ddp_kwargs.keys() & {"bucket_cap_mb", "bucket_cap_mb_list"}
    switches = kept.switches
    if ddp_kwargs.keys() & torch_ddp.BUFFER_KEYWORDS:
        switches = {k: v for k, v in switches.items() if k not in torch_ddp.BUFFER_KEYWORDS}
    ddp_kwargs = {**switches, **({} if own_caps else kept.caps), **ddp_kwargs}
    if kept.group and "device_mesh" not in ddp_kwargs:
        ddp_kwargs.setdefault("process_group", kept.group)
    if compile is not False:
        # This refuses bad options before anything has changed.
        torch.compile(forward_cache.forward, **options)
        if options.get("backend", "inductor") == "inductor" and not options.get("disable"):
            _require_compiler(device)

    model_records.install()
    process.ensure_group()
    earlier = [each for each in model_records.live() if unwrap(each.ddp) is model]
    wrappers = [each.ddp for each in earlier]  # alive until their hooks are off
    model.to(device)
    if device.type != "cpu":
        ddp_kwargs.setdefault("device_ids", [device.index])
    if compile is False:
        ddp = DistributedDataParallel(model, **ddp_kwargs)
    elif lack := features.unavailable("forward"):
        warnings.warn(lack, stacklevel=2)
        model.compile(**options)
        ddp = DistributedDataParallel(model, **ddp_kwargs)
    else:
        ddp = CompiledDDP(model, **ddp_kwargs)
        ddp._compile_options = options
        ddp._prepare()
    if lost := kept.give_hooks(ddp, trial=False):
        warnings.warn(f"wrap could not keep {'; '.join(lost)}. Give it again.", stacklevel=2)
    for each, wrapper in zip(earlier, wrappers, strict=True):
        torch_ddp.detach_reducer(wrapper)
        each.replaced = True
    resized = wrappers and torch_ddp.bucket_caps(wrappers[-1]) != torch_ddp.bucket_caps(ddp)
    if resized and is_ours(ddp) and (watched := model_records.of(ddp)):
        watched.capture.announce()
    return ddp


def unwrap(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside `model`'s layers of DDP and `torch.compile`: `unwrap(model).generate()`."""
    model = torch_nn.uncompiled(model)
    return unwrap(model.module) if isinstance(model, DistributedDataParallel) else model


def _require_compiler(device: torch.device) -> None:
    if device.type == "cpu":
        missing, needed = dynamo.missing_cpp_compiler(), "a C++ compiler"
    else:  # Triton builds its launcher in C
        found = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        missing, needed = not found, "a C compiler"
    if missing:
        raise RuntimeError(
            f"Inductor needs {needed}, and none was found. Install one (apt install g++, or "
            "xcode-select --install). To go on without, use "
            "wrap(model, compile={'backend': 'aot_eager'}), which splits the graph the same way, "
            "or wrap(model, compile=False)."
        )

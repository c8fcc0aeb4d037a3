"""`wrap` and `unwrap`: put a module under DDP and `torch.compile`, and take it out again."""

import functools
import inspect
import itertools
import os
import shutil
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import dynamo, features, torch_ddp, torch_nn
from ddp_notebook.training import alignment, process, watching
from ddp_notebook.training.wrapper_settings import WrapperSettings

_serial = itertools.count(1)
_backends: dict[tuple[int, tuple[int, ...]], Callable[..., Any]] = {}


def _forward(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return model(*args, **kwargs)


class CompiledDDP(torch_ddp.CompilingDDP):
    """DDP that compiles the call to its module, and leaves the module itself as it is."""

    _compile_options: dict[str, Any]

    def _prepare(self) -> None:
        # Dynamo caches by code object and does not guard on DDP's settings. A code object for
        # each wrapper keeps it from reusing another's splits, or counting its recompiles.
        name = f"wrapped_forward_{next(_serial)}"
        code = _forward.__code__.replace(co_name=name, co_qualname=name)
        options = _apart_from_others(self._compile_options, torch_ddp.bucket_caps(self))
        self._compiled = torch.compile(types.FunctionType(code, globals()), **options)
        self._may_snap = False
        if not features.unavailable("alignment"):
            self._may_snap = self.static_graph or not self.find_unused_parameters
            alignment.install()

    def _after_forward(self) -> None:
        """Once the cuts are known, and before any backward, make the buckets end at them.

        This takes no collective. The reducer's one rebuild later spreads rank 0's layout.
        """
        if not (self._may_snap and torch.is_grad_enabled()):
            return
        self._may_snap = False
        if watched := watching.of(self):
            calls, caps = watched.capture.calls, torch_ddp.bucket_caps(self)
            watched.snapped_caps = alignment.snapped_caps(calls, watched.parameters, caps)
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


def _apart_from_others(options: Mapping[str, Any], caps: tuple[int, ...]) -> dict[str, Any]:
    """Options that keep the frames after a graph break, too, from reusing another's splits."""
    accepted = inspect.signature(torch.compile).parameters
    inductor = options.get("backend", "inductor") == "inductor"
    # Even an isolated compile takes what a plain one has cached, unless the backends differ.
    # Inductor's differ by name. Any other backend would be handed the name as an argument.
    own: dict[str, Any] = {"isolate_recompiles": True}
    own |= {"name": f"ddp_notebook {caps}"} if inductor else {}
    own = {**{key: value for key, value in own.items() if key in accepted}, **options}
    if not inductor:
        backend = dynamo.find_backend(own["backend"])
        own["backend"] = functools.partial(backend)
        if "isolate_recompiles" not in own:  # each new backend would count as one of 8 recompiles
            own["backend"] = _backends.setdefault((id(backend), caps), own["backend"])
    return own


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
    ddp_kwargs = {**kept.switches, **({} if own_caps else kept.caps), **ddp_kwargs}
    if kept.group and "device_mesh" not in ddp_kwargs:
        ddp_kwargs.setdefault("process_group", kept.group)
    if compile is not False:
        torch.compile(_forward, **options)  # refuses bad options before anything has changed
        if options.get("backend", "inductor") == "inductor" and not options.get("disable"):
            _require_compiler(device)

    watching.install()
    process.ensure_group()
    earlier = [each for each in watching.live() if unwrap(each.ddp) is model]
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

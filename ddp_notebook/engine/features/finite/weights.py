"""Looks for non-finite values in the weights that a job has trained, once it has ended."""

import torch

from ddp_notebook._compat import torch_nn
from ddp_notebook.engine.ipython.variables import Variables
from ddp_notebook.engine.recovery.progress import ProgressTracker
from ddp_notebook.training import model_records
from ddp_notebook.training.model_records import optimized
from ddp_notebook.training.wrapping import unwrap


def nonfinite(progress: ProgressTracker, variables: Variables) -> list[str]:
    """The name of the first such parameter of each model that has one."""
    trained = [p for watched in progress.touched() for p in watched.parameters]
    trained += [p for optimizer in progress.clock.stepped() for p in optimized(optimizer)]
    bad = [p for p in {id(p): p for p in trained}.values() if not is_finite(p)]
    if not bad:
        return []
    names, by_model = parameter_names(variables), dict[str, str]()
    for parameter in bad:
        model, name = names.get(
            id(parameter), ("", f"a parameter of shape {list(parameter.shape)}")
        )
        by_model.setdefault(model, f"{name} of {model}" if model else name)
    return list(by_model.values())


def is_finite(tensor: torch.Tensor) -> bool:
    """This waits for the device. Unlike `isfinite`, it makes no tensor of the same size."""
    local = torch_nn.local_part(tensor.detach())
    local = torch.view_as_real(local.resolve_conj()) if local.is_complex() else local
    if not (local.is_floating_point() and local.numel()) or local.is_meta:
        return True
    return bool(torch.stack(local.aminmax()).isfinite().all())


def parameter_names(variables: Variables) -> dict[int, tuple[str, str]]:
    """By its id, each parameter's model and its name in it. A lone tensor has only a name."""
    models: list[tuple[str, torch.nn.Module]]
    models = [(variables.name_of(w) or "", w.ddp) for w in model_records.live()]
    models += [(p, m) for p, m in variables.trainers().items() if isinstance(m, torch.nn.Module)]
    found: dict[int, tuple[str, str]] = {}
    for path, model in models:
        for name, parameter in unwrap(model).named_parameters():
            found.setdefault(id(parameter), (path, torch_nn.plain_name(name)))
    for name, value in variables.public().items():
        if issubclass(type(value), torch.Tensor):
            found.setdefault(id(value), ("", name))
    return found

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
    if progress.lost:  # the report calls them suspect, and `--finite` would find no cause
        return []
    trained = [p for watched in progress.touched() for p in watched.parameters]
    trained += [p for optimizer in progress.clock.stepped() for p in optimized(optimizer)]
    bad = [p for p in {id(p): p for p in trained}.values() if not is_finite(p)]
    return named(bad, variables) if bad else []


def named(bad: list[torch.Tensor], variables: Variables) -> list[str]:
    """The name of the first of these parameters or buffers in each model."""
    names, by_model = parameter_names(variables), dict[str, str]()
    for parameter in bad:
        model, name = names.get(
            id(parameter), ("", f"a parameter of shape {list(parameter.shape)}")
        )
        by_model.setdefault(model, f"{name} of {model}" if model else name)
    return list(by_model.values())


def is_finite(tensor: torch.Tensor) -> bool:
    return bool(_ends(tensor).isfinite().all())


def has_nan(tensor: torch.Tensor) -> bool:
    return bool(_ends(tensor).isnan().any())


def _ends(tensor: torch.Tensor) -> torch.Tensor:
    """Its least and greatest values. Unlike `isfinite`, this makes no tensor of the same size."""
    local = torch_nn.local_part(tensor.detach())
    local = torch.view_as_real(local.resolve_conj()) if local.is_complex() else local
    local = local.to_sparse_coo().coalesce().values() if local.layout != torch.strided else local
    # float8 has no such kernel.
    if not (local.is_floating_point() and local.numel() and local.itemsize > 1) or local.is_meta:
        return torch.zeros((), device="cpu")
    return torch.stack(local.aminmax())


def parameter_names(variables: Variables) -> dict[int, tuple[str, str]]:
    """By its id, each parameter's or buffer's model and name. A lone tensor has only a name."""
    models: list[tuple[str, torch.nn.Module]]
    models = [(variables.name_of(w) or "", w.ddp) for w in model_records.live()]
    models += [(p, m) for p, m in variables.trainers().items() if isinstance(m, torch.nn.Module)]
    found: dict[int, tuple[str, str]] = {}
    for path, model in models:
        for name, tensor in (*unwrap(model).named_parameters(), *unwrap(model).named_buffers()):
            found.setdefault(id(tensor), (path, torch_nn.plain_name(name)))
    for name, value in variables.public().items():
        if issubclass(type(value), torch.Tensor):
            found.setdefault(id(value), ("", name))
    return found

"""The objects that one call of `save` or `load` was given."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ddp_notebook._compat import torch_nn
from ddp_notebook.training import search, user_code
from ddp_notebook.training.state.containers import ContainerHandler
from ddp_notebook.training.state.handler import StateHandler
from ddp_notebook.training.state.loaders import LoaderHandler
from ddp_notebook.training.state.modules import ModuleHandler
from ddp_notebook.training.state.tracking import handler_for


def handler_of(value: Any, name: str = "") -> StateHandler:
    """As `handler_for`. An instance of the user's own class counts as a namespace."""
    handler, bases = handler_for(value, name), type(value).__mro__[:-1]
    own = type(value).__dictoffset__ and all(map(user_code.is_users_class, bases))
    return ContainerHandler(value, name) if own and type(handler) is StateHandler else handler


class GivenObjects:
    """Their handlers, and the names of their models' parameters.

    Raises TypeError for a loader that does not know its position.
    """

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.handlers = [handler_of(value, name) for name, value in objects.items()]
        self.models = [each for each in self.handlers if isinstance(each, ModuleHandler)]
        named = self.models if any(each.optimizer is not None for each in self.handlers) else []
        self.names = {k: name for each in named for k, name in each.parameter_names().items()}
        for each in self.handlers:
            if isinstance(each, LoaderHandler) and not each.has_position:
                raise TypeError(
                    f"{each.name} is a {type(each.value).__name__}, which does not know where it "
                    "is in a pass. Make it with ddp_notebook.loader(dataset, ...), or leave it out."
                )

    def require_plain_values(self) -> None:
        """Raise TypeError if a plain value holds a model, an optimizer, a scheduler or a loader."""
        plain = {each.name: each.value for each in self.handlers if each.stored_as == "value"}
        for path, held in search.walk(plain):
            weights = issubclass(type(held), torch.nn.Module) and torch_nn.parameters_in(held)
            if weights or issubclass(type(held), Optimizer | LRScheduler | DataLoader):
                raise TypeError(
                    f"{path} ({type(held).__name__}) would come back as a copy that is "
                    "tied to nothing. Give it a name of its own, as in save(path, opt0=opts[0])."
                )

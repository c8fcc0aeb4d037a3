"""The interface of a feature that acts at each step of training."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ddp_notebook.training.data.passes import Pass
from ddp_notebook.training.model_records import Model


class StepListener:
    """A receiver of the events of a training loop. Override only those that you need.

    `StepHooks` calls them on the thread that trains, and Dynamo compiles none of them. What one
    raises is raised in the user's code, and the listeners after it miss that event. Of the
    `around_` methods, the first listener's is the innermost.
    """

    def on_batch(self, record: Pass) -> None:
        """The user has asked one of our loaders for the next batch of this pass."""

    def around_data(self, fetch: Callable[[Any], Any], iterator: Any) -> Any:
        """Return ``fetch(iterator)``, which is any DataLoader's next batch."""
        return fetch(iterator)

    def on_forward(self, model: Model) -> None:
        """A DDP or FSDP model is about to run, with or without gradients."""

    def around_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Return ``backward(*args, **kwargs)``, which runs autograd's engine."""
        return backward(*args, **kwargs)

    def before_optimizer(self, optimizer: Optimizer, has_closure: bool) -> None:
        """An optimizer's step is about to begin."""

    def after_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer's step has ended."""

    def on_step_end(self) -> None:
        """That step has ended an iteration of the main thread's loop."""

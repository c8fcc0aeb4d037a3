"""Notes the error that ends a backward, which the user's loop may catch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ddp_notebook import limits
from ddp_notebook.training import model_records
from ddp_notebook.training.steps.listener import StepListener


@dataclass(eq=False)
class FailedBackwards(StepListener):
    """A listener that sets `backward_error` on the records of the DDP models.

    DDP complains only in the next forward, and then blames unused parameters. `on_end` is given
    the error's class too, or nothing after a backward that succeeds.
    """

    on_end: Callable[[str], None]

    def around_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            result = backward(*args, **kwargs)
        except Exception as error:
            if "ready only once" in str(error):  # DDP's own complaint is no cause
                raise
            name = "OutOfMemoryError" if limits.is_out_of_memory(error) else type(error).__name__
            for record in model_records.live():
                record.backward_error = name
            self.on_end(name)
            raise
        self.on_end("")
        return result

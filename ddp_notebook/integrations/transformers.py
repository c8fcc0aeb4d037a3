"""The callback for Hugging Face's Trainer, and for those that build on it, such as TRL's."""

import re
from typing import Any

from transformers import TrainerCallback

from ddp_notebook.integrations.forwarding import MetricForwarder

_COUNT_OR_TIMING = re.compile(
    r"epoch|step|(.*_)?(runtime|per_second|num_tokens|num_input_tokens_seen)"
    r"|.*_(model_preparation|jit_compilation)_time"
)


class TransformersCallback(TrainerCallback):  # type: ignore[misc]
    """Charts what a Trainer logs at its `global_step`, apart from counts and timings.

    Trainer logs every `logging_steps`, and has averaged the loss over the ranks.

    Args:
        run: A name for this training's lines on the chart, as in `log`.

    Example:
        >>> Trainer(model, args, train_dataset=data, callbacks=[TransformersCallback()])
    """

    def __init__(self, *, run: str | None = None) -> None:
        self._forwarder = MetricForwarder(run)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs and "total_flos" not in logs:  # which comes with the totals at the end
            kept = {k: v for k, v in logs.items() if not _COUNT_OR_TIMING.fullmatch(str(k))}
            self._forwarder.send(kept, state.global_step)

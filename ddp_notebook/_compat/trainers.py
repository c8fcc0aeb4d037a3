"""What we need from inside Hugging Face's and Lightning's Trainers. It imports neither."""

import functools
from types import FrameType
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import patches, patching, torch_nn

_TRANSFORMERS = "transformers.trainer"
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


@functools.cache
def keep_ddp_after_evaluation() -> None:
    """Have Hugging Face's Trainer wrap a model in DDP even if it was evaluated first.

    `evaluate` and `predict` prepare the model without DDP. From Accelerate 1.14 that marks it as
    prepared, and with `torch_compile` every version takes it for wrapped. `train` then skips DDP.
    """
    patching.after_import(_TRANSFORMERS, lambda: patches.trainer_train.wrap(_train))


def _train(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _distribution(trainer).startswith("MULTI_") and not _has_ddp(trainer):
        model = trainer.model
        if not any(map(torch_nn.is_dtensor, model.parameters())):
            trainer.model_wrapped = model
            for each in (model, torch_nn.uncompiled(model)):
                vars(each).pop("_is_accelerate_prepared", None)
    return original(trainer, *args, **kwargs)


def training_alone(frame: FrameType | None) -> str:
    """ "transformers" or "lightning" if this frame is inside a Trainer that uses no other rank."""
    while frame:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == _TRANSFORMERS and function == "train":
            trainer = frame.f_locals["self"]
            is_sharded = not _distribution(trainer).startswith(("NO", "MULTI_"))
            return "" if is_sharded or _has_ddp(trainer) else "transformers"
        if module in _LIGHTNING and function == "fit":
            return "lightning" if frame.f_locals["self"].world_size == 1 else ""
        frame = frame.f_back
    return ""


def _distribution(trainer: Any) -> str:
    return str(trainer.accelerator.distributed_type.value)


def _has_ddp(trainer: Any) -> bool:
    modules = torch_nn.submodules([trainer.model_wrapped])
    return any(isinstance(each, DistributedDataParallel) for each in modules)

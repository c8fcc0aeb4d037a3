"""Follows the notebook's environment variables after the start."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from ddp_notebook._compat import environ
from ddp_notebook.config.environment import READ_AT_EXEC, torchrun_variables
from ddp_notebook.config.placement import VISIBILITY
from ddp_notebook.records.launch import Settings
from ddp_notebook.views.words import listed

_OWN_TO_A_RANK = [*torchrun_variables(0, [range(1)], "", ""), "MASTER_PORT", "DDP_NOTEBOOK_*"]
_DEVICES = ["CUDA_DEVICE_ORDER", *(name for names in VISIBILITY.values() for name in names)]
# A group that is formed again would read these, and recovery depends on the start's values.
_OF_GROUPS = ["TORCH_NCCL_*", "TORCH_FR_*", "*_SOCKET_IFNAME"]
_OF_GROUPS += ["NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT"]
_READ_AT_START = [*_OF_GROUPS, *(f"{prefix}*" for prefix in READ_AT_EXEC)]
_READ_AT_START += ["OMP_*", "*_NUM_THREADS", "NCCL_*", "GLOO_*", "PYTORCH_*ALLOC_CONF"]
_READ_AT_START += ["CUDA_LAUNCH_BLOCKING", "CUBLAS_WORKSPACE_CONFIG", "TORCH_LOGS*"]
_READ_AT_START += ["TORCH_DISTRIBUTED_DEBUG", "TORCH_CPP_LOG_LEVEL", "TORCH_SHOW_CPP_STACKTRACES"]
_READ_AT_START += ["TORCHDYNAMO_*", "TORCH_COMPILE_*", "TORCHINDUCTOR_*"]
# Libraries set these as they are imported, so they are not worth a note.
_SET_BY_IMPORTS = ["KMP_*", "TORCHINDUCTOR_CACHE_DIR", "TRITON_*", "TF_*", "TF2_*", "TPU_*", "QT_*"]
_SET_BY_IMPORTS += ["CUDA_MODULE_LOADING", "PYDEVD_*", "_*"]
_WITHHELD = [*_OWN_TO_A_RANK, *_DEVICES, *_OF_GROUPS, "MPLBACKEND"]

Changes = dict[str, str | None]  # None removes a variable


class EnvironmentChanges:
    """A record of the environment that the ranks were sent. Other hosts' ranks are sent none."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._remote = settings, bool(settings.launcher)
        self._at_start = self._noted = self._sent = environ.snapshot()

    def forget_sent(self) -> None:
        self._sent = self._at_start

    def unsent(self) -> Changes:
        """What has changed since the last call. So a rank's own changes last."""
        before, now = self._sent, environ.snapshot()
        self._sent = now
        return {name: now.get(name) for name in self._followed(_changed(before, now))}

    def since_start(self) -> list[str]:
        """The variables that the user has set since the start, and the ranks have been sent."""
        names = self._followed(_changed(self._at_start, self._noted))
        return [n for n in names if n in self._noted and not _among(n, _SET_BY_IMPORTS)]

    def notes(self) -> Iterator[str]:
        """A line for each kind of change since the last call that will not act on the ranks."""
        before, self._noted = self._noted, environ.snapshot()
        kinds: dict[str, list[str]] = {}
        for name in _changed(before, self._noted):
            if not _among(name, _SET_BY_IMPORTS) and (why := self._why_not(name)):
                kinds.setdefault(why, []).append(name)
        return (f"{listed(names)} changed in the notebook. {why}" for why, names in kinds.items())

    def _followed(self, names: Iterable[str]) -> list[str]:
        return [] if self._remote else list(filter(is_followed, names))

    def _why_not(self, name: str) -> str:
        if _among(name, _OWN_TO_A_RANK):
            return "Each rank keeps its own value."
        lost = "The ranks' variables will be lost."
        if _among(name, _DEVICES):
            return (
                f"The ranks keep their devices. To choose others: %ddp restart --gpus 0,1. {lost}"
            )
        if _among(name, _READ_AT_START):
            flag = f" --env {name}=VALUE" * (self._remote or name in self._settings.env)
            return (
                f"The ranks read that only at start-up. To apply it, run %ddp restart{flag}. {lost}"
            )
        if self._remote:
            return (
                "Ranks on other hosts do not follow that. Use %env in a %%ddp cell to set theirs."
            )
        return ""


def is_followed(name: str) -> bool:
    """Whether this machine's ranks have the notebook's value of a variable."""
    return not _among(name, _WITHHELD)


def _changed(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [] if before is now else sorted({name for name, _ in before.items() ^ now.items()})


def _among(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)

"""Which device each rank gets, and which backend joins them. Pure functions."""

from collections.abc import Mapping

from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.launch import Hardware, Placement, Settings

CPU_RANKS = 2

# The variables that hide devices, in order of precedence. ROCm builds call their GPUs "cuda".
VISIBILITY = {"cuda": ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "xpu": ("ZE_AFFINITY_MASK",)}


def place(settings: Settings, hardware: Hardware, environ: Mapping[str, str]) -> Placement:
    """Place the ranks, or say why these settings do not fit this machine."""
    kind = _device_type(settings, hardware)
    if kind == "cpu":
        if settings.gpus is not None:
            why = "--device cpu was given" if settings.device else _why_cpu(settings, hardware)
            raise ArgumentError(f"--gpus {_listed(settings.gpus)}: {why}. Use -n for CPU ranks.")
        backend, reason = _backend(settings, hardware, "cpu", shared=False)
        reason = reason or _why_cpu(settings, hardware)
        return Placement(("cpu",) * (settings.n or CPU_RANKS), backend, reason)

    picks = _chosen_gpus(settings, hardware)
    n = settings.n or len(picks)
    indices = [picks[rank % len(picks)] for rank in range(n)]
    env = {}
    if settings.gpus is not None and kind in VISIBILITY:
        # Every rank sees the same narrowed list, so that LOCAL_RANK is a device index.
        names = VISIBILITY[kind]
        variable = next((name for name in names if environ.get(name)), names[-1])
        entries = environ[variable].split(",") if environ.get(variable) else None
        kept = list(dict.fromkeys(picks))
        env[variable] = ",".join(entries[i].strip() if entries else str(i) for i in kept)
        indices = [kept.index(index) for index in indices]
    backend, reason = _backend(settings, hardware, kind, shared=len(set(indices)) < n)
    reason = reason or f"torch's default for {kind}"
    return Placement(tuple(f"{kind}:{index}" for index in indices), backend, reason, env)


def _device_type(settings: Settings, hardware: Hardware) -> str:
    usable = hardware.accelerator if hardware.accelerator != "mps" else None
    if settings.device is None:
        return usable or "cpu"
    if settings.device in ("cpu", usable):
        return settings.device
    if settings.device == hardware.accelerator:
        raise ArgumentError("--device mps: torch has no collectives for MPS. Use --device cpu.")
    choices = f"cpu or {usable}" if usable else "cpu"
    raise ArgumentError(
        f"--device {settings.device}: torch finds no such type here. Use {choices}."
    )


def _why_cpu(settings: Settings, hardware: Hardware) -> str:
    if settings.device:
        return "CPU ranks were asked for"
    if hardware.accelerator == "mps":
        return "torch has no collectives for Apple's GPU"
    if hardware.built_for:
        return f"torch is built for {hardware.built_for}, but no such device is visible"
    return "no GPU was found"


def _chosen_gpus(settings: Settings, hardware: Hardware) -> tuple[int, ...]:
    if settings.gpus is None:
        return tuple(range(hardware.count))
    for index in settings.gpus:
        if not 0 <= index < hardware.count:
            raise ArgumentError(
                f"--gpus: there is no GPU {index}. Count within the {hardware.count} visible, "
                f"from 0 to {hardware.count - 1}."
            )
    if settings.n is not None and settings.n < len(settings.gpus):
        raise ArgumentError(
            f"-n {settings.n} is too few for --gpus {_listed(settings.gpus)}. Leave -n out."
        )
    return settings.gpus


def _backend(
    settings: Settings, hardware: Hardware, kind: str, *, shared: bool
) -> tuple[str, str | None]:
    """The backend, and the reason if it is not simply the device's default."""
    if settings.backend is not None:
        # "cpu:gloo,cuda:nccl" names one backend for each device type.
        names = [part.rpartition(":")[2] for part in settings.backend.split(",")]
        for name in names:
            if ("nccl" if name.startswith("nccl") else name) not in hardware.backends:
                raise ArgumentError(
                    f"--backend {name}: this torch has only {', '.join(hardware.backends)}."
                )
        if "nccl" in settings.backend and (shared or kind != "cuda"):
            raise ArgumentError(
                "--backend nccl needs one CUDA GPU for each rank. Leave --backend out to use gloo."
            )
        return settings.backend, "asked for with --backend"

    default = hardware.default_backends.get(kind)
    if default is None:
        raise ArgumentError(
            f"torch knows no backend for {kind} devices. Name one with --backend, "
            "or use --device cpu."
        )
    if shared and default != "gloo":
        return "gloo", f"ranks share a GPU, which {default} does not allow"
    if default not in hardware.backends:
        raise ArgumentError(
            f"This build of torch lacks {default}, the backend for {kind}. "
            f"Choose from {', '.join(hardware.backends)} with --backend."
        )
    return default, None


def _listed(gpus: tuple[int, ...]) -> str:
    return ",".join(map(str, gpus))

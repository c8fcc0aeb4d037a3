"""What NCCL does when a collective fails, and what to try when the first one hangs."""

from collections.abc import Mapping

from ddp_notebook.records.errors import ArgumentError

_ASYNC = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_BLOCKING = "TORCH_NCCL_BLOCKING_WAIT"

_MODES = {
    "recover": {
        _ASYNC: "0",  # we abort; the watchdog must neither abort nor end the process
        _BLOCKING: "0",
        "TORCH_NCCL_ENABLE_MONITORING": "0",  # the heartbeat monitor would end it too
        "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",  # and so would a CUDA error in the watchdog
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # we read the recorder ourselves
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",  # the watchdog sleeps four times this
    },
    "crash": {_ASYNC: "1", _BLOCKING: "0"},
    "block": {_ASYNC: "0", _BLOCKING: "1"},
}
_MEANINGS = {
    "recover": "stuck collectives are aborted and the ranks live on",
    "crash": "torch's watchdog ends a rank whose collective fails or times out",
    "block": "waits block, and raise when they time out",
}


def configure(
    asked: str | None, inherited: Mapping[str, str]
) -> tuple[str, dict[str, str], list[str]]:
    """The mode in force, the environment for it, and what the user must be told.

    `--nccl-errors` wins over the environment. Without it, the environment chooses the mode and is
    left as it is.
    """
    env = dict(inherited)
    given = {name: found for name in (_ASYNC, _BLOCKING) if (found := _users_value(name, env))}
    handling = given.get(_ASYNC, ("", "0"))[1]
    if handling not in ("0", "1", "2", "3"):
        raise ArgumentError(f"{given[_ASYNC][0]}={handling}: torch takes 0, 1, 2 or 3. Unset it.")

    if _is_on(given.get(_BLOCKING, ("", "0"))[1]):
        implied, cause = "block", given[_BLOCKING]
    elif handling in ("1", "3"):
        implied, cause = "crash", given[_ASYNC]
    else:
        implied, cause = "recover", None
    mode = asked or implied
    chosen_by = f", because {'='.join(cause)} is set" if cause and not asked else ""
    notes = [f"NCCL errors: {mode} ({_MEANINGS[mode]}){chosen_by}."]

    wanted = dict(_MODES[mode])
    if mode == "recover" and (
        env.get("TORCH_DISTRIBUTED_DEBUG", "").upper() == "DETAIL"
        or _is_on(env.get("TORCH_NCCL_DESYNC_DEBUG", "0"))
    ):
        wanted[_ASYNC] = "2"  # torch would turn 0 into 3, which ends the process
    for name, value in wanted.items():
        users = _users_value(name, env)
        if users is None or users[1] == value:
            env[name] = value
        elif asked and (asked != implied or name not in given):
            env.pop(users[0])
            env[name] = value
            notes.append(
                f"{'='.join(users)} became {value} on the ranks, for --nccl-errors {mode}."
            )
        elif users != cause:
            notes.append(f"{'='.join(users)} is kept, though {mode} would set {value}.")
    return mode, env, notes


def hang_advice(flags: str, backend: str, hosts: int) -> str:
    """The usual causes of a first collective that hangs, each with the line to retry with."""
    family = "NCCL" if "nccl" in backend else "GLOO"
    causes = {}
    if hosts > 1:
        causes["The hosts cannot reach each other on the interface chosen"] = (
            f"{family}_SOCKET_IFNAME=eth0"
        )
    if family == "NCCL":
        causes |= {
            "ACS or the IOMMU blocks copies between GPUs, as in many VMs": "NCCL_P2P_DISABLE=1",
            "/dev/shm is too small, as in a default container": "NCCL_SHM_DISABLE=1",
            "InfiniBand is present, but not working": "NCCL_IB_DISABLE=1",
            "Something else, which NCCL's log will show": "NCCL_DEBUG=INFO",
        }
    else:
        causes["Something else, which torch's log will show"] = "TORCH_CPP_LOG_LEVEL=INFO"
    start = f"%ddp start {flags}".rstrip()
    return "\n".join(f"{cause}. Try:\n    {start} --env {fix}" for cause, fix in causes.items())


def _users_value(name: str, env: Mapping[str, str]) -> tuple[str, str] | None:
    """torch also reads the older names without the prefix, and prefers the newer."""
    spellings = (name, name.removeprefix("TORCH_")) if name in (_ASYNC, _BLOCKING) else (name,)
    return next(((each, env[each]) for each in spellings if env.get(each)), None)


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "y", "yes", "t", "true")

"""What `%ddp doctor` finds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RankInfo:
    """One rank's software, hardware and timings."""

    software: dict[str, str]
    hardware: str
    shared_memory: str
    compiler: str
    settings: dict[str, str]  # the environment variables that steer communication
    unavailable: tuple[str, ...]  # features that this torch lacks the hooks for
    all_reduce: dict[int, float]  # median seconds, by bytes
    lacks_bfloat16: bool = False  # its GPU only emulates it


@dataclass(frozen=True)
class Check:
    """The result of one of the doctor's tests."""

    name: str
    passed: bool
    detail: str

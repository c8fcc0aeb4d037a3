"""What holds a rank's memory, and how fast the rank trains. Sizes are in bytes."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class MemoryUse:
    """One rank's memory on its device, or its RAM if that is the CPU. Each byte is in one part."""

    device: str
    parameters: int
    gradients: int  # without those that are views of the buckets
    optimizer: int
    buckets: int
    tensors: int  # the others that variables hold
    stale: dict[str, int]  # by what alone still holds them
    other: int  # in use, and found nowhere: activations, workspaces, and on the CPU the program
    cache: int  # freed, and kept by the allocator
    capacity: int
    peak: int | None  # the most that was in use in the last step that was measured
    variables: dict[str, int]  # the largest; shared storage counts for the first that holds it
    spare_variables: dict[str, int]  # a few that are no part of training, and alone hold that
    copied_gradients: int  # that gradient_as_bucket_view would save
    other_processes: dict[str, int] = field(default_factory=dict)  # by a description
    device_id: str = ""  # a GPU's UUID

    @property
    def in_use(self) -> int:
        training = self.parameters + self.gradients + self.optimizer + self.buckets
        return training + self.tensors + sum(self.stale.values()) + self.other


@dataclass(frozen=True)
class Pace:
    """How a rank has trained in the last few seconds."""

    steps_per_second: float
    data_share: float  # of the time, that it has waited for a DataLoader
    memory: int  # as `MemoryUse.peak`
    gpu_percent: int | None

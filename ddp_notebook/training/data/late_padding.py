"""Gives a pass over a rank's own data the other ranks' length, if that was unknown as it began."""

import torch

from ddp_notebook.training import process
from ddp_notebook.training.data import agreement
from ddp_notebook.training.data.passes import Pass
from ddp_notebook.training.data.samplers import Share


class LatePadding:
    """Sets a pass's length, and corrects it for ranks that were late or have another loader."""

    def __init__(self, sampler: Share, record: Pass, batch_size: int, *, drop_last: bool) -> None:
        self._sampler, self._record = sampler, record
        self._size, self._drop_last = batch_size, drop_last
        record.length = self._own = len(sampler)
        self._is_final, self._key = sampler.knows_lengths, ""

    @property
    def batches(self) -> int:
        whole, rest = divmod(self._record.length or 0, self._size)
        return whole + (rest > 0 and not self._drop_last)

    def update(self, loop: str | None) -> bool:
        """Whether the length has changed. `loop` is given just after its first collective."""
        if self._is_final:
            return False
        sampler, wait = self._sampler, bool(loop) and not self._sampler.is_alone
        if wait and (device := process.local_device()).type == "cuda":
            torch.cuda.synchronize(device)  # NCCL returns before a late rank has come
        length = len(sampler)
        if not sampler.knows_lengths:
            if loop:
                self._key = agreement.numbered(f"{loop}/batches")
                agreement.publish(self._key, self.batches, briefly=True)
            if not self._key:
                return False
            counts = agreement.published(self._key, wait=wait)
            sampler.is_alone = not counts
            if not counts:
                return False
            common = min(counts) if self._drop_last else max(counts)
            length = self._own if common == self.batches else common * self._size
        self._record.length, self._is_final = length, True
        return length != self._own

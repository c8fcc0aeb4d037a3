"""The wait for a new model's first step: python compiles.py

`wrap` beside `torch.compile(DDP(...))`, with Inductor: with an empty cache on disk, for another
instance in the same ranks, and after a restart.
"""

import os
import statistics
import tempfile

from kernels import START, Kernel, duration

SETUP = """%%ddp
import ddp_notebook as dn
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
import torch._dynamo, torch._inductor.compile_fx

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(1000, 256), nn.Linear(256, 1000)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)

ids = torch.randint(1000, (8, 64))
"""
WAYS = {
    "wrap": "dn.wrap(Net(), bucket_cap_mb=5)",
    "torch.compile(DDP(...))": "torch.compile(DDP(Net(), bucket_cap_mb=5))",
}
ROUNDS = int(os.environ.get("ROUNDS", 2))


def first_steps(making: str) -> dict[str, float]:
    cell = f"%%ddp\nmodel = {making}\nmodel(ids).square().mean().backward()"
    with tempfile.TemporaryDirectory() as cache, Kernel(TORCHINDUCTOR_CACHE_DIR=cache) as kernel:
        kernel.time(START.format(2))
        kernel.time(SETUP)
        cold = kernel.time(cell)
        again = statistics.median(kernel.time(cell) for _ in range(5))
        kernel.time("%ddp restart")
        kernel.time(SETUP)
        return {"cold": cold, "again": again, "after a restart": kernel.time(cell)}


if __name__ == "__main__":
    rounds = [{way: first_steps(making) for way, making in WAYS.items()} for _ in range(ROUNDS)]
    for way, stages in rounds[0].items():
        medians = {s: statistics.median(each[way][s] for each in rounds) for s in stages}
        print(f"{way}: {', '.join(f'{s} {duration(t)}' for s, t in medians.items())}")

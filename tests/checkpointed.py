"""A training run that uses every source of randomness, and resumes from a folder if it can.

It runs as a script, alone or under torchrun, and as a module on the ranks.
"""

import hashlib
import os
import random
import signal
import sys

import numpy
import torch
import torch.distributed as dist
from torch import nn

import ddp_notebook as dn
from ddp_notebook.training import process


class Noisy(torch.utils.data.Dataset):
    """Samples with random noise. It notes each index that is read in a file."""

    def __init__(self, size, log=None):
        self.size, self.log = size, log

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{index}\n")
        noise = torch.randn(8) + random.random() + numpy.random.rand()
        return noise + index / self.size, index % 2


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size):
        self.samples = Noisy(size)

    def __iter__(self):
        return map(self.samples.__getitem__, range(len(self.samples)))


def layers(width=16):
    norm, dropout = nn.BatchNorm1d(width), nn.Dropout(0.3)
    return nn.Sequential(nn.Linear(8, width), norm, dropout, nn.Linear(width, 2))


def digest(model):
    own = (getattr(t, "to_local", t.detach)() for t in dn.unwrap(model).state_dict().values())
    return hashlib.md5(b"".join(t.cpu().numpy().tobytes() for t in own)).hexdigest()


def build(kind="ddp", seed=0, data=None, **loading):
    """The objects of a run. Another `seed` stands for a new process."""
    process.ensure_group()
    for reseed in (torch.manual_seed, random.seed, numpy.random.seed):
        reseed(100 * seed + dist.get_rank())
    device = process.local_device()
    model = layers().to(device)
    if kind == "fsdp":
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    elif kind == "plain":
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    else:
        model = dn.wrap(model, compile=kind == "compiled" and {"backend": "aot_eager"})
    if kind == "powersgd":
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

        state = power.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.5)
        model.register_comm_hook(state, power.powerSGD_hook)
    if kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        opt = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        opt = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = data or Noisy(20 * dist.get_world_size())
    order = {} if isinstance(data, Stream) or "sampler" in loading else {"shuffle": True}
    return {
        "model": model,
        "opt": opt,
        "schedule": torch.optim.lr_scheduler.CosineAnnealingLR(opt, 15),
        "scaler": torch.amp.GradScaler(device.type, growth_interval=4),
        "train": dn.loader(data, batch_size=4, **order, **loading),
    }


def train(run, folder, save_at=None, then=None):
    """Three epochs of five steps. After step `save_at` it saves, and calls `then` or returns."""
    saved = dn.load(folder, **run) if os.path.exists(folder) else {"epoch": 0, "step": 0}
    model, opt, schedule, scaler, batches = run.values()
    step, device = saved["step"], process.local_device()
    for epoch in range(saved["epoch"], 3):
        for x, y in batches:
            loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            schedule.step()
            if (step := step + 1) == save_at:
                dn.save(folder, **run, epoch=epoch, step=step)
                return then and then()
        if save_at == f"epoch {epoch}":
            return dn.save(folder, **run, epoch=epoch + 1, step=step)
    return digest(model)


if __name__ == "__main__":
    kind, folder, save_at = sys.argv[1:]
    resumes = os.path.exists(folder)
    run = build(kind, seed=resumes, num_workers=2, multiprocessing_context="fork")
    found = train(run, folder, int(save_at), lambda: os.killpg(0, signal.SIGKILL))
    print(f"digest {dist.get_rank()} {found}\n", end="")

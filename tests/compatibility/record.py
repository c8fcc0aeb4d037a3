"""Record what a release has published, for the tests beside this file.

With the release installed, run from the repository's root:

    PYTHONPATH=tests python tests/compatibility/record.py tests/compatibility/format_N
"""

import inspect
import json
import re
import shutil
import sys
from pathlib import Path

from harness import Kernel

import ddp_notebook as dn

SETUP = """
import types
import ddp_notebook as dn
from torch import nn
torch.manual_seed(0)
data = torch.arange(24.0).reshape(12, 2) / 24
model = dn.wrap(nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1)), compile={"backend": "aot_eager"})
opt = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
batches = dn.loader(data, batch_size=2, shuffle=True)
"""
EPOCH = """
for x in batches:
    opt.zero_grad(); loss = model(x).square().mean(); loss.backward(); opt.step()
    dn.log(loss=loss)
"""
SAVE = """
torch.save(model, "model.pt"); torch.save(batches, "loader.pt")
torch.save(types.SimpleNamespace(model=model, opt=opt, batches=batches), "trainer.pt")
"""
WEIGHTS = "torch.cat([p.flatten() for p in model.parameters()]).tolist()"
REPORTS = {
    "status": "cluster.status()",
    "splits": "cluster.splits()",
    "metrics": "cluster.metrics()",
    "profile": "cluster.profile()",
    "output": "cluster.run('1')[0]",
}
TRIALS = {
    "check": "dn.check(model, lambda m: m(data).sum())",
    "tune": "dn.tune(model, lambda m: m(data).sum(), caps=[1])",
}
# The user's own classes, which a notebook defines again before it opens a file.
CLASSES = """
import ddp_notebook as dn
from torch import nn
from torch.utils import data as tud
class Numbers(tud.IterableDataset):
    epoch = 0
    def set_epoch(self, epoch): self.epoch = epoch
    def __iter__(self): return iter(range(100 * self.epoch, 100 * self.epoch + 11))
class Rotating(tud.Sampler):
    epoch = 0
    def set_epoch(self, epoch): self.epoch = epoch
    def __len__(self): return 11
    def __iter__(self): return ((i + self.epoch) % 11 for i in range(11))
def two_passes(batches):
    return [[torch.as_tensor(each).tolist() for each in batches] for _ in range(2)]
def gradients(model):
    model(torch.full((3, 2), rank + 1.0)).square().sum().backward()
    return torch.cat([p.grad.flatten() for p in model.parameters()]).tolist()
"""
# Each kind of object that a user's file can hold, in each state that changes what it holds.
OBJECTS = """
def shuffled(**keywords):
    return dn.loader(torch.arange(11), batch_size=2, shuffle=True, **keywords)
def sampled(**keywords):
    return dn.loader(torch.arange(11), **keywords)
def stream(**keywords):
    return dn.loader(Numbers(), **{"batch_size": 2, **keywords})
def after_a_pass(batches):
    list(batches)
    return batches
def within_a_pass(batches):
    held.append(iterator := iter(after_a_pass(batches)))
    next(iterator), next(iterator)
    return batches
def after_set_epoch(batches):
    batches.set_epoch(7)
    return batches
def after_load(make, **keywords):
    folder = f"checkpoints/{len(held)}"
    dn.save(folder, batches=within_a_pass(make(**keywords)))
    dn.load(folder, batches=(batches := make(**keywords)))
    return batches
def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
def after_steps(model):
    for _ in range(2):
        gradients(model); model.zero_grad()
    return model

import json
held, eager = [], {"backend": "aot_eager"}
loaders = {
    "unused": shuffled(),
    "in_order": after_a_pass(sampled(batch_size=2, pad=False)),
    "seeded": after_a_pass(shuffled(seed=5)),
    "generator": after_a_pass(shuffled(generator=torch.Generator().manual_seed(3))),
    "workers": after_a_pass(shuffled(num_workers=1)),
    "persistent_workers": shuffled(num_workers=1, persistent_workers=True),
    "within_a_pass": within_a_pass(shuffled()),
    "set_epoch": after_set_epoch(shuffled()),
    "loaded": after_load(shuffled),
    "loaded_workers": after_load(shuffled, num_workers=2),
    "sampler": after_a_pass(sampled(batch_size=2, sampler=tud.RandomSampler(range(11)))),
    "sampler_with_epochs": after_a_pass(sampled(batch_size=2, sampler=Rotating())),
    "sampler_loaded": after_load(sampled, batch_size=2, sampler=tud.RandomSampler(range(11))),
    "batch_sampler": within_a_pass(sampled(batch_sampler=tud.BatchSampler(Rotating(), 2, False))),
    "stream": after_a_pass(stream()),
    "stream_unbatched": stream(batch_size=None, pad=False),
    "stream_workers": after_a_pass(stream(num_workers=2)),
    "stream_within_a_pass": within_a_pass(stream()),
    "stream_loaded": after_load(stream),
}
wrappers = {
    "unused": dn.wrap(layers(), compile=eager),
    "not_compiled": after_steps(dn.wrap(layers(), compile=False)),
    "keywords": after_steps(
        dn.wrap(layers(), compile=eager, bucket_cap_mb=1, find_unused_parameters=True)
    ),
}
others = {name: eval(code) for name, code in trials.items()}
others["public_names"] = {name: getattr(dn, name) for name in dn.__all__}
for kind in ("loaders", "wrappers", "others") if rank == 0 else ():
    torch.save(globals()[kind], f"{kind}.pt")
"""
# What a file's objects do once it is opened.
OUTCOMES = {"loaders": "two_passes(each)", "wrappers": "gradients(each)"}
DESCRIBE = """
def describe(report):
    keys = [f"[{key}]" for key in getattr(report, "to_dict", dict)()]
    return keys + [name for name in dir(report) if name[0] != "_"]
"""


def parameters(function):
    return inspect.signature(function).parameters.values()


def signatures():
    """Each public function's and method's parameters: kind, name and default."""
    members = {name: getattr(dn, name) for name in dn.__all__}
    members |= {f"Cluster.{name}": each for name, each in vars(dn.Cluster).items()}
    return {
        name: [f"{p.kind.name} {p.replace(annotation=p.empty)}" for p in parameters(f)]
        for name, f in members.items()
        if inspect.isfunction(f) and "._" not in name
    }


def magics(kernel):
    """Each magic's flags, as its usage error lists them."""
    names = kernel.refuse("%ddp nothing").partition("Choose from ")[2].strip(".\n").split(", ")
    lines = {f"%ddp {name}": f"%ddp {name} --nothing" for name in names}
    lines["%%ddp"] = "%%ddp --nothing\npass"
    usages = {name: kernel.refuse(line).partition("Usage:")[2] for name, line in lines.items()}
    return {name: re.findall(r"\[(-[\w-]+)", usage) for name, usage in usages.items()}


def reports(kernel):
    """Each report's members, and the keys of its `to_dict`. The ranks must have run `SETUP`."""
    kernel.ddp(f"for _ in range(2): exec({EPOCH!r})", "--profile")
    kernel.ddp(DESCRIBE, "--local")
    kernel.run("import ddp_notebook; cluster = ddp_notebook.current()")
    found = {name: kernel.value(f"describe({code})") for name, code in REPORTS.items()}
    return found | {name: kernel.values(f"describe({code})")[0] for name, code in TRIALS.items()}


def outcomes(kernel, path):
    """What each object in a file does, by its name and then by rank."""
    kernel.ddp(f"{CLASSES}\nopened = torch.load({str(path)!r}, weights_only=False)")
    by_rank = kernel.values(f"{{name: {OUTCOMES[path.stem]} for name, each in opened.items()}}")
    return {name: [each[name] for each in by_rank] for name in by_rank[0]}


def save_objects(kernel, folder):
    """Write the files of `OBJECTS`, and return what this release gets from them."""
    kernel.ddp(f"{CLASSES}\ntrials = {TRIALS!r}\n{OBJECTS}")
    shutil.rmtree(folder / "checkpoints")
    texts = kernel.values("json.dumps({name: others[name].to_dict() for name in trials})")
    kernel.run("%ddp restart")
    found = {kind: outcomes(kernel, folder / f"{kind}.pt") for kind in OUTCOMES}
    return found | {"reports": json.loads(texts[0])}


def main(folder):
    folder.mkdir()
    with Kernel(folder) as kernel:
        kernel.run("%ddp start -n 2 --device cpu")
        kernel.ddp(SETUP)
        kernel.ddp(EPOCH)
        kernel.ddp(f"print({WEIGHTS})", "--ranks 0")
        kernel.run("%ddp export exported.py")
        expected = {"torch": kernel.values("torch.__version__.partition('+')[0]")[0]}
        expected["weights"] = kernel.values(WEIGHTS)[0]
        kernel.ddp(SAVE, "--ranks 0")
        kernel.ddp(EPOCH)
        expected["weights after another epoch"] = kernel.values(WEIGHTS)[0]
        surface = {"signatures": signatures(), "magics": magics(kernel), "reports": reports(kernel)}
        objects = save_objects(kernel, folder)
    lines = (f" {json.dumps(kind)}: {json.dumps(each)}" for kind, each in objects.items())
    (folder / "objects.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (folder / "surface.json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())

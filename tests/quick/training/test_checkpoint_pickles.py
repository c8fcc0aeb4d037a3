"""`load` gives back plain data and config objects, and runs no code from the checkpoint."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import io
import json
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
import types
import typing
import uuid
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import ddp_notebook as dn
from ddp_notebook.training.checkpoints import safe_pickle

pytestmark = pytest.mark.usefixtures("own_group")
SAMPLE = Path(__file__).parents[2] / "compatibility/samples/checkpoint_1"


@pytest.fixture(autouse=True)
def _safe_globals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = torch.serialization.get_safe_globals()
    yield
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(before)


class Size(enum.Enum):
    SMALL = 1


class Level(enum.IntFlag):
    LOW, HIGH = 1, 2


class Point(typing.NamedTuple):
    x: int


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    lr: float = 0.1


@dataclasses.dataclass
class Config:
    @dataclasses.dataclass
    class Data:
        path: Path = Path("a")

    data: Data = dataclasses.field(default_factory=Data)
    weights: torch.Tensor = dataclasses.field(default_factory=lambda: torch.ones(2))


class Strict(dict):
    __getattr__ = dict.__getitem__


class Lenient(dict):
    def __getattr__(self, name):
        return self.get(name) if name[0] != "_" else object.__getattribute__(self, name)


class Options(types.SimpleNamespace):
    pass


class Loud:
    """Makes a folder when it is called."""

    def __init__(self, name=None):
        self.name = name
        if name:
            os.mkdir(name)

    def __repr__(self):
        return f"Loud{vars(self)}"


class Hooked:
    def __getstate__(self):
        return "ran"

    def __setstate__(self, state):
        os.mkdir(state)


class Callable:
    def __call__(self, name):
        os.mkdir(name)


class Calling:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_plain_data_and_config_objects_come_back():
    values = [
        *(1 << 70, 1j, b"\xff", b"", bytearray(b"a"), {1}, frozenset("a"), range(3), slice(1), ...),
        *(collections.Counter("aa"), collections.deque([1], 3), collections.OrderedDict(a=1)),
        *(collections.defaultdict(list, a=[1]), argparse.Namespace(a=1), Options(a=1)),
        *(datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), datetime.timedelta(1), uuid.uuid4()),
        *(decimal.Decimal(1), fractions.Fraction(1, 3), torch.__version__),
        *(numpy.eye(2), numpy.float32(1), numpy.array(["a", 1], object), numpy.dtype("i2")),
        *(numpy.zeros(1, [("a", "f4")]), numpy.datetime64("2020"), numpy.float32, numpy.bool_(1)),
        *(numpy.ma.array([1, 2], mask=[0, 1]), numpy.zeros(1, [("a", "f4")]).view(numpy.recarray)),
        *(torch.device("cpu"), torch.bfloat16, torch.Size([1]), torch.eye(2).to_sparse_csr()),
        *(Size.SMALL, Level.LOW | Level.HIGH, Point(1), Frozen(), Config(), Loud()),
    ]
    dn.save("ckpt", values=values)
    assert list(map(repr, dn.load("ckpt")["values"])) == list(map(repr, values))


@pytest.mark.parametrize("kind", [Strict, Lenient])
def test_a_dict_whose_keys_are_its_attributes_comes_back(kind):
    dn.save("ckpt", settings=kind(lr=1))
    assert dn.load("ckpt")["settings"].lr == 1


@pytest.mark.parametrize(
    "make", [random.Random, numpy.random.RandomState, numpy.random.default_rng]
)
def test_a_generator_is_returned_or_filled(make):
    dn.save("ckpt", rng=(rng := make(0)))
    returned = dn.load("ckpt")["rng"]
    dn.load("ckpt", rng=(filled := make(1)))
    assert rng.random() == returned.random() == filled.random()


def test_torchs_schedulers_load():
    opt = torch.optim.SGD([torch.ones(1)], lr=0.1, momentum=0.9)
    constant = functools.partial(lr_scheduler.ConstantLR, opt)
    schedulers = [
        lr_scheduler.LambdaLR(opt, functools.partial(pow, 0.5)),
        lr_scheduler.MultiStepLR(opt, [1, 2]),
        lr_scheduler.CyclicLR(opt, 0.1, 0.2),
        lr_scheduler.OneCycleLR(opt, 0.1, 10),
        lr_scheduler.ReduceLROnPlateau(opt),
        lr_scheduler.CosineAnnealingWarmRestarts(opt, 2),
        lr_scheduler.SequentialLR(opt, [constant(), constant()], [1]),
        lr_scheduler.ChainedScheduler([constant(), constant()]),
        swa_utils.SWALR(opt, 0.1),
    ]
    named = {f"s{n}": each for n, each in enumerate(schedulers)}
    before = [each.last_epoch for each in schedulers[:-2]]
    dn.save("ckpt", **named)
    for each in schedulers:
        each.last_epoch = 99
    dn.load("ckpt", **named)
    assert [each.last_epoch for each in schedulers[:-2]] == before


RUNNING = {
    "a function": Calling(os.makedirs, ("ran",)),
    "two functions": [Calling(os.makedirs, ("ran",)), json.dumps],
    "the user's constructor": Calling(Loud, ("ran",)),
    "the user's __setstate__": Hooked(),
    "a class that is kept": [Loud, collections.defaultdict(Loud)],
    "a function in a config": Options(act=torch.nn.functional.gelu, layer=torch.nn.GELU),
    "a hidden module's class": torch.optim.AdamW,
    "a class's member": torch.relu,
    "an instance that is called": Calling(Callable(), ("ran",)),
    "a class as a value": [Loud],
    "a library's class": Calling(subprocess.Popen, (["mkdir", "ran"],)),
    "through torch": Calling(
        torch._tensor._rebuild_from_type_v2, (Loud, torch.Tensor, ("ran",), {})
    ),
    "through getattr": Calling(getattr, ("text", "upper")),
}


@pytest.mark.parametrize("name", RUNNING)
def test_code_is_refused(name):
    dn.save("ckpt", model=(net := torch.nn.Linear(1, 1)), note=RUNNING[name])
    with pytest.raises(ValueError, match=r"note needs .*add_safe_globals.*Nothing was loaded"):
        dn.load("ckpt", model=net)
    assert os.listdir() == ["ckpt"]


@pytest.mark.parametrize("name", [*RUNNING][:8])
def test_the_line_that_it_gives_allows_the_code(name):
    dn.save("ckpt", note=RUNNING[name])
    with pytest.raises(ValueError, match="add_safe_globals") as error:
        dn.load("ckpt")
    exec(re.search("`(.*)`", str(error.value))[1], {"torch": torch})
    assert "note" in dn.load("ckpt")
    assert os.path.exists("ran") == (name in [*RUNNING][:4])


def test_the_state_of_an_object_that_is_left_out_is_not_unpickled():
    helper = types.SimpleNamespace(state_dict=Hooked, load_state_dict=print)
    dn.save("ckpt", helper=helper, n=1)
    assert dn.load("ckpt") == {"n": 1}


def test_a_module_is_not_imported_until_the_user_does(tmp_path, monkeypatch):
    (tmp_path / "their_config.py").write_text("class Config: pass")
    monkeypatch.syspath_prepend(tmp_path)
    dn.save("ckpt", config=__import__("their_config").Config())
    del sys.modules["their_config"]
    with pytest.raises(ValueError, match="Run `import their_config` first"):
        dn.load("ckpt")
    assert "their_config" not in sys.modules
    __import__("their_config")
    assert type(dn.load("ckpt")["config"]) is sys.modules.pop("their_config").Config


def test_the_index_of_format_1_runs_no_code():
    [index] = shutil.copytree(SAMPLE, Path("ckpt")).rglob(".metadata")
    index.write_bytes(pickle.dumps(RUNNING["a function"]).ljust(index.stat().st_size))
    with pytest.raises(ValueError, match=r"\.metadata is damaged: it names os\.makedirs"):
        dn.load("ckpt")
    assert os.listdir() == ["ckpt"]


def test_a_pickle_cannot_change_a_class():
    torch.save(None, blank := io.BytesIO())
    with zipfile.ZipFile(blank) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in source.namelist():
            changing = b"cargparse\nNamespace\n(N}Vplanted\nK\x01stb."
            archive.writestr(name, changing if name.endswith("data.pkl") else source.read(name))
    file.seek(0)
    with pytest.raises(pickle.UnpicklingError, match="attributes of a class"):
        safe_pickle.load(file, "value")
    assert not hasattr(argparse.Namespace, "planted")

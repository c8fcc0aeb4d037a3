"""What a checkpoint's files hold, and that damage to them is found."""

import os
import random
import shutil
import warnings
from pathlib import Path

import checkpointed
import pytest
import torch

import ddp_notebook as dn
from ddp_notebook.training.checkpoints import archives, assignments
from ddp_notebook.training.checkpoints.plan import Plan
from ddp_notebook.training.state.checksums import Checksum

pytestmark = pytest.mark.usefixtures("own_group")
SAMPLES = Path(__file__).parents[2] / "compatibility/samples"


class Key:
    """Its text has its address."""


@pytest.mark.parametrize("version", [1, 2])
def test_a_flipped_bit_is_found_or_changes_nothing(tmp_path, version, monkeypatch):
    """Format 2 finds every one in what it reads. Format 1 has checksums only for its archives."""
    folder = shutil.copytree(SAMPLES / f"checkpoint_{version}", tmp_path / "ckpt")
    run, draw, found = checkpointed.build("plain"), random.Random(0), 0
    dn.load(folder, **run)
    monkeypatch.setattr(assignments, "STAGED_BYTES", 1000)
    before = checkpointed.digest(run["model"]), int(Checksum(run["opt"].state_dict()))
    names = ["__0_0.distcp"] + [".metadata", "checkpoint.json"] * (version > 1)
    for [file] in [folder.rglob(name) for name in names for _ in range(15)]:
        data = bytearray(whole := file.read_bytes())
        at = draw.choice([n for n, byte in enumerate(data) if not chr(byte).isspace()])
        data[at] ^= 1 << draw.randrange(8)
        file.write_bytes(data)
        try:
            dn.load(folder, **run)
        except ValueError as error:
            found += file.name in str(error)
        assert (checkpointed.digest(run["model"]), int(Checksum(run["opt"].state_dict()))) == before
        file.write_bytes(whole)
    assert found == 45 if version > 1 else found > 5


@pytest.mark.parametrize("url", ["s3://bucket/ckpt", Path("gs://bucket/a"), "cache::s3://bucket"])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (dn.save, dn.load):
        with pytest.raises(ValueError, match=r"is a URL.*Give a local path"):
            call(url)
    assert os.listdir() == []
    dn.save("run-12:30/ckpt", n=1)
    assert dn.load("run-12:30/ckpt") == {"n": 1}


def test_tensors_under_any_keys_come_back(tmp_path):
    keys = [1, "1", (1, 2), None, Key(), "#4", "a.b", 0.5]
    values = {key: torch.full([2], n) for n, key in enumerate(keys)} | {"a": {"b": torch.ones(2)}}
    dn.save(tmp_path, values=values)
    assert repr([*dn.load(tmp_path)["values"].values()]) == repr([*values.values()])


def test_a_tied_weight_is_written_once_and_views_of_it_keep_their_values(tmp_path):
    net = torch.nn.Sequential(torch.nn.Embedding(300, 300), torch.nn.Linear(300, 300, bias=False))
    net[1].weight = weight = net[0].weight
    dn.save(tmp_path / "tied", model=net, copy=net.state_dict())
    written = sum(each.stat().st_size for each in (tmp_path / "tied").rglob("*"))
    assert written < 1.2 * weight.nbytes
    views = [weight, weight.T, weight[:2], weight[1:3], weight.detach().view(torch.int32)]
    dn.save(tmp_path / "views", views=views)
    assert all(map(torch.equal, dn.load(tmp_path / "views")["views"], views))


def test_tensors_of_any_dtype_and_layout_are_read_by_us_and_by_torch(tmp_path, monkeypatch):
    import torch.distributed.checkpoint as dcp

    monkeypatch.setattr(archives, "PIECE_BYTES", 50)
    draw, tensors = random.Random(0), {}
    kinds = [torch.float64, torch.bfloat16, torch.bool, torch.uint16, torch.complex64]
    for n, dtype in enumerate([*kinds, torch.float8_e4m3fn] * 12):
        shape = [draw.choice([0, 1, 2, 7, 7, 9]) for _ in range(draw.randrange(4))]
        order = draw.sample(range(len(shape)), len(shape))
        tensor = (torch.rand(shape) * 9).to(dtype).permute(order)
        tensors[str(n)] = draw.choice([tensor, tensor.conj(), tensor.expand(2, *tensor.shape)])
    dn.save(tmp_path, all=tensors)
    theirs = {key: torch.empty(each.shape, dtype=each.dtype) for key, each in tensors.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load({"all": theirs}, checkpoint_id=next(tmp_path.glob("save-*")), no_dist=True)
    for back in (dn.load(tmp_path)["all"], theirs):
        assert [(t.dtype, t.tolist()) for t in back.values()] == [
            (t.dtype, t.tolist()) for t in tensors.values()
        ]


def test_a_plan_gives_each_rank_its_own_values_back():
    """A tensor's checksum stands for its values. Some are tied, and some are halves of a whole."""
    draw = random.Random(0)
    for _ in range(300):
        offers = [{} for _ in range(draw.randint(1, 4))]
        for own in offers:
            for path in draw.sample("abcd", draw.randint(0, 4)):
                block = draw.choice([((0,), (4,)), ((0,), (2,)), ((2,), (2,))])
                new = ((4,), torch.int8, *block, draw.randrange(2), path)
                own[path] = draw.choice([new, new, *own.values()])
        plan, disk = Plan(offers), {}
        for rank, paths in enumerate(plan.writes):
            start = 0
            for offer in map(offers[rank].get, paths):
                disk[f"__{rank}_0.distcp", start] = offer[2:5]
                start += archives.frame(offer[3], torch.int8).length
        for own, keys in zip(offers, plan.keys, strict=True):
            for path, offer in own.items():
                [chunk] = [c for c in plan.index[keys[path]].chunks if c.offsets == offer[2]]
                assert disk[chunk.file, chunk.start] == offer[2:5]

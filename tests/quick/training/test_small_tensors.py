"""Many small tensors are written from templates, in files that torch reads as its own."""

import json
import zipfile
from io import BytesIO

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import ddp_notebook as dn
from ddp_notebook._compat import dcp_files
from ddp_notebook.training.checkpoints import small_tensors

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.fixture(scope="module", autouse=True)
def _group():
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    makers = {
        "transposed": lambda: torch.randn(3, 5).T,
        "slice": lambda: torch.randn(9)[2:8:2].bfloat16(),
        "scalar": lambda: torch.randint(1000, ()),
        "mask": lambda: torch.rand(7) > 0.5,
        "conjugate": lambda: torch.randn(2, dtype=torch.complex64).conj(),
    }
    return {f"{name}{n}": make() for name, make in makers.items() for n in range(16)}


def data_folder(path):
    return path / json.loads((path / "checkpoint.json").read_text())["folder"]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def test_torch_and_load_both_read_them(tensors, tmp_path):
    assert small_tensors.select(tensors).keys() == tensors.keys()
    dn.save(tmp_path, held=tensors)
    folder, read = data_folder(tmp_path), {k: torch.empty_like(t) for k, t in tensors.items()}
    dcp.load({"held": read}, checkpoint_id=folder)
    assert same(read, tensors)
    assert same(dn.load(tmp_path)["held"], tensors)
    for info in dcp.FileSystemReader(folder).read_metadata().storage_data.values():
        name, offset, length = dcp_files.location(info)
        archive = zipfile.ZipFile(BytesIO((folder / name).read_bytes()[offset : offset + length]))
        assert archive.testzip() is None


def test_those_that_torch_wrote_are_read_from_templates_or_left_to_it(tensors, tmp_path):
    dcp.save(tensors, checkpoint_id=tmp_path)
    read = {key: torch.empty(each.shape, dtype=each.dtype) for key, each in tensors.items()}
    filled = small_tensors.read(read, tmp_path, dcp.FileSystemReader(tmp_path).read_metadata())
    assert {"mask0", "scalar0"} <= filled
    assert all(torch.equal(read[key], tensors[key]) for key in filled)


def test_their_file_is_named_if_it_is_damaged(tensors, tmp_path):
    dn.save(tmp_path, held=tensors)
    file = data_folder(tmp_path) / "__0_1.distcp"
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(ValueError, match=r"__0_1.distcp is damaged.*Nothing was loaded"):
        dn.load(tmp_path)

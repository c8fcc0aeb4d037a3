"""What runs when a module loads a state dict, and where a checkpoint keeps a tensor."""

import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

from ddp_notebook._compat import dcp_files, torch_nn, torch_pickles


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_hook_on_loading_is_the_users_code(when):
    layer = nn.BatchNorm1d(2)
    assert not torch_nn.has_own_loading(layer)
    getattr(layer, f"register_load_state_dict_{when}_hook")(lambda *_: None)
    assert torch_nn.has_own_loading(layer)
    assert torch_nn.has_own_loading(layer, with_tensors=True) == (when == "pre")


@pytest.mark.parametrize("name", ["load_state_dict", "set_extra_state", "_load_from_state_dict"])
def test_a_method_that_loads_is_the_users_code(name):
    assert torch_nn.has_own_loading(type("Own", (nn.Module,), {name: lambda *_: None})())


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_hook_on_an_optimizers_loading_is_the_users_code(when):
    optimizer = torch.optim.AdamW([torch.ones(1)])
    assert not torch_nn.optimizer_has_own_loading(optimizer)
    getattr(optimizer, f"register_load_state_dict_{when}_hook")(lambda *_: None)
    assert torch_nn.optimizer_has_own_loading(optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_and_we_read_each_others_index(tmp_path):
    dcp.save({"a": torch.zeros(2), "b": torch.ones(3)}, checkpoint_id=tmp_path, no_dist=True)
    index = dcp_files.parsed_index((tmp_path / ".metadata").read_bytes())
    shape, dtype, [chunk] = index["b"]
    assert (shape, dtype, chunk.offsets, chunk.sizes) == ((3,), torch.float32, (0,), (3,))
    archive = (tmp_path / chunk.file).read_bytes()[chunk.start :][: chunk.length]
    assert torch.load(io.BytesIO(archive)).tolist() == [1, 1, 1]
    ours = dcp_files.StoredTensor((3,), dtype, [dcp_files.Chunk((0,), (3,), *chunk[2:])])
    (tmp_path / ".metadata").write_bytes(dcp_files.index_bytes({"c": ours}))
    dcp.load(state := {"c": torch.zeros(3)}, checkpoint_id=tmp_path, no_dist=True)
    assert state["c"].tolist() == [1, 1, 1]


def test_a_modules_state_dict_is_told_from_other_dicts():
    assert torch_nn.is_state_dict(state := nn.Linear(1, 1).state_dict())
    assert not torch_nn.is_state_dict(dict(state))


def test_a_shard_knows_where_it_begins():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        shard = DTensor.from_local(torch.ones(2, 3), DeviceMesh("cpu", [0, 1]), [Shard(1)])
        assert dcp_files.shard_offsets(shard) == (0, 3)
    finally:
        dist.destroy_process_group()


def test_an_archive_is_read_by_the_unpickler_that_is_given():
    named = []

    class Noting(torch_pickles.Unpickler):
        def find_class(self, module, name):
            named.append(found := super().find_class(module, name))
            return found

    torch.save([torch.ones(2), torch.Size([1])], file := io.BytesIO())
    file.seek(0)
    assert torch_pickles.unpickled(file, Noting)[0].tolist() == [1, 1]
    assert torch.Size in named
    assert torch_pickles.present_name("__builtin__", "xrange") == ("builtins", "range")
    assert torch_pickles.present_name("commands", "Popen") == ("subprocess", "Popen")
    assert set(map(id, named)) <= set(map(id, torch_pickles.safe_by_default()))
    assert {pickle.NEWOBJ[0], pickle.REDUCE[0], pickle.BUILD[0]} <= Noting.dispatch.keys()

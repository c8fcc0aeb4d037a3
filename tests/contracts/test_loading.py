"""What runs when a module loads a state dict, and where a checkpoint keeps a tensor."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from ddp_notebook._compat import dcp_files, torch_nn


@pytest.mark.parametrize("when", ["pre", "post"])
def test_a_hook_on_loading_is_the_users_code(when):
    layer = nn.BatchNorm1d(2)
    assert not torch_nn.has_own_loading(layer)
    getattr(layer, f"register_load_state_dict_{when}_hook")(lambda *_: None)
    assert torch_nn.has_own_loading(layer)


@pytest.mark.parametrize("name", ["load_state_dict", "set_extra_state", "_load_from_state_dict"])
def test_a_method_that_loads_is_the_users_code(name):
    assert torch_nn.has_own_loading(type("Own", (nn.Module,), {name: lambda *_: None})())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoints_tensor_is_an_archive_at_the_place_that_its_record_gives(tmp_path):
    dcp.save(
        {"first": torch.zeros(2), "second": torch.ones(3)}, checkpoint_id=tmp_path, no_dist=True
    )
    stored = dcp.FileSystemReader(tmp_path).read_metadata().storage_data
    [info] = [info for index, info in stored.items() if index.fqn == "second"]
    name, offset, length = dcp_files.location(info)
    archive = (tmp_path / name).read_bytes()[offset : offset + length]
    assert torch.load(io.BytesIO(archive)).tolist() == [1, 1, 1]
    assert dcp_files.storage_info(name, offset, length) == info

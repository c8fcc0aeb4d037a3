"""The private parts of modules, tensors, storages, optimizers, schedulers and scalers."""

import io
import pickle
import typing

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, distribute_tensor
from torch.optim import lr_scheduler

from ddp_notebook._compat import patches, torch_nn, torch_storage


def test_compiled_modules_and_functions_can_be_unwrapped():
    module = nn.Linear(1, 1)
    compiled = torch.compile(module, backend="eager")
    assert torch_nn.uncompiled(compiled) is module
    assert [torch_nn.plain_name(name) for name in compiled.state_dict()] == ["weight", "bias"]
    function = torch.compile(typing.get_args, backend="eager")
    assert torch_nn.uncompiled_function(function) is typing.get_args


def test_a_modules_parts_can_be_listed_without_its_code():
    model = nn.Sequential(first := nn.Linear(1, 1), nn.Sequential(nn.BatchNorm1d(1), first))
    assert set(torch_nn.submodules([model])) == set(model.modules())
    assert torch_nn.children(model) == dict(model.named_children())
    assert torch_nn.children(nn.Module.__new__(nn.Module)) is None
    assert set(torch_nn.parameters_in(model)) == set(model.parameters())
    assert set(torch_nn.tensors_of([model])) == {*model.parameters(), *model.buffers()}
    assert isinstance(nn.Conv3d(1, 1, 1), torch_nn.CUDNN_LAYERS)


def test_a_dtensor_gives_its_local_part(group):
    plain = torch.ones(2)
    shard = distribute_tensor(plain, init_device_mesh("cpu", (1,)), [Replicate()])
    assert (torch_nn.is_shard(shard), torch_nn.is_shard(plain)) == (True, False)
    for part in (torch_nn.local_part(shard), *torch_nn.plain_parts(shard)):
        assert (type(part), part.tolist()) == (torch.Tensor, [1, 1])
    assert torch_nn.plain_parts(plain.to_sparse()) is None


def test_classes_are_known_by_their_names(group):
    examples = {
        "FullyShardedDataParallel": object.__new__(FullyShardedDataParallel),
        "DeviceMesh": init_device_mesh("cpu", (1,)),
        "PowerSGDState": PowerSGDState(group),
        "ZeroRedundancyOptimizer": ZeroRedundancyOptimizer(
            nn.Linear(1, 1).parameters(), torch.optim.SGD
        ),
        "_BaseDataLoaderIter": iter(torch.utils.data.DataLoader([1])),
    }
    for name in typing.get_args(torch_nn.LazyClass):
        assert [key for key, each in examples.items() if torch_nn.is_instance(each, name)] == [name]
    [inner] = torch_nn.inner_objects(examples["ZeroRedundancyOptimizer"])
    assert type(inner) is torch.optim.SGD
    fields = ("error_dict", "p_memory_dict", "q_memory_dict", "rng", "iter")
    assert all(hasattr(examples["PowerSGDState"], name) for name in fields)


def test_schedulers_and_scalers_show_their_inner_state():
    optimizer = torch.optim.SGD([parameter := nn.Parameter(torch.ones(1))])
    inner = lr_scheduler.StepLR(optimizer, 1)
    assert list(torch_nn.inner_objects(lr_scheduler.ChainedScheduler([inner]))) == [inner]
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(parameter.sum()).backward()
    scaler.unscale_(optimizer)
    assert torch_nn.unscaled(scaler, optimizer)
    torch_nn.reset_scaler(scaler)
    assert not torch_nn.unscaled(scaler, optimizer)
    scaler.unscale_(optimizer)  # a second call would raise


def test_writes_in_place_are_counted():
    assert torch_nn.write_count(torch.ones(1).add_(1).mul_(2)) == 2


def test_backward_and_pickling_go_through_the_functions_that_we_wrap(calls_through):
    backwards = calls_through(patches.backward.wrap, torch.autograd, "_engine_run_backward")
    writes = calls_through(patches.storage_pickling.wrap, torch.UntypedStorage, "_write_file")
    torch.ones(1, requires_grad=True).backward()
    pickle.dumps(torch.ones(1))
    assert (len(backwards), len(writes)) == (1, 1)


def test_the_cuda_helpers_exist(monkeypatch):
    monkeypatch.setattr(torch.cuda, "_sleep", (seen := []).append)  # raises if there is none
    torch_nn.spin_gpu(5)
    assert seen == [5]
    assert torch_nn.is_forked_after_cuda() is False


@pytest.mark.filterwarnings("error")
def test_a_tensor_whose_address_is_refused_has_no_values():
    tensor = torch.ones(3)
    view, storage = tensor[1:], tensor.untyped_storage()
    usual = (view, torch.ones(0), torch.ones(1, device="meta"), tensor.to_sparse(), None)
    assert torch_storage.is_readable(storage)
    assert not any(map(torch_nn.is_overwritten, usual))
    torch._C._set_throw_on_mutable_data_ptr(tensor)  # only a CUDA build has Inductor's own mark
    assert not torch_storage.is_readable(storage)
    assert torch_nn.is_overwritten(view)
    assert torch_nn.plain_parts(view) is None


def test_a_tensor_is_pickled_through_a_storage_that_we_can_take_out():
    found = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, item):
            if storage := torch_storage.untyped(item):
                found.append(storage)
                return 0
            return None

    Pickler(file := io.BytesIO()).dump(torch.arange(3)[1:])
    unpickler = type("Unpickler", (pickle.Unpickler,), {})
    unpickler.persistent_load = lambda *_: torch_storage.typed(*found[0])
    assert unpickler(io.BytesIO(file.getvalue())).load().tolist() == [1, 2]


def test_global_hooks_are_counted():
    before = torch_nn.global_hook_count()
    with nn.modules.module.register_module_forward_hook(print):
        assert torch_nn.global_hook_count() == before + 1


def test_the_first_fsdps_parameters_are_not_whole():
    parameter = nn.Parameter(torch.ones(1))
    assert torch_nn.is_whole_parameter(parameter)
    _set_fsdp_flattened(parameter)
    assert not torch_nn.is_whole_parameter(parameter)


def test_a_modules_own_parameters_leave_out_its_submodules():
    layer = nn.Linear(1, 1, bias=False)
    assert (torch_nn.own_parameters(layer), torch_nn.own_parameters(nn.Sequential(layer))) == (
        [layer.weight],
        [],
    )


def test_a_collective_can_be_refused_and_a_dtensor_told_apart(group):
    with torch_nn.RefusingCollectives(), pytest.raises(RuntimeError, match="is a collective"):
        torch.distributed.all_reduce(torch.ones(1) + 1)
    shard = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)))
    assert list(map(torch_nn.is_dtensor, [shard, shard.to_local()])) == [True, False]


def test_a_module_that_resizes_its_buffers_does_not_load_as_usual():
    observer = pytest.importorskip("torch.ao.quantization").PerChannelMinMaxObserver()
    modules = nn.Linear(1, 1), nn.BatchNorm1d(1), observer
    assert list(map(torch_nn.loads_as_usual, modules)) == [True, True, False]


def test_a_lazy_parameter_takes_a_wrapped_method_once_it_is_allowed(monkeypatch):
    original, mixin = torch.Tensor.cpu, torch.nn.parameter.UninitializedTensorMixin
    monkeypatch.setattr(mixin, "_allowed_methods", list(mixin._allowed_methods))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: original(tensor))
    with pytest.raises(ValueError, match="uninitialized"):
        torch.nn.LazyLinear(3).cpu()
    torch_nn.allow_on_lazy_parameters(torch.Tensor.cpu)
    assert torch.nn.LazyLinear(3).cpu().has_uninitialized_params()


def test_a_tensors_hooks_can_be_moved_to_another():
    old, new, calls = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1)), []
    assert torch_nn.tensor_hooks(old) == {}
    handle = old.register_hook(lambda gradient: 2 * gradient)
    old.register_post_accumulate_grad_hook(calls.append)
    torch_nn.set_tensor_hooks(new, torch_nn.tensor_hooks(old))
    new.backward()
    handle.remove()
    new.backward()
    assert (new.grad.item(), len(calls)) == (3, 2)


def test_dynamos_marks_are_not_among_a_tensors_own_attributes():
    tensor = torch.ones(2)
    torch._dynamo.mark_static_address(tensor)
    tensor.ema = 1
    assert [name for name in vars(tensor) if not torch_nn.is_torchs(tensor, name)] == ["ema"]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_tensor_can_be_made_from_its_parts(layout):
    tensor = torch.eye(2).to_sparse(layout=layout)
    parts, remake = torch_nn.sparse_parts(tensor)
    parts[-1].mul_(2)
    assert remake().to_dense().tolist() == tensor.to_dense().tolist() == [[2, 0], [0, 2]]
    assert torch_nn.sparse_parts(torch.eye(2)) is None


def test_a_view_a_graph_or_an_array_uses_a_tensors_memory():
    alone, viewed, detached, saved = (torch.ones(3) for _ in range(4))
    view, alias = viewed[1:], detached.detach()
    loss = (torch.ones(3, requires_grad=True) * saved).sum()
    tensors = [alone, viewed, detached, saved, torch.from_numpy(torch.ones(3).numpy())]
    assert [*map(id, torch_storage.used_elsewhere(tensors))] == [*map(id, tensors[1:])]
    assert (torch_storage.base_of(view) is viewed, torch_storage.base_of(alone)) == (True, None)
    del loss
    assert torch_storage.used_elsewhere([alone, view, detached, alias, saved]) == []

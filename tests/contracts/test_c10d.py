"""torch.distributed's private parts, its flight recorder and its stacks."""

import contextlib
import inspect
import os
import socket
import sys
from datetime import timedelta
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

from ddp_notebook._compat import (
    c10d,
    features,
    flight_recorder,
    native,
    patches,
    torch_ddp,
    torch_frames,
)
from ddp_notebook.records.snapshots import Comm


@pytest.mark.parametrize("feature", features.ALL)
def test_every_feature_has_what_it_needs(feature):
    assert features.unavailable(feature) == ""
    assert features.missing_at_start() == set()


def test_a_feature_that_was_given_up_says_why(monkeypatch):
    monkeypatch.setattr(features, "_faults", {})
    with features.given_up_on_error("splits"):
        raise KeyError("moved")
    assert "KeyError: 'moved'" in features.unavailable("splits")


@pytest.mark.parametrize("chosen", [False, True])
def test_the_cpp_log_is_muted_unless_its_level_was_chosen(capfd, monkeypatch, chosen):
    def logs():
        with pytest.raises(dist.DistError):
            dist.TCPStore("127.0.0.1", unused.getsockname()[1], timeout=timedelta(milliseconds=1))
        return "[c10d]" in capfd.readouterr().err

    monkeypatch.setenv("TORCH_CPP_LOG_LEVEL", "WARNING")
    if not chosen:
        monkeypatch.delenv("TORCH_CPP_LOG_LEVEL")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        c10d.mute_log(True)
        assert logs() == chosen
        c10d.mute_log(False)
        assert logs()


def test_groups_are_listed_with_their_ranks_backend_and_timeout(group):
    subgroup = dist.new_group([0], timedelta(seconds=7))
    assert list(c10d.live_groups().items()) == [(group, ("0", (0,))), (subgroup, ("1", (0,)))]
    assert (c10d.members(subgroup), c10d.timeout_of(subgroup)) == ((0,), 7)
    assert (c10d.groups_shared_with({0}), c10d.groups_shared_with({1})) == (2, 0)
    assert (c10d.backend_of(group), c10d.is_streamed(group)) == ("gloo", False)
    assert c10d.is_hooked(group) == c10d.has_hooked_recorders()


def test_the_default_group_can_be_set_aside_for_another(group):
    with c10d.default_group_set_aside():
        assert not dist.is_initialized()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        made = [dist.group.WORLD, dist.new_group([0])]
        assert [c10d.is_alone(each.group_name) for each in (group, *made)] == [False, True, True]
        assert list(c10d.live_groups()) == [group, *made]
    assert (dist.group.WORLD, list(c10d.live_groups())) == (group, [group])
    assert dist.new_group([0]).group_name == "1"


def test_a_group_can_be_hidden_from_functional_collectives(group):
    def reduce():
        return torch.ops._c10d_functional.all_reduce(torch.ones(1), "sum", group.group_name)

    with c10d.groups_hidden_from_lookups(), pytest.raises(RuntimeError, match="Could not resolve"):
        reduce()
    assert torch.ops._c10d_functional.wait_tensor(reduce()).item() == 1


def test_the_watchdog_is_awaited_where_there_is_one(group):
    assert callable(group._wait_for_pending_works)
    assert c10d.await_watchdog(group) is None  # Gloo's raises


def test_a_collective_tells_whether_it_is_for_the_cpu(group):
    assert c10d.takes_cpu(dist.group.WORLD)
    options = dist.BarrierOptions()
    options.device = torch.device("cuda", 0)
    calls = ([[torch.ones(1)]], {}), ([[torch.ones(1, device="meta")]], {}), ((), {"opts": options})
    assert [c10d.is_for_the_cpu(each) for each in calls] == [True, False, False]


def test_an_operator_that_the_user_calls_is_told_from_one_inside_a_layer():
    seen = []

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "bernoulli_" in func.name():
                seen.append(torch_frames.is_called_by_name("bernoulli_", sys._getframe(1)))
            return func(*args, **kwargs or {})

    with Watch():
        nn.functional.dropout(torch.ones(3).bernoulli_(0.5))
    assert seen == [True, False]


def test_a_hook_can_tell_that_autograd_is_calling():
    seen, leaf = [torch_frames.autograd_is_calling()], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: seen.append(torch_frames.autograd_is_calling()))
    leaf.sum().backward()
    assert seen == [False, True]


def test_functional_collectives_can_be_wrapped(group):
    import torch.distributed._functional_collectives as functional

    seen = []

    def note(issue, own, kind, inputs):
        assert own.group_name == group.group_name
        seen.append((kind, [len(each) for each in inputs]))
        return issue()

    kernels = c10d.wrap_functional_collectives("cpu", note)
    try:
        assert functional.all_reduce(torch.ones(2), "sum", group).tolist() == [1, 1]
        assert functional.broadcast(torch.ones(2), 0, group).tolist() == [1, 1]
        for each in functional.all_reduce_coalesced([torch.ones(1), torch.ones(3)], "sum", group):
            each.tolist()
        names = ("_dtensor::shard_dim_alltoall", "_c10d_functional::reduce_scatter_tensor_out")
        assert all(torch._C._dispatch_has_kernel_for_dispatch_key(each, "CPU") for each in names)
    finally:
        for each in kernels:
            each._destroy()
    assert seen == [("all_reduce", [2]), ("broadcast", [2]), ("all_reduce", [1, 3])]


def test_a_model_tells_whether_it_joins(group):
    ddp = nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    assert not torch_ddp.takes_uneven_inputs(ddp)
    with ddp.join():
        assert torch_ddp.takes_uneven_inputs(ddp)


def test_a_group_counts_its_operations(group):
    before = c10d.sequence_number(group)
    dist.all_reduce(torch.ones(1))
    assert c10d.sequence_number(group) == before + 1


def test_the_names_of_new_groups_can_be_chosen(group):
    c10d.set_group_count(5)
    assert (dist.new_group([0]).group_name, c10d.group_count()) == ("5", 6)
    with c10d.naming_next_group("old"):
        assert dist.new_group([0]).group_name == "old"


def collective_methods():
    return [name for _, name in patches.collectives.places()]


def test_making_a_group_goes_through_the_functions_that_we_wrap(group, calls_through):
    made = calls_through(patches.new_group.wrap, c10d.module, "_new_process_group_helper")
    timeouts = calls_through(patches.default_timeout.wrap, c10d.module, "_get_default_timeout")
    dist.new_group([0])
    size, own_rank, ranks, backend, store, name = c10d.new_group_arguments(*made[0])
    assert (size, own_rank, ranks, backend, name) == (1, 0, (0,), "gloo", "1")
    assert isinstance(store, dist.Store)
    assert timeouts


def test_a_subgroup_asks_for_a_group_to_split_from(group, calls_through):
    original = c10d.module._get_split_source
    seen = calls_through(patches.split_source.wrap, c10d.module, "_get_split_source")
    takes = len(inspect.signature(original).parameters)  # torch 2.16 also takes the backend
    c10d.module._get_split_source(*(group, "gloo")[:takes])
    assert seen
    assert "_get_split_source(" in inspect.getsource(c10d.module)


def test_the_env_rendezvous_asks_whether_a_store_exists(calls_through, monkeypatch):
    module = import_module("torch.distributed.rendezvous")
    seen = calls_through(patches.store_exists.wrap, module, "_torchelastic_use_agent_store")
    monkeypatch.setattr(module, "TCPStore", Mock())
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"})
    next(dist.rendezvous("env://", 0, 1))
    assert seen


def test_batches_futures_and_buffers_go_through_the_functions_that_we_wrap(group, calls_through):
    futures = calls_through(patches.future_wait.wrap, torch._C.Future, "wait")
    buffers = calls_through(patches.buffer_broadcast.wrap, dist, "_broadcast_coalesced")
    starts = calls_through(patches.batch_start.wrap, dist.ProcessGroup, "_start_coalescing")
    ends = calls_through(patches.batch_end.wrap, dist.ProcessGroup, "_end_coalescing")
    dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    model = DistributedDataParallel(nn.BatchNorm1d(2))
    buffers.clear()
    model(torch.ones(2, 2))
    assert futures
    assert buffers[0][0][0] is group
    for seen, name in ((starts, "_start_coalescing"), (ends, "_end_coalescing")):
        with contextlib.suppress(RuntimeError):  # Gloo may have no batches
            getattr(group, name)(torch.device("cpu"))
        assert seen
        assert f".{name}(" in inspect.getsource(c10d.module._coalescing_manager)


def test_the_collectives_are_found_among_a_groups_methods():
    wanted = {"allreduce", "allgather", "alltoall_base", "barrier", "broadcast", "reduce_scatter"}
    assert wanted <= set(collective_methods())
    assert not {"send", "recv", "abort"} & set(collective_methods())


@pytest.mark.parametrize(
    ("call", "kind", "shapes"),
    [
        (lambda x: dist.all_reduce(x), "all_reduce", [(2,)]),
        (lambda x: dist.reduce(x, 0), "reduce", [(2,)]),
        (lambda x: dist.broadcast(x, 0), "broadcast", [(2,)]),
        (lambda x: dist.all_gather([x.clone()], x), "all_gather", [(2,)]),
        (lambda x: dist.all_gather_into_tensor(x.clone(), x), "all_gather", [(2,)]),
        (lambda x: dist.gather(x, [x.clone()], 0), "gather", [(2,)]),
        (lambda x: dist.scatter(x, [x.clone()], 0), "scatter", [(2,)]),
        (lambda x: dist.reduce_scatter(x, [x.clone()]), "reduce_scatter", [(2,)]),
        (lambda x: dist.reduce_scatter_tensor(x, x.clone()), "reduce_scatter", [(2,)]),
        (lambda x: dist.all_to_all_single(x.clone(), x), "all_to_all", [(2,), (2,)]),
        (lambda x: dist.barrier(), "barrier", []),
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_users_collective_shows_its_tensors(group, call, kind, shapes):
    seen = []

    def noting(original):
        def method(group, *args, **kwargs):
            name, tensors = c10d.collective_tensors(original.__name__, args, 1)
            called = torch_frames.users_collective(sys._getframe(1))
            seen.append((name, [each.shape for each in tensors], called and called[:6]))
            return original(group, *args, **kwargs)

        return method

    with patches.collectives.replaced(noting):
        call(torch.ones(2))
        assert seen == [(kind, shapes, kind[:6])]
        x = torch.ones(2, requires_grad=True)
        x.register_hook(lambda _: call(torch.ones(2)))
        x.sum().backward()
    assert seen[1:] == [(kind, shapes, None)]


def test_a_receive_can_tell_its_source():
    work = Mock(spec=dist.Work)
    work._source_rank.return_value = 3
    assert c10d.source_of(work) == 3


def test_groups_can_be_aborted_and_dropped(group):
    assert not c10d.revoke(c10d.communicator_of(group))  # Gloo has none
    group.abort()
    c10d.discard_groups(untouched=[])
    assert (dist.is_initialized(), c10d.group_count(), c10d.live_groups()) == (False, 0, {})


@pytest.mark.nccl
@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")
def test_the_nccl_backend_has_what_we_call(group):
    """The tests on simulated GPUs check how these behave."""
    nccl = dist.ProcessGroupNCCL
    assert hasattr(nccl, "get_error")
    assert set(c10d._ERRORS) <= set(c10d.native.ErrorType.__members__)
    assert c10d.error_of(group) == ""
    assert hasattr(nccl.Options(), "global_ranks_in_group")
    c10d.fill_rank_list(group)
    assert c10d._main_backend(group).options.global_ranks_in_group == [0]
    assert any(issubclass(nccl, kind) for kind, _ in patches.connecting.places())
    assert hasattr(nccl, "_comm_ptr") or hasattr(nccl, "comm_ptr")
    assert native.function("ncclGetVersion")
    dump = native.string_from(native.function(flight_recorder._NCCL_DUMP), True, False, False)
    assert dump == c10d.native._dump_nccl_trace(True, False, False)


def test_each_method_of_a_group_has_its_kind():
    methods = (
        "allreduce_coalesced",
        "_allgather_base",
        "alltoall_base",
        "reduce_scatter",
        "reduce",
    )
    kinds = ["all_reduce", "all_gather", "all_to_all", "reduce_scatter", "reduce"]
    assert list(map(c10d.collective_kind, methods)) == kinds
    assert all(hasattr(dist.ProcessGroup, method) for method in methods)


def test_a_join_and_a_backward_may_stand_in_for_ddp():
    codes = (Join.__exit__.__code__, torch.autograd.graph._engine_run_backward.__code__)
    assert all(torch_frames.may_stand_in([code]) for code in codes)
    assert not torch_frames.may_stand_in([sys._getframe().f_code])


def test_gloo_says_nothing_of_a_new_group(group, capfd):
    capfd.readouterr()
    with c10d.without_gloos_greeting():
        dist.new_group()
        os.write(1, b"kept\n")
    assert capfd.readouterr().out == "kept\n"


def test_the_flight_recorder_describes_a_collective(group, restore):
    restore(dist.ProcessGroup, *collective_methods())
    recorder = flight_recorder.Recorder()
    dist.all_reduce(torch.ones(2, 3))
    line = sys._getframe().f_lineno - 1
    [entry] = recorder.entries([group], stacks=True)
    assert isinstance(entry, flight_recorder.Entry)
    found = entry.operation(lambda frames: str((__file__, line) in frames))
    assert (found.kind, found.comm, found.number) == ("all_reduce", Comm("0", (0,)), 1)
    assert (found.payload, found.elements) == ("float32[2, 3]", "float32 6")
    assert (found.background, found.place, entry.by_autograd) == (False, "True", False)
    assert {"retired", "state"} <= entry.raw.keys()

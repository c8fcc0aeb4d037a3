"""DDP's private parts, its reducer, and what its stacks look like."""

import contextlib
import copy
import inspect
import os
import sys
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.algorithms.ddp_comm_hooks.optimizer_overlap_hooks import _hook_then_optimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from ddp_notebook._compat import patches, torch_ddp, torch_frames

X = torch.ones(2, 512)


def train(ddp, steps):
    for _ in range(steps):
        ddp(X).sum().backward()


def layout(ddp):
    positions = {id(p): i for i, p in enumerate(ddp.parameters())}
    buckets = torch_ddp.reducer_buckets(ddp, list(ddp.parameters()))
    return [[positions[id(p)] for p in bucket] for bucket in buckets]


def stack():
    return [frame.f_code for frame, _ in traceback.walk_stack(sys._getframe(1))]


@pytest.fixture
def arguments(calls_through):
    """The calls that make a reducer. Ask for this before `ddp`."""
    return calls_through(patches.new_reducer.wrap, DDP, "_ddp_init_helper")


def test_the_settings_can_be_read(group):
    plain, chosen = DDP(nn.Linear(1, 1)), DDP(nn.Linear(1, 1), bucket_cap_mb=2, static_graph=True)
    assert torch_ddp.bucket_caps(plain) == (2**20, 25 * 2**20)
    assert torch_ddp.bucket_caps(chosen) == (2 * 2**20,)
    assert torch_ddp.changed_keywords(plain) == {}
    assert torch_ddp.changed_keywords(chosen) == {"static_graph": True}
    assert torch_ddp.unportable_settings(plain) == []
    assert plain._use_python_reducer is torch_ddp.uses_python_reducer(plain) is False
    assert not torch_ddp.finalizes_by_hand(plain)
    assert {"reducer", "logger"} <= vars(plain).keys() - torch_ddp.wrapper_attributes(plain).keys()
    plain.device_ids = [0]
    torch_ddp.move_wrapper(plain, torch.device("cuda", 1))
    assert (plain.device_ids, plain.output_device) == ([1], 1)


@pytest.mark.filterwarnings("ignore:`broadcast_buffers` is deprecated")
@pytest.mark.parametrize("keyword", torch_ddp.BUFFER_KEYWORDS)
def test_the_keyword_that_turned_off_the_sync_of_buffers_is_seen(group, restore, keyword):
    if keyword not in inspect.signature(DDP).parameters:
        pytest.skip(f"this torch has no {keyword}")
    restore(DDP, "_ddp_init_helper")
    patches.new_reducer.wrap(lambda f, ddp, *a: (torch_ddp.note_buffer_keyword(ddp), f(ddp, *a)))
    ddp = DDP(nn.Linear(1, 1), **{keyword: False})
    assert torch_ddp.changed_keywords(ddp) == {keyword: False}
    assert torch_ddp.changed_keywords(copy.deepcopy(ddp)) == {keyword: False}


def test_hooks_can_be_read_and_handed_on(group):
    old, new, built_in, also = (DDP(nn.Linear(512, 1)) for _ in range(4))
    assert not torch_ddp.has_hooks(old)
    old.register_comm_hook(group, default_hooks.allreduce_hook)
    assert torch_ddp.comm_hooks(old) == [(default_hooks.allreduce_hook, group)]
    assert not torch_ddp.steps_an_optimizer(default_hooks.allreduce_hook)
    assert torch_ddp.steps_an_optimizer(_hook_then_optimizer(default_hooks.allreduce_hook, None))
    old.register_forward_hook(lambda *_: "replaced")
    torch_ddp.copy_plain_hooks(old, new)
    assert new(X) == "replaced"
    built_in._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    torch_ddp.copy_plain_hooks(built_in, also)
    assert torch_ddp.has_hooks(also)


def test_the_buckets_are_rebuilt_once_and_can_be_read_at_any_step(ddp):
    assert not torch_ddp.has_rebuilt_buckets(ddp)
    assert not torch_ddp.buckets_are_final(ddp)
    assert sorted(i for bucket in layout(ddp) for i in bucket) == [0, 1, 2]
    for steps in (2, 2):
        train(ddp, steps)
        assert layout(ddp) == [[2], [1], [0]]
    assert torch_ddp.has_rebuilt_buckets(ddp)
    assert torch_ddp.buckets_are_final(ddp)


def test_a_reducer_can_be_released_and_built_with_our_buckets(arguments, ddp):
    def build():
        with torch_ddp.bucketed([2**20, 2**21], [[0, 2], [1]]):
            torch_ddp.build_reducer(ddp, arguments[0][0][1:])
        return ddp

    torch_ddp.release_reducer(ddp, build)
    assert not torch_ddp.has_reducer(ddp)
    assert layout(ddp) == [[0, 2], [1]]
    assert torch_ddp.has_reducer(ddp)
    train(ddp, 2)
    assert layout(ddp) == [[2], [1, 0]]
    named = inspect.signature(type(ddp)).parameters
    assert torch_ddp.takes_cap_list() == ("bucket_cap_mb_list" in named)
    torch_ddp.defer_reducer(ddp, build)
    assert not torch_ddp.has_reducer(ddp)


def test_a_new_reducer_keeps_the_hook_with_a_new_state(arguments, ddp):
    def hook(state, bucket):
        state.append(bucket.index())
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    assert torch_ddp.hook_module(ddp) is None
    ddp.register_comm_hook(old := [], hook)
    assert torch_ddp.hook_module(ddp) == ""
    assert torch_ddp.hook_state(ddp) is old
    torch_ddp.swap_hook_states(ddp, {id(old): (new := [])})
    torch_ddp.detach_reducer(ddp)
    ddp.module(X).sum().backward()
    assert old == []
    torch_ddp.build_reducer(ddp, arguments[0][0][1:])
    train(ddp, 1)
    assert (old, bool(new)) == ([], True)


def test_a_half_done_backward_names_the_gradients_that_it_lacks(ddp):
    assert torch_ddp.awaited_gradients(ddp) is None
    ddp.module.forward = lambda x: ddp.module[0](ddp.module[2](x))
    train(ddp, 1)
    assert torch_ddp.awaited_gradients(ddp) == [1]


def test_the_forward_goes_through_the_methods_that_we_replace(group, restore):
    restore(DDP, "_inside_ddp_forward")
    seen = []
    torch_ddp.before_each_forward(seen.append)
    ddp = torch_ddp.CompilingDDP(nn.Linear(512, 1))
    ddp._compiled = lambda module, x: (seen.append(torch_ddp.active_ddp()), module(x))[1]
    train(ddp, 1)
    assert (seen, torch_ddp.active_ddp()) == ([ddp, ddp], None)
    DDP._active_ddp_module = ddp
    torch_ddp.leave_forward()
    assert torch_ddp.active_ddp() is None


def test_a_reducer_is_told_of_a_forward_that_it_missed(group):
    ddp = DDP(nn.Linear(512, 1))
    ddp.reducer = mock.Mock(wraps=ddp.reducer)
    with ddp.no_sync():
        torch_ddp.begin_forward(ddp)
    torch_ddp.begin_forward(ddp)
    ddp.reducer.prepare_for_forward.assert_called_once_with()


def test_the_rooted_calls_name_their_root_src_or_dst():
    for name in torch_frames.ROOTED_CALLS:
        assert {"src", "dst"} & set(inspect.signature(getattr(dist, name)).parameters)


def test_stacks_tell_the_part_of_ddp_that_communicates(group, restore):
    restore(dist, "_broadcast_coalesced")
    stages, original = [], dist._broadcast_coalesced
    dist._broadcast_coalesced = lambda *args: (stages.append(stack()), original(*args))[1]
    ddp = DDP(nn.BatchNorm1d(512))
    (output := ddp(X)).register_hook(lambda _: stages.append(stack()))
    output.sum().backward()
    assert all(map(os.path.exists, torch_frames._LOADER_STAGES))
    assert list(map(torch_frames.ddp_stage, stages)) == ["constructor", "buffers", "backward"]
    assert any(map(torch_frames.is_backward, stages[2]))
    assert all(any(map(torch_frames.is_in_a_step, stage)) for stage in stages)
    assert not any(map(torch_frames.is_in_a_step, stack()))
    assert torch_frames.waits_natively(stages[1][1])
    assert not torch_frames.waits_natively(stages[1][0])


def test_the_error_for_a_half_done_backward_comes_from_the_start_of_forward(ddp):
    ddp.module.forward = lambda x: ddp.module[0](x)
    train(ddp, 1)
    with pytest.raises(RuntimeError, match="Expected to have finished reduction") as raised:
        train(ddp, 1)
    frames = [frame for frame, _ in traceback.walk_tb(raised.tb)]
    assert ddp in map(torch_frames.ddp_starting_forward, frames)
    assert torch_frames.ddp_stage([frame.f_code for frame in reversed(frames)]) == "buckets"


def test_stacks_tell_the_collective_that_the_user_called(group, restore):
    restore(dist.ProcessGroup, "allreduce")
    seen = []
    dist.ProcessGroup.allreduce = lambda *_: seen.extend(stack())
    with contextlib.suppress(AttributeError):
        dist.all_reduce(torch.ones(1))
    assert torch_frames.c10d_call(seen) == "all_reduce"
    assert torch_frames.is_c10d_call(seen[1])
    assert torch_frames.is_distributed(seen[1])


def test_stacks_tell_where_an_interrupt_is_unsafe():
    seen = []
    torch.optim.SGD([nn.Parameter(torch.ones(1))]).step(lambda: seen.extend(stack()))
    assert torch_frames.is_unsafe_to_interrupt(seen)
    assert not torch_frames.is_unsafe_to_interrupt(stack())
    making = inspect.unwrap(dist.distributed_c10d._new_process_group_helper).__code__
    assert torch_frames.is_unsafe_to_interrupt([making])


def test_synchronizing_a_device_is_told_from_synchronizing_a_stream():
    for function in (torch.cuda.synchronize, torch.accelerator.synchronize):
        assert torch_frames.synchronizes_device(function.__code__)
    assert not torch_frames.synchronizes_device(torch.cuda.Stream.synchronize.__code__)


def test_the_files_that_stand_for_activities_exist():
    for path in (*torch_frames.ACTIVITIES.values(), torch_frames._EVAL_FRAME):
        with open(path) as file:
            assert file.readline()


def test_a_forwards_arguments_are_on_its_stack(ddp):
    seen = []
    ddp.module.register_forward_pre_hook(
        lambda *_: seen.append(torch_frames.ddp_inputs(sys._getframe()))
    )
    ddp(X)
    assert seen == [((X,), {})]
    assert torch_frames.ddp_inputs(sys._getframe()) is None


def test_a_reducers_arguments_can_be_found_again(arguments, ddp):
    [((_, *seen), _)] = arguments
    parameters, *rest = torch_ddp.reducer_arguments(ddp)
    assert (list(map(id, parameters)), rest) == (list(map(id, seen[0])), seen[1:])


def test_the_rebuild_can_come_before_the_second_forward(ddp):
    torch_ddp.rebuild_buckets(ddp)
    assert not torch_ddp.has_rebuilt_buckets(ddp)
    train(ddp, 1)
    torch_ddp.rebuild_buckets(ddp)
    early = layout(ddp)
    assert torch_ddp.has_rebuilt_buckets(ddp)
    train(ddp, 3)
    assert layout(ddp) == early


@pytest.mark.parametrize("builtin", [False, True])
def test_a_wrapper_can_lose_the_hooks_that_it_was_given(arguments, ddp, builtin):
    made_from = torch_ddp.reducer_arguments(ddp)
    held, undo = torch_ddp.note_hooks(ddp)
    handle = ddp.register_forward_hook(print)
    assert any(handle.id in each for each in held)
    handle.remove()
    if builtin:
        ddp._register_builtin_comm_hook(dist.BuiltinCommHookType.ALLREDUCE)
    else:
        ddp.register_comm_hook(None, default_hooks.allreduce_hook)
    torch_ddp.release_reducer(ddp, lambda: ddp)
    undo()
    torch_ddp.build_reducer(ddp, made_from)
    assert not torch_ddp.has_hooks(ddp)
    ddp.register_comm_hook(None, default_hooks.allreduce_hook)

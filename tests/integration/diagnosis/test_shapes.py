"""Collectives whose tensors differ between ranks, and correct code that looks like them."""

import pytest

SETUP = """
kept = f'only rank {rank} has this'
def ones(*sizes, **options):
    return torch.ones(*sizes, device=device, **options)
def each(tensor):
    return [torch.empty_like(tensor) for _ in range(world_size)]
n = 11 if rank == 1 else 10
p, whole = ones(n), ones(n * world_size)
"""
SIZES = ("float32[10] on rank", "float32[11] on rank 1")


def assert_reported(ranks, code, words, culprits=None):
    text = ranks.fault(SETUP + code, "deadlock", culprits or ranks.all)
    assert "tensors that do not match" in text
    assert [each for each in words if each not in text] == []
    assert ranks.values("kept") == [f"only rank {rank} has this" for rank in ranks.all]
    return text


def test_predictions_of_different_lengths(ranks):
    text = assert_reported(ranks, "dist.all_gather(each(p), p)", ("all_gather was given", *SIZES))
    assert "use dist.all_gather_object" in text
    ranks.ddp("got = [None] * world_size; dist.all_gather_object(got, p.cpu())")
    assert ranks.assert_equal("[len(each) for each in got]") == ranks.values("n")
    ranks.assert_trains_on()


def test_a_broadcast_to_a_tensor_of_another_size(ranks):
    # The source may have finished, and so may the ranks that agree with it.
    text = ranks.fail(f"%%ddp{SETUP}dist.broadcast(p, 1)").traceback
    assert all(each in text for each in (*SIZES, "use dist.broadcast_object_list"))
    ranks.ddp("got = [p.cpu()]; dist.broadcast_object_list(got, 1)")
    assert ranks.assert_equal("len(got[0])") == 11


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("work = dist.all_reduce(p, async_op=True)", SIZES),
        ("dist.all_gather_into_tensor(whole, p)", SIZES),
        ("dist.reduce_scatter(p, each(p))", SIZES),
        ("dist.all_reduce(x.int() if rank == 1 else x)", ["int32[3] on rank 1"]),
        ("dist.all_reduce(ones(2, 3) if rank == 1 else ones(3, 2))", ["float32[2, 3] on rank 1"]),
    ],
)
def test_other_mismatches(ranks, code, words):
    assert_reported(ranks, code, words)


def test_an_all_to_all(ranks):
    code = "dist.all_to_all_single(whole.clone(), whole)"
    assert "which expects float32[11]" in ranks.fail(f"%%ddp{SETUP}{code}").traceback
    ranks.ddp("""
sizes = [None] * world_size; dist.all_gather_object(sizes, n)
dist.all_to_all_single(got := ones(sum(sizes)), whole * rank, sizes)""")
    assert ranks.assert_equal("got.tolist()")[9:21] == [0] + [1] * 11


def test_a_subgroup_after_transfers_and_many_collectives(ranks):
    code = """
two = dist.new_group([0, 1])
if rank < 2:
    dist.recv(x, 0, two) if rank else dist.send(x, 1, two)
    dist.all_reduce(p, group=two)
    for _ in range(20): dist.all_reduce(x, group=two)"""
    assert_reported(ranks, code, SIZES, [0, 1])


def test_correct_code_is_left_alone(ranks):
    code = """
import torch.distributed._functional_collectives as fc
dist.all_reduce(ones(()) if rank else ones(1))
dist.broadcast(ones(6) if rank else ones(2, 3), 0)
if rank: dist.all_reduce(ones(4))
else: fc.all_reduce(ones(4), 'sum', dist.group.WORLD).sum().item()
if rank < 2: dist.recv(x, 0) if rank else dist.send(x, 1)
for size in range(1, 9): dist.all_reduce(ones(size))
if dist.get_backend() == 'nccl':
    dist.all_gather([ones(r + 1) for r in range(world_size)], ones(rank + 1))
if rank: hold('issued')
works = [dist.all_reduce(ones(size), async_op=True) for size in range(1, 9)]
open('issued', 'w').close()
for work in works: work.wait()"""
    assert ranks.ddp(SETUP + code).lines == []


def test_the_store_does_not_grow_and_ddp_and_fsdp_do_not_use_it(ranks):
    ranks.ddp("""
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
def keys():
    dist.barrier()
    count = dist.group.WORLD.get_group_store().num_keys()
    dist.barrier()
    return count
hooked = DDP(Net(8).to(device))
hooked.register_comm_hook(None, lambda state, bucket: allreduce_hook(state, bucket))
sharded = fully_shard(Net(8).to(device), mesh=init_device_mesh(device.type, (world_size,)))
counts = [keys()]
for net in (hooked, sharded): train(net, torch.optim.SGD(net.parameters(), 0.1), 3, 8)
counts.append(keys())
for _ in range(2):
    for size in range(1024): dist.broadcast(x[: 1 + size % 3], 0)
    counts.append(keys())
del hooked, sharded, net""")
    before, trained, filled, later = ranks.values("counts")[0]
    assert before == trained < filled == later

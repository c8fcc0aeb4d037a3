"""Operations whose tensors or callers differ between ranks, and correct code that is like them."""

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
HELPERS = """
import itertools
import torch.distributed._functional_collectives as fc
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
flag = f"flag {next(globals().setdefault('tests', itertools.count()))}"
def tell(*_): open(flag, 'w').close()
def total(tensor): dist.all_reduce(tensor); return tensor + 1
def on_device(net, hook=None, **options):
    net = DDP(net.to(device), **options)
    if hook: net.register_comm_hook(None, hook)
    return net
def plain(net=None, **options):
    net = on_device(net or Net(8), **options)
    train(net, torch.optim.SGD(net.parameters(), 0.1), 2, 8)
    return net
def backward(net, width=8, begun=lambda _: None):
    loss = net(batch(width)).sum(); loss.register_hook(begun); loss.backward()
"""
on_gloo = pytest.mark.parametrize("_shared_ranks", ["gloo"], indirect=True, ids=[""])


@pytest.fixture(autouse=True)
def _definitions(ranks):
    ranks.ddp(SETUP + HELPERS)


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


@pytest.mark.parametrize("call", ["send", "isend"])
def test_a_send_of_another_size(ranks, call):
    # The receiver has the smaller tensor with send, and the larger with isend.
    source = int(call == "send")
    code = f"""
if dist.get_backend() == 'gloo': p = p.cpu()
if rank == {source}: work = dist.{call}(p, {1 - source})
if rank == {1 - source}: dist.recv(p, {source})"""
    sizes = f"Rank {source} sends float32[{10 + source}]", f"which expects float32[{11 - source}]"
    assert "dist.send_object_list" in assert_reported(ranks, code, sizes, [0, 1])
    ranks.ddp("""
got = [p.cpu()]
if rank < 2: dist.send_object_list(got, 0) if rank else dist.recv_object_list(got, 1)""")
    assert ranks.values("len(got[0])")[:2] == [11, 11]


def test_transfers_in_any_order_are_left_alone(ranks):
    code = """
gloo, works = dist.get_backend() == 'gloo', []
def part(n): return torch.ones(n, device='cpu' if gloo else device)
if rank < 2:
    ops = (dist.isend, part(1 + rank)), (dist.irecv, part(2 - rank))
    for work in dist.batch_isend_irecv([dist.P2POp(*op, 1 - rank) for op in ops]): work.wait()
if gloo and rank == 1:
    works = [dist.isend(part(n), 0, tag=tag) for n, tag in ((2, 7), (3, 8), (4, 8), (5, 8))]
elif gloo and rank == 0:
    dist.recv(part(3), tag=8)
    works = [dist.irecv(part(n), 1, tag=tag) for n, tag in ((4, 8), (2, 7), (5, 8))]
for work in works: work.wait()"""
    assert ranks.ddp(code).lines == []


def assert_clashes(ranks, code):
    text = ranks.fault(code, "deadlock", ranks.all)
    assert "issued operations that do not match" in text
    assert ranks.values("kept") == [f"only rank {rank} has this" for rank in ranks.all]
    return text


def test_a_total_after_fewer_batches(ranks):
    loop = "train(model, opt, 2 if rank == 1 and uneven else 3); dist.all_reduce(x); x.cpu();"
    text = assert_clashes(ranks, f"uneven = True\n{loop}")
    assert "all_reduce of float32[3]" in text
    assert "Give all as many batches" in text
    assert ranks.ddp(f"uneven = False\n{loop}").lines == []
    ranks.assert_trains_on()


@pytest.mark.parametrize(
    "code",
    [
        "if rank: backward(model, 512, tell)\nelse: hold(flag); dist.all_reduce(x)",
        "if rank: hold(flag); train(model, opt)\nelse: dist.all_reduce(x, async_op=True); tell()",
    ],
)
def test_either_may_come_first(ranks, code):
    assert "(backward)" in assert_clashes(ranks, code)
    ranks.assert_trains_on()


@pytest.mark.parametrize(
    ("made", "ours", "theirs"),
    [
        ("plain(nn.BatchNorm1d(8))", "dist.broadcast(x, 1)", "backward(net)"),
        ("plain(); net.register_comm_hook(None, allreduce_hook)", "dist.all_reduce(x)", None),
        (
            "plain(find_unused_parameters=True)",
            "dist.all_reduce(x, async_op=True); tell()",
            "hold(flag); backward(net)",
        ),
        ("plain()", "backward(model, 512)", None),
        (
            "plain(); other = plain(); two = lambda: [m(batch(8)).sum() for m in (net, other)]",
            "two()[0].backward(); dist.all_reduce(x)",
            "[loss.backward() for loss in two()]",
        ),
        ("plain()", "dist.reduce_scatter_tensor(ones(1), ones(world_size))", None),
        ("plain(process_group=(g := dist.new_group()))", "dist.all_reduce(x, group=g)", None),
        ("None", "dist.all_gather(each(x), x)", "plain()"),
        ("None", "dist.all_gather(each(x), x)", "dn.save('saved', x=x)"),
    ],
)
def test_other_calls_that_meet(ranks, made, ours, theirs):
    ranks.ddp(f"net = {made}")
    assert_clashes(ranks, f"if rank: {theirs or 'backward(net)'}\nelse: {ours}")
    ranks.ddp("del net")


@pytest.mark.parametrize(
    ("net", "steps", "call"),
    [
        ("Net(8)", 3, "dist.all_reduce(ones(216) * 1e30)"),  # as large as the only bucket
        ("Net(8)", 3, "dist.barrier()"),
        ("Net(8)", 3, "torch.compile(total, backend='aot_eager')(ones(216) * 1e30)"),
        ("Net(8)", 3, "dist.broadcast(ones(216) * 1e30, 0)"),
        ("Net(8)", 1, "dist.all_gather(each(x), x * 1e30)"),  # against the rebuild of the buckets
        ("Net(8), static_graph=True", 2, "dist.broadcast(x * 1e30, 0)"),
        ("nn.BatchNorm1d(8)", 3, "dist.broadcast(ones(16) * 1e30, 0)"),
        ("nn.BatchNorm1d(8)", 3, "fc.broadcast(ones(16) * 1e30, 0, dist.group.WORLD).tolist()"),
        ("Net(8), allreduce_hook", 1, "dist.broadcast(x * 1e30, 0)"),
        ("Net(8), allreduce_hook", 3, "dist.all_reduce(ones(216) * 1e30)"),
        ("Net(8), allreduce_hook", 3, "fc.all_reduce(ones(216), 'sum', dist.group.WORLD).tolist()"),
    ],
)
def test_a_collective_after_stopping_early_is_not_taken_for_training(ranks, net, steps, call):
    made = f"""
torch.manual_seed(0); net = on_device({net}); sgd = torch.optim.SGD(net.parameters(), 0.1)
train(net, sgd, {steps}, 8)"""
    ranks.ddp(made)
    expected = ranks.assert_equal("digest(net)")
    text = ranks.fail(f"%%ddp{made}\nif rank: train(net, sgd, 1, 8)\n{call}").traceback
    assert "deadlock" in text
    assert ranks.assert_equal("digest(net)") == expected
    assert ranks.values("all(each.abs().max() < 100 for each in net.buffers())") == [True] * ranks.n
    ranks.ddp("del net, sgd")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("net", "step"),
    [
        ("Net(8), allreduce_hook", "backward(net)"),
        ("Net(8), allreduce_hook, static_graph=True", "backward(net); backward(net)"),
        ("Net(8)", "unseen_backward(net)"),
        ("Net(8)", "backward(net); backward(net); rebuild_again(net)"),
    ],
)
def test_a_rank_that_raises_before_the_buckets_are_rebuilt(ranks, net, step, victim):
    ranks.ddp(f"""
net = on_device({net})
def rebuild_again(net): net._update_process_group(dist.group.WORLD); backward(net)
def unseen_backward(net):  # by any hook of ours
    loss, engine = net(batch(8)).sum(), torch.autograd.Variable._execution_engine
    engine.run_backward((loss,), (ones(()),), False, False, (), True, True)
""")
    ranks.fault(f"{step}\nif rank == {victim}: 1 / 0\nbackward(net)", "raised", [victim])
    ranks.ddp("backward(net); backward(net); del net")


def test_a_backward_on_one_rank_after_a_failed_forward_claims_nothing(ranks):
    ranks.ddp("""
net = on_device(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
try: net(batch(5))
except RuntimeError: pass
if rank == 0: hold(flag); net.module(batch(8)).sum().backward(); net.zero_grad()
work = dist.all_reduce(ones(3), async_op=True); tell(); work.wait()
for _ in range(3): backward(net)
del net""")


def test_a_full_tensor_after_stopping_early_is_not_taken_for_a_shard(ranks):
    ranks.ddp("""
from torch.distributed.fsdp import fully_shard
net = Net(8).to(device)
fully_shard(net, mesh=dist.device_mesh.init_device_mesh(device.type, (world_size,)))
backward(net); whole = net.layers[0].weight.full_tensor()""")
    assert_clashes(ranks, "if rank: backward(net)\nnet.layers[0].weight.full_tensor().tolist()")
    ranks.ddp("del net")


def test_a_caught_backward_is_not_blamed_once_training_has_gone_on(ranks):
    code = """
try: backward(nn.Linear(8, 1, device=device), 8, lambda _: None if rank else 1 / 0)
except ZeroDivisionError: pass
train(model, opt, 2 + bool(rank)); dist.all_reduce(x); x.cpu()"""
    text = assert_clashes(ranks, code)
    assert "Give all as many batches" in text
    assert "It began on" not in text


def test_a_collective_after_a_caught_backward_is_not_taken_for_its_last_bucket(ranks):
    before = ranks.assert_equal()
    text = ranks.fail("""%%ddp
def fail(*_): raise torch.OutOfMemoryError('no room')
hook = model.module.layers[0].weight.register_hook(fail if rank == 0 else lambda _: None)
try: train(model, opt)
except torch.OutOfMemoryError: dist.all_reduce(ones(512 * 513) * 1e30)""").traceback
    ranks.ddp("hook.remove()")
    assert "It began on rank 0. A backward ran out of memory, and your code caught" in text
    assert "as many batches" not in text
    assert ranks.assert_equal() == before


@on_gloo  # on a GPU the hook sleeps on autograd's thread, which no Interrupt reaches
def test_an_interrupt_ends_a_call_that_is_held_back(ranks):
    code = """
def stall(_): tell(); time.sleep(600)
if rank: backward(model, 512, stall)
else: hold(flag); print('ready'); dist.all_reduce(x)"""
    ranks.interrupted(code)
    ranks.assert_trains_on()


@pytest.mark.parametrize("first", [0, 1])
def test_a_backward_that_reduces_nothing_is_left_alone(ranks, first):
    code = f"""
net, local = plain(), nn.Linear(8, 1, device=device)
net(batch(8))
if rank == 0:
    if {first}: hold(flag)
    work = dist.all_reduce(x, async_op=True); tell()
else:
    if not {first}: hold(flag)
    backward(local, 8, lambda _: (tell(), time.sleep(0.05))[1])
    work = dist.all_reduce(x, async_op=True)
work.wait(); del net"""
    assert ranks.ddp(code).lines == []


@pytest.mark.parametrize(
    ("before", "local"),
    [
        (
            "net = DDP(nn.Embedding(5, 8, sparse=True).to(device)); net(ones(1).long())",
            "nn.Linear(8, 1, device=device)",
        ),
        (
            "net = plain(); from torch.utils.checkpoint import checkpoint\n"
            "checkpoint(net, batch(8).requires_grad_(), use_reentrant=True).sum().backward()",
            "net.module",
        ),
    ],
)
def test_a_late_backward_beside_an_idle_model_is_left_alone(ranks, before, local):
    code = f"""{before}
if rank: hold(flag); backward({local})
work = dist.all_reduce(x, async_op=True); tell(); work.wait(); del net"""
    assert ranks.ddp(code).lines == []


def test_a_gradient_that_never_comes_is_still_named(ranks):
    code = """
net = Net(8); net.spare = nn.Linear(1, 1); net = DDP(net.to(device))
if rank: hold(flag)
backward(net); work = dist.all_reduce(x, async_op=True); tell(); work.wait()
backward(net)"""
    assert "spare.weight" in ranks.fault(code, "raised", ranks.all)
    ranks.ddp("del net")


def test_training_after_an_early_join_or_a_second_try_is_left_alone(ranks):
    code = """
net = on_device(Net(8))
with net.join():
    for _ in range(1 + rank): backward(net)
for _ in range(3): backward(net)
net.register_comm_hook(None, allreduce_hook)
try: backward(net, 8, lambda _: 1 / 0)
except ZeroDivisionError: backward(net)
dist.all_reduce(x.clone()); del net"""
    assert ranks.ddp(code).lines == []


def test_join_and_collectives_within_backward_are_left_alone(ranks):
    code = """
def averaged(gradient):
    dist.all_reduce(gradient := gradient.clone()); return gradient / world_size
def own_hook(state, bucket):
    work = dist.all_reduce(bucket.buffer().div_(world_size), async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
nets = [plain(nn.BatchNorm1d(8)), plain(find_unused_parameters=True), plain(static_graph=True)]
nets.append(plain())
nets[-1].register_comm_hook(None, own_hook)
for net in nets:
    for _ in range(5):
        dist.all_reduce(x.clone(), async_op=True)
        backward(net, 8, averaged)
        with net.no_sync(): backward(net)
        backward(net)
    with net.join():
        for _ in range(1 + 2 * rank): backward(net)
    dist.all_reduce(x.clone())
del nets, net"""
    assert [line for line in ranks.ddp(code).lines if "find_unused_parameters" not in line] == []

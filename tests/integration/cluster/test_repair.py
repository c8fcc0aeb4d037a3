"""What a recovery repairs, and what it must leave alone."""

import pytest

BEHIND = """
opt.zero_grad(); model(batch()).sum().backward()
if rank == 0: raise ValueError
opt.step()
"""


def test_a_rank_that_missed_a_step_gets_it(ranks):
    ranks.ddp("sched = torch.optim.lr_scheduler.ExponentialLR(opt, 0.9)")
    text = ranks.fault(BEHIND + "sched.step()", "raised", [0])
    assert "Copied model, opt, sched from rank 1 to rank 0" in text
    assert ranks.assert_equal("(sched.last_epoch, opt.param_groups[0]['lr'])") == (
        1,
        0.0009000000000000001,
    )
    ranks.assert_trains_on()


def test_a_rank_that_stopped_inside_a_step_is_never_the_source(ranks):
    ranks.ddp("""
def tear(*_):
    if rank == 0: model.module.layers[0].bias.data += 1; raise ValueError
hook = opt.register_step_post_hook(tear)""")
    assert "from rank 1 to rank 0" in ranks.fault("train(model, opt)", "raised", [0])
    ranks.ddp("hook.remove(); hook = opt.register_step_post_hook(lambda *_: 1 / 0)")
    assert "are suspect" in ranks.fault("train(model, opt)", "raised", ranks.all)
    ranks.ddp("hook.remove()")
    ranks.assert_trains_on()


def test_the_same_typo_everywhere_touches_nothing(ranks):
    before = ranks.values("(id(dist.group.WORLD), id(model.reducer))")
    text = ranks.fault(
        "train(model, opt); model(batch()).sum().backward(); tpyo", "raised", ranks.all
    )
    assert text.endswith("is not defined")
    assert ranks.values("(id(dist.group.WORLD), id(model.reducer))") == before
    assert ranks.values("all(p.grad is not None for p in model.parameters())") == [True] * ranks.n


def test_an_error_halfway_through_backward_on_every_rank(ranks):
    ranks.ddp("""
eager = dn.wrap(Net(), compile=False); eager_opt = torch.optim.SGD(eager.parameters(), lr=0.1)
hook = eager.module.layers[0].weight.register_hook(lambda _: 1 / 0)""")
    ranks.fault("train(eager, eager_opt)", "raised", ranks.all)
    ranks.ddp("hook.remove()")
    ranks.assert_trains_on("eager", "eager_opt")


@pytest.mark.parametrize(
    "wrapped",
    [
        "torch.compile(DDP(Net().to(device)), backend='aot_eager')",
        "DDP(torch.compile(Net().to(device), backend='aot_eager'), gradient_as_bucket_view=True)",
        "DDP(Net().to(device), static_graph=True)",
        "DDP(Net().to(device), find_unused_parameters=True)",
    ],
)
def test_hand_written_ddp_trains_on(ranks, wrapped):
    ranks.ddp(
        f"hand = {wrapped}\nhand_opt = torch.optim.Adam(hand.parameters())\n"
        "train(hand, hand_opt, 3)"
    )
    ranks.fault("train(hand, hand_opt, 1 + bool(rank))", "deadlock", [0])
    ranks.assert_trains_on("hand", "hand_opt")


def test_a_backward_that_is_finalized_by_hand(ranks):
    if not ranks.assert_equal("hasattr(DDP, 'finalize_backward')"):
        pytest.skip("this torch has no finalize_backward")
    ranks.ddp("""
manual = dn.wrap(Net(), compile={'backend': 'aot_eager'}, bucket_cap_mb=1, batched_grad_copy=True)
manual.require_manual_backward_finalization = True""")
    for _ in range(2):
        assert "formed again" not in ranks.ddp("manual(batch()).sum().backward()").text
        ranks.ddp("manual.finalize_backward()")
        ranks.assert_equal("manual.module.layers[0].bias.grad.tolist()")
        ranks.fault("if rank: dist.barrier()", "deadlock", [0])
    switches = "sys.modules['ddp_notebook._compat.torch_ddp'].changed_keywords(manual)"
    assert ranks.assert_equal(switches) == {"batched_grad_copy": True}
    ranks.ddp("del manual")


def test_state_that_differs_on_purpose_is_never_overwritten(ranks):
    ranks.ddp("""
net = Net()
net.register_buffer('seen', torch.tensor(float(rank)))
DDP._set_params_and_buffers_to_ignore_for_model(net, ['layers.0.bias', 'seen'])
own = dn.wrap(net, compile=False); own_opt = torch.optim.Adam(own.parameters())
def private():
    bias = net.layers[0].bias
    return bias[:9].tolist(), own_opt.state[bias]['exp_avg'][:9].tolist(), net.seen.item()
""")
    assert ranks.ddp("train(own, own_opt, 2)").lines == []
    before = ranks.values("private()")
    code = BEHIND.replace("opt", "own_opt").replace("model", "own")
    assert "Copied own, own_opt" in ranks.fault(code, "raised", [0])
    ranks.assert_equal("digest(net.layers[1])")
    after = ranks.values("private()")
    assert after[0] == before[0] != after[1]
    ranks.run("%ddp sync own own_opt --from 1")
    assert ranks.values("private()") == after


def test_zero_shards_are_kept(ranks):
    ranks.ddp("""
from torch.distributed.optim import ZeroRedundancyOptimizer
sharded = dn.wrap(Net(), compile=False)
zero = ZeroRedundancyOptimizer(sharded.parameters(), torch.optim.Adam)
train(sharded, zero, 2)""")
    shard = "digest(nn.Identity(), zero.optim)"
    before = ranks.values(shard)
    ranks.fault(BEHIND.replace("opt", "zero").replace("model", "sharded"), "raised", [0])
    after = ranks.values(shard)
    assert after[0] == before[0]
    assert len(set(after)) == ranks.n
    ranks.assert_equal("digest(sharded)")
    assert ranks.ddp("train(sharded, zero, 2)").lines == []
    assert "sharded" in ranks.refuse("%ddp sync zero")


def test_replicas_that_differed_before_are_left_alone(ranks):
    ranks.ddp("model.module.layers[0].bias.data[rank] += 1")
    text = ranks.fault(BEHIND, "raised", [0])
    assert "differed between the ranks before this cell" in text
    assert len(set(ranks.values("digest(model)"))) == ranks.n
    ranks.run("%ddp sync model opt --from 1")
    ranks.assert_trains_on()


@pytest.mark.parametrize("backend", ["nccl-lazy", "cpu:gloo,cuda:nccl-lazy"])
def test_a_subgroup_on_nccl_lazy_is_refused_on_every_rank(ranks, backend):
    text = ranks.fault(f"dist.new_group([0], backend={backend!r})", "raised", ranks.all)
    assert f"ValueError: backend={backend!r}: a rank that is blocked" in text
    ranks.ddp("g = dist.new_group(); dist.barrier(g); dist.destroy_process_group(g); del g")


def test_subgroups_meshes_and_hooks_keep_working(ranks):
    ranks.ddp("""
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
sub = dist.new_group([0, 1])
def by_default(group=sub): dist.barrier(group)
holder, frozen = {'group': sub}, (dist.group.WORLD,)
mesh = init_device_mesh(device.type, (1, world_size), mesh_dim_names=('a', 'b'))
spread = distribute_tensor(torch.arange(6.0), mesh['b'], [Shard(0)])
calls = []
def counting(group, bucket):
    calls.append(1)
    return allreduce_hook(group, bucket)
hooked = dn.wrap(Net(), compile=False); hooked_opt = torch.optim.SGD(hooked.parameters(), lr=0.1)
hooked.register_comm_hook(dist.group.WORLD, counting)
builtin = dn.wrap(Net(), compile=False); builtin_opt = torch.optim.SGD(builtin.parameters(), lr=0.1)
builtin._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
""")
    assert (
        "make them again: frozen.\n"
        in ranks.fault("if rank: dist.barrier()", "deadlock", [0]) + "\n"
    )
    ranks.ddp(
        "t = x.new_ones(1)\nif rank < 2: dist.all_reduce(t, group=sub); "
        "dist.all_reduce(t, group=holder['group']); by_default()"
    )
    assert ranks.values("t.item()")[:2] == [4, 4]
    assert ranks.assert_equal("spread.full_tensor().tolist()") == [0, 1, 2, 3, 4, 5]
    ranks.assert_trains_on("hooked", "hooked_opt")
    ranks.assert_trains_on("builtin", "builtin_opt")
    assert ranks.assert_equal("len(calls)") >= 3
    assert "FP16" in ranks.assert_equal("builtin._get_ddp_logging_data()['comm_hook']")
    ranks.fault("if rank == 0: frozen[0].allreduce(x).wait()", "raised", [0])
    ranks.ddp("del frozen")


def test_a_failed_cells_frames_go_when_the_next_starts(ranks):
    code = """
import weakref
def forward():
    global watch
    activations = torch.ones(10); watch = weakref.ref(activations)
    raise torch.OutOfMemoryError
forward()"""
    ranks.fail(f"%%ddp{code}")
    assert ranks.values("watch() is None") == [True] * ranks.n


def test_an_error_that_only_mentions_memory_keeps_its_frames_for_the_debugger(ranks):
    ranks.ddp("def look_up(width):\n    if rank == 0: {}['memory_bank']")
    assert "formed again" in ranks.fail("%%ddp\nlook_up(417); dist.barrier()").traceback
    debugger = ranks.begin("%ddp debug")
    ranks.answer("p width + 1", "q")
    assert "418" in debugger.finish().text


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("train(model.module, opt)", "did not call the DDP wrapper"),
        ("with model.no_sync(): train(model, opt)", "no_sync()"),
        ("opt.param_groups[0]['lr'] *= 1 + rank; train(model, opt)", "different learning rates"),
        ("train(model, opt)\nif rank: opt.step()", "different numbers of optimizer steps"),
    ],
)
def test_silent_divergence(ranks, code, cause):
    text = ranks.ddp(code).text
    assert "model have diverged: layers.0.weight" in text
    assert cause in text
    assert "%ddp sync" in text
    assert len(set(ranks.values("digest(model)"))) > 1
    source = ranks.values("digest(model, opt)")[0]
    ranks.run("%ddp sync")
    assert ranks.assert_equal() == source
    ranks.assert_trains_on()


def test_push_pull_and_sync_of_plain_values(ranks):
    ranks.run("import threading\nconfig = {'lr': 1}\nlock = threading.Lock()\n%ddp push config")
    assert ranks.assert_equal("config") == {"lr": 1}
    ranks.run("config = 2")
    assert "lock cannot be pickled" in ranks.refuse("%ddp push config lock")
    assert "'confg'" in ranks.refuse("%ddp push confg")
    assert ranks.assert_equal("config") == {"lr": 1}
    ranks.ddp(
        "mine = [rank, x.new_full((2,), rank, dtype=torch.bfloat16)]; lock = threading.Lock()"
    )
    ranks.run("%ddp pull mine model --rank 1")
    assert ranks.value("(mine[0], type(model).__name__, next(iter(model.state_dict())))") == (
        1,
        "Net",
        "layers.0.weight",
    )
    assert "lock cannot be pickled" in ranks.refuse("%ddp pull lock")
    assert "Did you mean 'mine'" in ranks.refuse("%ddp sync mien")
    assert "lock cannot be pickled" in ranks.refuse("%ddp sync mine lock")
    assert ranks.values("mine[0]") == ranks.all
    ranks.run("%ddp sync mine --from 1")
    assert ranks.assert_equal("(mine[0], mine[1].tolist())") == (1, [1, 1])


def test_updates_made_by_hand_are_repaired(ranks):
    code = """
for step in range(3):
    model.zero_grad(); model(batch()).sum().backward()
    if rank == 1 and step == 1: raise ValueError
    for p in model.parameters(): p.data -= 0.01 * p.grad"""
    assert "from rank 0 to rank 1" in ranks.fault(code, "raised", [1])
    ranks.assert_equal()


def test_an_error_in_a_closure_is_not_half_a_step(ranks):
    code = "opt.step(lambda: model(batch()).sum().backward() or 1 / 0)"
    assert "suspect" not in ranks.fault(code, "raised", ranks.all)


def test_a_backward_whose_forward_was_in_another_cell(ranks):
    ranks.ddp("loss = model(batch()).sum()")
    ranks.fault("if rank == 1: raise ValueError\nloss.backward()", "raised", [1])
    assert ranks.assert_equal("all(p.grad is None for p in model.parameters())")


def test_a_model_inside_an_object_is_synced_in_place(ranks):
    ranks.ddp("""
import types
class Half(nn.Module):
    def __init__(self): pass
half = Half()
trainer = types.SimpleNamespace(net=dn.wrap(Net(), compile=False), mine=rank)
trainer.opt = torch.optim.Adam(trainer.net.parameters())""")
    assert "trainer.net have diverged" in ranks.ddp("train(trainer.net.module, trainer.opt)").text
    assert "trainer" in ranks.run("%ddp sync").text
    assert ranks.values("trainer.mine") == ranks.all
    ranks.assert_trains_on("trainer.net", "trainer.opt")


def test_push_sees_the_notebooks_path(ranks):
    (ranks.cwd / "src").mkdir()
    (ranks.cwd / "src" / "mine.py").write_text("import torch\nclass Box: pass")
    ranks.run("import sys; sys.path.append('src')\nimport mine\nbox = mine.Box()")
    ranks.run("box.t = mine.torch.ones(2)\n%ddp push box")
    assert ranks.assert_equal("box.t.tolist()") == [1, 1]

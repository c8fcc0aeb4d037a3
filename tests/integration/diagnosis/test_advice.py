"""Each test follows a piece of our advice, and checks that it works and costs no state."""

import re

import pytest

SMALL = """
small = dn.wrap({}, compile=False); small_opt = torch.optim.Adam(small.parameters())
train(small, small_opt, 2, 8)
"""


def test_one_line_brings_a_new_rank_all_that_can_be_copied(ranks):
    ranks.ddp("""
import torch.nn.functional as F
data = torch.utils.data.TensorDataset(torch.randn(24, 512))
batches = dn.loader(data, batch_size=4, shuffle=True)
offset = rank * 10; shifted = offset + 1
history, _hidden, lock = [], 5, threading.Lock()
class Picky:
    def __reduce__(self): return int, ('not a number',)
picky, pairs = Picky(), [(model, opt)]
views, conjugate = model.state_dict(), (torch.ones(2) * 1j).conj()
def epoch():
    for (inputs,) in batches:
        opt.zero_grad(); loss = F.mse_loss(model(inputs.to(device)), inputs.to(device))
        loss.backward(); opt.step(); history.append(_hidden)
def locked():
    with lock: return 1
epoch()""")
    ranks.ddp("only_here = 1", "--ranks 0")
    trained = ranks.assert_equal()
    report = ranks.fault("if rank == 1: os._exit(1)", "died", [1])

    text = ranks.fault("epoch()", "raised", [1])
    assert "Rank 1 is a new process, and has not been sent your variables yet" in text
    assert "Every rank has kept" not in text
    assert "new process" not in ranks.fault("tpyo", "raised", ranks.all)

    text = ranks.follow(report, "%ddp sync")
    assert ranks.assert_equal() == trained
    own = re.search("Check on rank 1: (.*)", text)[1]
    assert {"offset", "shifted"} <= set(own.split(", "))
    assert "history" not in own
    assert re.search(r"Not copied: lock \(a lock or a thread\), picky \(", text)
    assert re.search("rank 0's values of .*history", text)
    assert ranks.values("(rank, offset)")[2:] == [(rank, rank * 10) for rank in ranks.all[2:]]
    error = ranks.fault("locked()", "raised", [1])
    assert "with lock: return 1" in error
    assert "%ddp sync could not copy lock" in error
    ranks.ddp("offset = rank * 10; lock = threading.Lock()", re.search("--ranks 1", text)[0])
    assert "diverged" not in ranks.ddp("epoch()").text
    assert ranks.assert_equal() != trained
    ranks.assert_equal("(views['module.layers.0.bias'].tolist(), conjugate.tolist())")
    assert ranks.assert_equal("(pairs[0] == (model, opt), locked(), len(history))")[:2] == (True, 1)
    assert len({tuple(each) for each in ranks.values("list(batches.sampler)")}) == ranks.n
    ranks.ddp("picky = lock = pairs = views = None")


def test_a_trainer_with_an_open_file_reaches_a_new_rank(ranks):
    ranks.ddp("""
import weakref
class Trainer:
    def __init__(self, rank):
        self.net = dn.wrap(Net(8), compile=False)
        self.opt = torch.optim.Adam(self.net.parameters())
        self.log, self.parent = open(f'log{rank}', 'a'), weakref.ref(self)
        self.rank = self.process_index = rank
    def fit(self): train(self.net, self.opt, 2, 8); self.log.write('fitted')
trainer = Trainer(int(os.environ['RA' + 'NK'])); trainer.fit()""")
    trained = ranks.assert_equal("digest(trainer.net, trainer.opt)")
    text = ranks.follow(ranks.run("%ddp restart --ranks 1").text, "%ddp sync")
    assert ranks.assert_equal("digest(trainer.net, trainer.opt)") == trained
    assert re.search(r"Not copied: trainer.log\n.*\n.*Assign only .* %%ddp --ranks 1", text)
    assert re.search("Check on rank 1: .*trainer", text)
    assert ranks.values("trainer.parent().process_index") == ranks.all
    assert "could not be copied" in ranks.fault("trainer.fit()", "raised", [1])
    ranks.ddp("trainer.log, trainer.rank = open(f'log{rank}', 'a'), rank", "--ranks 1")
    assert ranks.ddp("trainer.fit(); del trainer").lines == []


def test_a_step_counter_that_was_left_behind(ranks):
    code = "count = 4\nmodel(batch()).sum().backward(); 1 / rank; opt.step(); count += 1"
    ranks.follow(ranks.fault(code, "raised", [0]), "%ddp sync")
    assert ranks.assert_equal("count") == 5


def test_a_wrapper_that_a_framework_has_deleted(ranks):
    code = """
inner = Net(8).to(device); inner_opt = torch.optim.Adam(inner.parameters())
wrapper = DDP(inner)
try: train(wrapper, inner_opt, 1, 8); wrapper(batch(8)).sum().backward(); 1 / rank; inner_opt.step()
finally: del wrapper; __import__('gc').collect()"""
    text = ranks.fault(code, "raised", [0])
    furthest = ranks.values("digest(inner, inner_opt)")[1]
    ranks.follow(text, "%ddp sync")
    assert ranks.assert_equal("digest(inner, inner_opt)") == furthest


def test_the_advice_on_divergence_keeps_the_rank_that_trained(ranks):
    ranks.ddp(SMALL.format("Net(8)"))
    text = ranks.ddp("small(batch(8)).sum().backward()\nif rank == last: small_opt.step()").text
    furthest = ranks.values("digest(small, small_opt)")[-1]
    ranks.run(text[text.index("%ddp sync") :])
    assert ranks.assert_equal("digest(small, small_opt)") == furthest


def test_a_model_on_a_subgroup_reaches_a_new_member(ranks):
    ranks.ddp("""
sub = dist.new_group([last - 1, last])
if rank >= last - 1:
    part = DDP(Net(8).to(device), process_group=sub); part_opt = torch.optim.Adam(part.parameters())
    train(part, part_opt, 3, 8)""")
    state = "rank >= last - 1 and digest(part, part_opt)"
    before = ranks.values(state)
    ranks.follow(ranks.run(f"%ddp restart --ranks {ranks.last}").text, "%ddp sync")
    assert ranks.values(state) == before
    assert ranks.ddp("if rank >= last - 1: train(part, part_opt, 3, 8)").lines == []
    after = ranks.values(state)
    assert after[-1] == after[-2] != before[-1]
    ranks.ddp("part = part_opt = None; del part, part_opt")


@pytest.mark.parametrize("net", ["Net(8)", "nn.Sequential(Net(8), nn.BatchNorm1d(8))"])
def test_uneven_data_and_join(ranks, net):
    ranks.ddp(SMALL.format(net))
    uneven = "train(small, small_opt, 3 + 2 * bool(rank), 8)"
    hint = ranks.fault(uneven, "deadlock", [0]).partition("Hint")[2]
    assert "with model.join():" in hint
    assert "unwrap" not in hint
    text = ranks.ddp(f"with small.join(): {uneven}").text
    assert "The ranks differ in small_opt" in text
    furthest = ranks.values("digest(small, small_opt)")[1]
    ranks.run(text[text.index("%ddp sync") :])
    assert ranks.assert_equal("digest(small, small_opt)") == furthest
    assert ranks.ddp("train(small, small_opt, 3, 8)").lines == []
    ranks.ddp(f"with small.join(): {uneven}")
    assert "as they are after join()" in ranks.ddp("train(small, small_opt, 1, 8)").text


@pytest.mark.parametrize(
    "fix",
    [
        "small = dn.wrap(small, compile=False, find_unused_parameters=True)",
        "net.spare.requires_grad_(False); small = dn.wrap(small, compile=False)",
    ],
)
def test_an_unused_parameter_in_a_one_step_cell(ranks, fix):
    ranks.ddp(
        "net = Net(8); net.spare = nn.Linear(2, 2)" + SMALL.format("net").replace(", 2, 8", ", 0")
    )
    text = ranks.ddp("train(small, small_opt, 1, 8)").text
    assert "spare.weight, spare.bias got no gradient in the last backward" in text
    assert "formed again, since DDP had not finished a backward" in text
    assert "depends on the rank" not in text
    ranks.run(text[text.index("%ddp sync") :])
    assert ranks.ddp(f"{fix}\ntrain(small, small_opt, 3, 8)").lines == []
    ranks.assert_equal("digest(small, small_opt)")


def test_shards_that_are_a_step_apart_are_named(ranks):
    ranks.ddp("""
from torch.distributed.fsdp import fully_shard
from torch.distributed.device_mesh import init_device_mesh
shards = fully_shard(Net(8).to(device), mesh=init_device_mesh(device.type, (world_size,)))
shards_opt = torch.optim.Adam(shards.parameters())""")
    code = "shards(batch(8)).sum().backward()\nif rank == 0: raise ValueError\nshards_opt.step()"
    assert "shards_opt is sharded" in ranks.fault(code, "raised", [0])
    text = ranks.follow(ranks.run("%ddp restart --ranks 1").text, "%ddp sync")
    assert re.search(r"Not copied: shards \(.*\), shards_opt \(.*\)\n.* is lost", text)
    ranks.assert_equal()

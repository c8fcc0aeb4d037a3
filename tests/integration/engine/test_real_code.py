"""Scripts and frameworks that were not written for a notebook."""

import re

import pytest

SCRIPT = """
import argparse, os, sys
import torch, torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group

def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.5)
    parser.add_argument("--skip", type=int)
    args = parser.parse_args()
    init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=2)
    try:
        total = torch.tensor(args.lr * (dist.get_rank() + 1))
        if dist.get_rank() != args.skip:
            dist.all_reduce(total)
        print(f"total {total:.1f}")
    finally:
        destroy_process_group()
    return 0

if __name__ == "__main__":
    torch.multiprocessing.set_start_method("fork")
    sys.exit(main())
"""


def assert_supervised(pair):
    cell = pair.fail("%%ddp\nif rank == 0: dist.barrier()")
    assert "rank 1 never joined barrier" in cell.traceback


def assert_trained_together(pair, model):
    """`seen` holds the samples that each rank's batches had."""
    first, second = map(set, pair.values("seen"))
    assert (len(first), first | second) == (8, set(range(16)))
    first, second = pair.values(f"({model}.weight.tolist(), start.tolist())")
    assert first[0] == second[0] != first[1]


def test_a_pasted_script_works_twice(pair):
    assert [pair.ddp(SCRIPT).lines for _ in range(2)] == [["total 1.5"]] * 2
    assert_supervised(pair)
    assert (
        "SystemExit: 3" in pair.fail("%%ddp\n" + SCRIPT.replace("return 0", "return 3")).traceback
    )
    text = pair.fail("%%ddp\ndist.init_process_group(world_size=8)").traceback
    assert "world_size=8, but here it is 2" in text
    assert "keep their gloo group" in pair.ddp("dist.init_process_group('nccl')").text


def test_a_script_under_run_works_twice(pair):
    (pair.cwd / "train.py").write_text(SCRIPT)
    assert [pair.ddp("%run train.py --lr 0.1").lines for _ in range(2)] == [["total 0.3"]] * 2
    cell = pair.fail("%%ddp\n%run train.py --skip 1\nprint('went on')")
    assert "train.py, line 15: dist.all_reduce(total)" in cell.traceback
    assert "[rank 0] went on" not in cell.text
    cell = pair.fail("%%ddp\n%run train.py --lr x\nprint('went on')")
    assert "invalid float value" in cell.text
    assert "went on" not in cell.text
    assert_supervised(pair)


def test_rank0_first(pair):
    code = """
        print('found' if os.path.exists('download') else 'fetching')
        open('download', 'w').close()"""
    assert pair.ddp(code, "--rank0-first").lines == ["[rank 0] fetching", "[rank 1] found"]
    cell = pair.fail("%%ddp --rank0-first\nreached = True\n1 / rank")
    assert "held back by --rank0-first" in cell.traceback
    assert pair.values("'reached' in globals()") == [True, False]
    assert "the ranks take turns" in pair.fail("%%ddp --rank0-first\ndist.barrier()").traceback
    assert "needs rank 0" in pair.refuse("%%ddp --rank0-first --ranks 1\npass")


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_can_use_what_a_cell_defined(pair, method):
    pair.ddp(f"""
        import dataclasses
        @dataclasses.dataclass
        class Batch:
            items: list
        def square(i): return i * i + offset
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 5
            def __getitem__(self, i): return square(i)
        offset = 100
        batches = list(dn.loader(
            Squares(), pad=False, batch_size=2, num_workers=1, multiprocessing_context={method!r},
            collate_fn=lambda items: Batch(items),
        ))
        assert all(type(batch) is Batch for batch in batches)""")
    assert pair.values("[b.items for b in batches]") == [[[100, 104], [116]], [[101, 109]]]


def test_fsdp2_and_a_device_mesh(pair):
    cell = pair.ddp("""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        mesh = init_device_mesh('cpu', (world_size,))
        torch.manual_seed(0)
        sharded = fully_shard(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), mesh=mesh)
        opt = torch.optim.Adam(sharded.parameters())
        def step():
            opt.zero_grad(); sharded(torch.ones(3, 4) + rank).sum().backward(); opt.step()
            return sharded[0].weight.full_tensor().tolist()
        first = step()""")
    assert cell.lines == []
    assert_supervised(pair)
    assert pair.ddp("second = step()").lines == []
    ours, theirs = pair.values("(first, second, sharded[0].weight.to_local().tolist())")
    assert ours[0] != ours[1] == theirs[1]
    assert ours[2] != theirs[2]
    pair.run("%ddp pull sharded")
    assert pair.value("sharded[0].weight.tolist()") == ours[1]


DATA = """
data = [{'x': torch.tensor([float(i), 1.0]), 'labels': torch.tensor([i / 16])} for i in range(16)]
seen = []
class Line(nn.Linear):
    def forward(self, x, labels):
        seen.extend(x[:, 0].int().tolist())
        return {'loss': (super().forward(x) - labels).square().mean()}
line = Line(2, 1)
start = line.weight.detach().clone()
"""


def test_accelerate(pair):
    cell = pair.ddp(DATA + """
from accelerate import Accelerator, PartialState
from accelerate.utils import tqdm
assert PartialState().num_processes == world_size
accelerator = Accelerator()
model, opt, batches = accelerator.prepare(
    line, torch.optim.SGD(line.parameters(), 1e-3), torch.utils.data.DataLoader(data, batch_size=2)
)
for batch in tqdm(batches):
    accelerator.backward(model(**batch)['loss']); opt.step(); opt.zero_grad()
accelerator.end_training()""")  # fmt: skip
    assert re.fullmatch(r"\[rank 0\] 100%.* 4/4 .*", *cell.lines)
    assert_trained_together(pair, "line")


def test_hugging_face_trainer(pair):
    for _ in range(2):
        cell = pair.ddp(DATA + """
from transformers import Trainer, TrainingArguments
arguments = TrainingArguments(
    'out', per_device_train_batch_size=2, num_train_epochs=1, learning_rate=0.01,
    logging_steps=1, save_strategy='no', report_to=[],
)
trainer = Trainer(line, arguments, train_dataset=data)
trainer.train();""")  # fmt: skip
        [table] = cell.bundles("text/html")
        assert "[4/4" in table
        assert "Training Loss" in table
        assert "diverged" not in cell.text
        assert_trained_together(pair, "line")


def test_a_trainer_is_steered_between_its_steps_and_ends_the_same(pair):
    code = DATA + """
from transformers import Trainer, TrainerCallback, TrainingArguments
class Waiting(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        stop = torch.tensor([float(os.path.exists('steered') and state.global_step >= steps)])
        dist.broadcast(stop, 0)
        control.should_training_stop = bool(stop)
nn.init.ones_(line.weight); nn.init.zeros_(line.bias)
arguments = TrainingArguments(
    'out', use_cpu=True, per_device_train_batch_size=2, max_steps=10**6, learning_rate=0.01,
    gradient_accumulation_steps=2, save_strategy='no', report_to=[], disable_tqdm=True,
)
trainer = Trainer(line, arguments, train_dataset=data, callbacks=[Waiting()])
trainer.train();"""  # fmt: skip
    pair.ddp(f"steps = 0{code}", "--background")
    look = "line.eval(); torch.rand(3); print('at', trainer.state.global_step)"
    step, at = re.findall(r"(?:step|at) (\d+)", pair.ddp(look, "--now").text)
    assert step == at
    (pair.cwd / "steered").touch()
    assert "diverged" not in pair.run("%ddp wait").text
    steered = pair.values("(line.weight.tolist(), trainer.state.global_step)")
    pair.ddp(f"steps = {steered[0][1]}{code}")
    assert pair.values("(line.weight.tolist(), trainer.state.global_step)") == steered


@pytest.mark.slow
def test_a_trainer_and_an_accelerator_go_on_after_a_death(kernel):
    kernel.run("%ddp start -n 2 --device cpu")
    kernel.ddp("import os\nfrom torch import nn" + DATA + """
from accelerate import Accelerator
from transformers import Trainer, TrainingArguments
arguments = TrainingArguments(
    'out', use_cpu=True, per_device_train_batch_size=2, max_steps=2, save_strategy='no',
    report_to=[],
)
trainer = Trainer(line, arguments, train_dataset=data); trainer.train()
accelerator, other = Accelerator(cpu=True), nn.Linear(1, 1)
model, opt, batches = accelerator.prepare(
    other, torch.optim.Adam(other.parameters()),
    torch.utils.data.DataLoader(torch.arange(8.0)[:, None])
)
def train(dying=None):
    for x in batches:
        accelerator.backward(model(x).sum())
        if rank == dying: os._exit(1)
        opt.step(); opt.zero_grad()""")  # fmt: skip
    report = kernel.fail("%%ddp\ntrain(); train(dying=1)").traceback
    assert "Not " not in kernel.run(re.search("%ddp sync .*", report)[0]).text
    assert kernel.values("(accelerator.is_main_process, arguments.should_save)") == [
        (True, True),
        (False, False),
    ]
    assert kernel.values("[int(x) for x in batches]") == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert "diverged" not in kernel.ddp("train(); trainer.train();").text
    first, second = kernel.values("[p.tolist() for m in (line, other) for p in m.parameters()]")
    assert first == second


LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = line
    def training_step(self, batch, index):
        while index == 2 and not os.path.exists(gate):
            # Lightning's drawing thread forgets a request that comes while it draws.
            self.trainer.progress_bar_callback.refresh(); time.sleep(0.01)
        return self.line(**batch)['loss']
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 1e-3)
trainer = L.Trainer(
    accelerator='cpu', devices=world_size, max_epochs=1, logger=False, enable_checkpointing=False
)
trainer.fit(Module(), torch.utils.data.DataLoader(data, batch_size=2))
"""


def test_lightning(pair):
    cell = pair.begin(f"%%ddp\ngate = 'never'{DATA}{LIGHTNING}").wait_for("2/4")
    pair.interrupt()
    assert "the cell was interrupted" in cell.finish().traceback

    cell = pair.begin(f"%%ddp\ngate = 'lightning'{DATA}{LIGHTNING}").wait_for("2/4")
    (pair.cwd / "lightning").touch()
    assert cell.finish().error is None, cell.traceback
    assert re.findall(r"\d/4 ", cell.text) == ["4/4 "], cell.text
    assert_trained_together(pair, "line")
    assert_supervised(pair)

"""Hugging Face's and Lightning's Trainers: their metrics on the chart, and training without DDP."""

import re
import subprocess
import sys

import pytest

GPT2 = """
import ddp_notebook, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
torch.manual_seed(0)
sizes = dict(vocab_size=50, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(GPT2Config(**sizes))
data = [dict(input_ids=x, labels=x) for x in torch.randint(50, (32, 8))]
def arguments(**more):
    return TrainingArguments(
        'out', max_steps=4, per_device_train_batch_size=2, report_to='none', save_strategy='no',
        disable_tqdm=True, logging_steps=2, **more,
    )
"""
LIGHTNING = """
import ddp_notebook, os, time, torch
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(2, 1)
    def training_step(self, batch, index):
        while index == 2 and not os.path.exists(gate): time.sleep(0.01)
        self.log('own', 10.0 * index + self.global_rank)
        return self.line(batch).square().mean()
    def validation_step(self, batch, index): self.log('val_loss', 7.0, sync_dist=True)
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 0.1)
model, gate = Module(), '.'
def fit(**more):
    batches = torch.utils.data.DataLoader(torch.randn(8, 2))
    L.Trainer(
        accelerator='cpu', max_epochs=1, log_every_n_steps=2, enable_progress_bar=False, **more
    ).fit(model, batches, batches)
"""


def charted(pair):
    return pair.value("_dn.current().metrics().to_dict()")


def assert_equal_replicas(pair):
    first, second = pair.values("[p.flatten()[:50].tolist() for p in model.parameters()]")
    assert first == second


def assert_saves_plain_keys(pair):
    pair.ddp("trainer.save_model('saved')")
    pair.ddp("from safetensors.torch import load_file")
    keys = pair.values("list(load_file('saved/model.safetensors'))")[0]
    assert keys
    assert all(key.startswith(("transformer.", "lm_head.")) for key in keys)


def test_a_trainers_metrics_are_charted_at_its_steps(pair):
    pair.ddp(GPT2 + """
trainer = Trainer(
    model, arguments(eval_strategy='steps', eval_steps=4), train_dataset=data, eval_dataset=data,
    callbacks=[dn.integrations.TransformersCallback()],
)
trainer.train();""")  # fmt: skip
    chart, history = charted(pair), pair.values("trainer.state.log_history")[0]
    assert set(chart) == {"loss", "grad_norm", "learning_rate", "eval_loss"}
    for name, points in chart.items():
        logged = [(each["step"], each[name]) for each in history if name in each]
        assert list(zip(points["steps"], points["mean"], strict=True)) == logged


@pytest.mark.parametrize("more", ["", "torch_compile_backend='eager'"], ids=["plain", "compiled"])
def test_a_trainer_that_has_evaluated_trains_with_ddp(pair, more):
    pair.ddp(f"{GPT2}trainer = Trainer(model, arguments({more}), None, data, data)")
    assert "DDP" not in pair.ddp("trainer.evaluate(); trainer.train();").text
    assert_equal_replicas(pair)
    assert_saves_plain_keys(pair)


def test_a_trainer_without_ddp_is_told_while_it_trains_and_the_advice_works(pair):
    cell = pair.begin("%%ddp" + GPT2 + """
class Waiting(TrainerCallback):
    def on_step_end(self, *_, **__):
        while not os.path.exists('told'): time.sleep(0.01)
os.environ['ACCELERATE_USE_CPU'] = 'false'
Trainer(model, arguments(), train_dataset=data, callbacks=[Waiting()]).train();""")  # fmt: skip
    cell.wait_for("A Trainer trains without DDP on ranks 0")
    (pair.cwd / "told").touch()
    assert cell.finish().text.count("without DDP") == 1
    assert ".wrap(" not in cell.text
    advice = re.search(r"use_cpu=\w+", cell.text)[0]
    again = f"trainer = Trainer(model, arguments({advice}), train_dataset=data); trainer.train();"
    assert "DDP" not in pair.ddp(again).text
    pair.ddp("os.environ['ACCELERATE_USE_CPU'] = 'true'")
    assert_equal_replicas(pair)
    assert_saves_plain_keys(pair)


def test_a_trainer_that_was_given_a_wrapper(pair):
    pair.ddp(f"{GPT2}model = dn.wrap(model, compile=False)")
    code = "trainer = Trainer({}, arguments(), train_dataset=data); trainer.train();"
    report = pair.fail(f"%%ddp\n{code.format('model')}").traceback
    assert "DDP" not in pair.ddp(code.format(re.search(r"give it (\S+)\.", report)[1])).text
    assert_equal_replicas(pair)
    assert_saves_plain_keys(pair)


def test_lightnings_metrics_are_charted_for_each_rank(pair):
    logger = "dn.integrations.LightningLogger()"
    pair.ddp(f"{LIGHTNING}fit(devices=world_size, logger={logger}, default_root_dir='root')")
    chart = charted(pair)
    assert set(chart) == {"own", "val_loss"}
    assert (chart["own"]["steps"], chart["own"]["mean"]) == ([1, 3], [10.5, 30.5])
    assert (chart["val_loss"]["steps"], chart["val_loss"]["mean"]) == ([3], [7])
    assert [each.name for each in (pair.cwd / "root").iterdir()] == ["checkpoints"]


def test_lightning_on_one_device_is_told_while_it_trains_and_the_advice_works(pair):
    pair.ddp(f"{LIGHTNING}quiet = dict(logger=False, enable_checkpointing=False)")
    assert "DDP" not in pair.ddp("fit(devices=1, **quiet)", "--ranks 0").text
    cell = pair.begin("%%ddp\ngate = 'told again'; fit(devices=1, **quiet)")
    cell.wait_for("A Trainer trains without DDP")
    (pair.cwd / "told again").touch()
    advice = re.search(r"devices=\w+", cell.finish().text)[0]
    assert "without DDP" not in pair.ddp(f"fit({advice}, **quiet)").text
    assert_equal_replicas(pair)


@pytest.mark.slow
def test_under_torchrun_rank_0_prints_and_the_ranks_train_together(tmp_path):
    (tmp_path / "script.py").write_text(GPT2 + """
from ddp_notebook.integrations import TransformersCallback
assert ddp_notebook.mean(int(__import__('os').environ['RANK'])) == 0.5
trainer = Trainer(model, arguments(use_cpu=True), None, data, data)
trainer.add_callback(TransformersCallback(run='first'))
trainer.evaluate(); trainer.train()
assert ddp_notebook.all_gather(model.lm_head.weight[None]).diff(dim=0).eq(0).all()
""" + LIGHTNING + "fit(devices=2, logger=ddp_notebook.integrations.LightningLogger())")  # fmt: skip
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    ended = subprocess.run([*command, "script.py"], cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert len(re.findall(r"first, step 4: loss \d", ended.stdout)) == 1
    assert ended.stdout.count("step 3: own 30") == 1

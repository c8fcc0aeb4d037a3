"""What we rely on inside Hugging Face's and Lightning's Trainers."""

import sys
from types import SimpleNamespace

import torch

from ddp_notebook._compat import trainers


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        self.found = trainers.training_alone(sys._getframe())
        return {"loss": super().forward(x).sum()}


def test_a_hugging_face_trainer_prepares_an_evaluated_model_again(tmp_path, monkeypatch):
    from accelerate import Accelerator, DistributedType
    from transformers import Trainer, TrainingArguments

    trainers.keep_ddp_after_evaluation()
    model, data = Line(1, 1), [{"x": torch.ones(1), "labels": torch.ones(1)}]
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, **quiet)
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    trainer.train()
    assert model.found == "transformers"
    trainer.evaluate()
    assert model.found == ""

    # With several processes, what Accelerate does not skip is moved and then wrapped.
    monkeypatch.setattr(Accelerator, "distributed_type", DistributedType.MULTI_CPU)
    monkeypatch.setattr(trainer, "_inner_training_loop", lambda *_, **__: None)
    trainer.train()
    monkeypatch.undo()
    moved = []
    monkeypatch.setattr(model, "to", lambda device: moved.append(device) or model)
    trainer.accelerator.prepare_model(model)
    assert moved


def test_a_lightning_trainer_is_found_on_the_stack():
    import lightning

    seen = SimpleNamespace(found=None)

    class Module(lightning.LightningModule):
        def training_step(self, batch, index):
            seen.found = trainers.training_alone(sys._getframe())

        def configure_optimizers(self):
            return torch.optim.SGD([torch.ones(1, requires_grad=True)])

    trainer = lightning.Trainer(accelerator="cpu", max_steps=1, max_epochs=1, barebones=True)
    trainer.fit(Module(), [torch.ones(1)])
    assert seen.found == "lightning"

"""Compares `wrap` with eager mode on tiny real architectures: python architectures.py [NAME...]

Each trains for three steps of different shapes, cut into about eight splits. Outputs, gradients and
buffers must agree. The last seven need timm. BACKEND chooses another backend than aot_eager.
"""

import copy
import functools
import os
import sys
import time

import torch

import ddp_notebook as dn
from ddp_notebook.training import model_records
from ddp_notebook.training.wrapper import split_records
from ddp_notebook.views.explorer import flows

BACKEND = os.environ.get("BACKEND", "aot_eager")
SMALL = {"vocab_size": 96, "hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 4}
ENCODER = SMALL | {"intermediate_size": 64}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
PAIR = {"vocab_size": 96, "d_model": 32, "decoder_start_token_id": 0}
BART = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in
        {"layers": 3, "attention_heads": 4, "ffn_dim": 64}.items()}  # fmt: skip
TRANSFORMERS = {
    "gpt2": ("CausalLM", SMALL | {"bos_token_id": 0, "eos_token_id": 0}),
    "llama": ("CausalLM", DECODER),
    "mistral": ("CausalLM", DECODER | {"sliding_window": 4}),
    "qwen3": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER | {"sliding_window": 4}),
    "phi3": ("CausalLM", DECODER | {"bos_token_id": 0, "eos_token_id": 0}),
    "gpt_neox": ("CausalLM", ENCODER),
    "opt": ("CausalLM", SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "bert": ("MaskedLM", ENCODER),
    "distilbert": ("MaskedLM", SMALL | {"hidden_dim": 64}),
    "albert": ("MaskedLM", ENCODER | {"embedding_size": 16}),
    "t5": ("Seq2SeqLM", PAIR | {"d_kv": 8, "d_ff": 64, "num_layers": 3, "num_heads": 4}),
    "bart": ("Seq2SeqLM", PAIR | BART),
}
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2}
TIMM = {
    "resnet18": {"layers": (3, 1, 1, 1), "channels": (8, 8, 16, 16)},
    "vit_tiny_patch16_224": VIT | {"drop_path_rate": 0.1},
    "convnext_atto": {"depths": (1, 1, 3, 1), "dims": (8, 8, 16, 16)},
    "test_efficientnet": {},
    "mobilenetv3_small_050": {},
    "mixer_s16_224": {"img_size": 32, "patch_size": 8, "embed_dim": 32, "num_blocks": 4},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "patch_size": 4, "window_size": 4}
    | {"embed_dim": 8, "depths": (4, 2), "num_heads": (2, 2)},
}


def from_transformers(name: str) -> tuple[torch.nn.Module, object]:
    import transformers

    def run(model: torch.nn.Module, rows: int, length: int) -> torch.Tensor:
        ids = torch.randint(1, 96, (rows, length))
        mask = torch.ones_like(ids)
        mask[0, -2:] = 0
        return model(input_ids=ids, attention_mask=mask, labels=ids).loss

    transformers.logging.set_verbosity_error()
    task, sizes = TRANSFORMERS[name]
    config = transformers.AutoConfig.for_model(name, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config), run


def from_timm(name: str) -> tuple[torch.nn.Module, object]:
    import timm

    def run(model: torch.nn.Module, rows: int, _: int) -> torch.Tensor:
        logits = model(torch.randn(rows * 2, 3, 32, 32))
        return torch.nn.functional.cross_entropy(logits, torch.randint(10, (rows * 2,)))

    if name.startswith("mixer"):  # its factory takes no other sizes
        return timm.models.MlpMixer(num_classes=10, **TIMM[name]), run
    return timm.create_model(name, num_classes=10, **TIMM[name]), run


def compare(name: str) -> dict[str, int]:
    """Raise unless they agree. Returns how the last forward was compiled."""
    torch.manual_seed(0)
    net, run = (from_timm if name in TIMM else from_transformers)(name)
    eager, size = copy.deepcopy(net.train()), sum(p.nbytes for p in net.parameters())
    wrapped = dn.wrap(net, compile={"backend": BACKEND}, bucket_cap_mb=size / 8 / 2**20)
    close = functools.partial(torch.testing.assert_close, rtol=2e-3, atol=2e-4)
    for step, shape in enumerate([(4, 12), (3, 9), (5, 7)]):
        found = []
        for model, inner in ((wrapped, net), (eager, eager)):
            torch.manual_seed(step)
            model.zero_grad()
            (loss := run(model, *shape)).backward()
            gradients = {key: p.grad for key, p in inner.named_parameters()}
            found.append((loss, gradients, dict(inner.named_buffers())))
        close(*found)
    record = split_records.record(model_records.of(wrapped), name, compiled_outside=False)
    return {
        "graphs": len(record.graphs),
        "splits": len(flows.all_splits(record)),
        "compiled": len(set(flows.code_numbers(record))),
        "dropped cuts": sum(len(graph.failed_cuts) for graph in record.graphs),
    }


if __name__ == "__main__":
    import torch._inductor.config

    torch._inductor.config.fallback_random = True
    failed = []
    for name in sys.argv[1:] or [*TRANSFORMERS, *TIMM]:
        began = time.perf_counter()
        torch.compiler.reset()
        try:
            print(f"{name}: {compare(name)}, {time.perf_counter() - began:.0f} s", flush=True)
        except Exception as error:
            print(f"{name}: FAILED, {type(error).__name__}: {error}", flush=True)
            failed.append(name)
    sys.exit(f"These differ or fail: {', '.join(failed)}" if failed else 0)

"""The wait for a new model's first step: python compiles.py [Llama] [ViT] [ResNet]

`wrap` beside `torch.compile(DDP(...))` and Accelerate's `compile_regions`, with Inductor: with an
empty cache on disk, for another instance in the same ranks, and after a restart.

Buckets have 4 MiB, and a trivial compile has already checked the C++ toolchain. The ResNet has
ResNet-34's blocks at half the width. `compile_regions` traces one block, and `wrap` every layer.
"""

import functools
import os
import statistics
import tempfile

from real_kernel import START, Kernel, choose, duration

MODELS = """
import transformers as t, ddp_notebook as dn
from torch.nn.parallel import DistributedDataParallel as DDP
t.logging.set_verbosity_error()
ids, pixels, classes = torch.randint(1000, (4, 64)), torch.randn(4, 3, 64, 64), torch.arange(4)

def Llama(layers=24):
    config = t.LlamaConfig(vocab_size=1000, hidden_size=256, intermediate_size=688,
        num_hidden_layers=layers, num_attention_heads=4, use_cache=False)
    return t.LlamaForCausalLM(config), {'input_ids': ids, 'labels': ids}

def ViT(layers=24):
    config = t.ViTConfig(hidden_size=256, intermediate_size=1024, num_hidden_layers=layers,
        num_attention_heads=4, image_size=64, patch_size=8, num_labels=10)
    return t.ViTForImageClassification(config), {'pixel_values': pixels, 'labels': classes}

def ResNet():  # ResNet-34's blocks, at half the width
    config = t.ResNetConfig(layer_type='basic', embedding_size=32, hidden_sizes=[32, 64, 128, 256],
        num_labels=10)
    return t.ResNetForImageClassification(config), {'pixel_values': pixels, 'labels': classes}
"""
# Inductor's first compile also checks the C++ toolchain, which every way would wait for.
SETUP = f"""%%ddp{MODELS}
from accelerate.utils import compile_regions
torch.compile(lambda x: (x @ x).sin().sum())(torch.ones(4, 4, requires_grad=True)).backward()
"""
WAYS = {
    "wrap": "dn.wrap(net, bucket_cap_mb=4)",
    "torch.compile(DDP(...))": "torch.compile(DDP(net, bucket_cap_mb=4))",
    "compile_regions": "compile_regions(DDP(net, bucket_cap_mb=4))",
}
ROUNDS = int(os.environ.get("ROUNDS", 1))


def first_steps(making: str, wrapping: str) -> dict[str, float]:
    def first_step() -> float:
        kernel.time(f"%%ddp\nnet, batch = {making}")
        return kernel.time(f"%%ddp\nmodel = {wrapping}\nmodel(**batch).loss.backward()")

    with tempfile.TemporaryDirectory() as cache, Kernel(TORCHINDUCTOR_CACHE_DIR=cache) as kernel:
        kernel.time(START.format(2))
        kernel.time(SETUP)
        cold, again = first_step(), first_step()
        kernel.time("%ddp restart")
        kernel.time(SETUP)
        return {"empty cache": cold, "again": again, "after a restart": first_step()}


def table(title: str, contenders: dict[str, tuple[str, str]], base: str) -> None:
    """Print each contender's medians, with their ratios to those of `base`."""
    rounds = [{k: first_steps(*v) for k, v in contenders.items()} for _ in range(ROUNDS)]
    for name, stages in rounds[0].items():
        parts = []
        for stage in stages:
            seconds = statistics.median(each[name][stage] for each in rounds)
            ratio = statistics.median(each[name][stage] / each[base][stage] for each in rounds)
            parts.append(f"{stage} {duration(seconds)} ({ratio:.2f})")
        print(f"{title}, {name}: {', '.join(parts)}", flush=True)


def beside_peers(kind: str) -> None:
    contenders = {way: (f"{kind}()", wrapping) for way, wrapping in WAYS.items()}
    if kind != "ResNet":
        contenders["wrap, 48 layers"] = f"{kind}(48)", WAYS["wrap"]
    table(kind, contenders, "torch.compile(DDP(...))")


if __name__ == "__main__":
    kinds = ("Llama", "ViT", "ResNet")
    choose({kind: functools.partial(beside_peers, kind) for kind in kinds})

"""Whether splitting pays on a slow link. Needs Linux, root and tc: python overlap.py [NAME...]

It runs in a network namespace of its own, whose loopback is limited to 1 Gbit/s.
"""

import functools
import os
import statistics
import subprocess
import sys

from real_kernel import START, Kernel, choose, compare, in_turns

SETUP = """%%ddp
import contextlib, time, transformers as t, ddp_notebook as dn
from torch.nn.parallel import DistributedDataParallel as DDP
t.logging.set_verbosity_error()
ids = torch.randint(1000, (8, 64))

def BERT():
    return t.BertForMaskedLM(t.BertConfig(
        vocab_size=1000, hidden_size=256, num_hidden_layers=4, num_attention_heads=4,
        intermediate_size=1024))

def GPT2():
    return t.GPT2LMHeadModel(t.GPT2Config(
        vocab_size=1000, n_embd=256, n_layer=4, n_head=4, n_positions=64, use_cache=False))

def steps(model, n, sync=True):
    dist.barrier()
    began = time.perf_counter()
    for _ in range(n):
        model.zero_grad()
        with contextlib.nullcontext() if sync else model.no_sync():
            model(ids, labels=ids).loss.backward()
    return (time.perf_counter() - began) / n

def build(kind, way, backend):
    if way == 'wrap':
        model = dn.wrap(kind(), compile={'backend': backend}, bucket_cap_mb=3)
    else:
        model = DDP(kind(), bucket_cap_mb=3)
        # A backend object of its own, or Dynamo would reuse another way's graph.
        own = lambda gm, inputs: torch._dynamo.lookup_backend(backend)(gm, inputs)
        model = model if way == 'eager' else torch.compile(model, backend=own)
    with torch._dynamo.config.patch(optimize_ddp=way != 'unsplit'):
        steps(model, 3)
    return model
"""
BACKEND = os.environ.get("BACKEND", "inductor")
ROUNDS = int(os.environ.get("ROUNDS", 40))
WAYS = ("wrap", "eager", "unsplit", "stock DDPOptimizer")


def measure(kernel: Kernel, call: str) -> float:
    kernel.time(f"%%ddp\nresult = {call}")
    return kernel.value("dn.current().pull('result')")


def model(kind: str) -> None:
    with Kernel(OMP_NUM_THREADS="1") as kernel:
        kernel.time(START.format(2))
        kernel.time(SETUP)
        kernel.time(f"%%ddp\nways = {{way: build({kind}, way, {BACKEND!r}) for way in {WAYS}}}")
        ways = {w: functools.partial(measure, kernel, f"steps(ways[{w!r}], 2)") for w in WAYS}
        compare(f"A step of {kind}, {BACKEND}", ways, ROUNDS)

        def exposed() -> float:
            kernel.time("%%ddp --profile\nsteps(ways['wrap'], 5)")
            return kernel.value("dn.current().profile().to_dict()['exposed_comm_ms']") / 1000

        def by_the_clock() -> float:
            calls = (f"steps(ways['wrap'], 3, sync={sync})" for sync in (True, False))
            with_sync, without = (measure(kernel, call) for call in calls)
            return with_sync - without

        rounds = in_turns({"profile": exposed, "clock": by_the_clock}, 4)
        profiled, clocked = (statistics.median(each) * 1000 for each in rounds.values())
        print(f"Exposed: {profiled:.0f} ms by the profile, {clocked:.0f} ms by no_sync()", end="")
        print(f", ratio {profiled / clocked:.2f}", flush=True)


if __name__ == "__main__":
    if not os.environ.get("ON_THE_SLOW_LINK"):
        os.execvp(
            "unshare", ["unshare", "--net", "env", "ON_THE_SLOW_LINK=1", sys.executable, *sys.argv]
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    limit = "tc qdisc add dev lo root tbf rate 1000mbit burst 512kb latency 200ms"
    subprocess.run(limit.split(), check=True)
    choose({kind: functools.partial(model, kind) for kind in ("BERT", "GPT2")})

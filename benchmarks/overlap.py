"""Whether splitting pays on a slow link. Needs Linux, root and tc: python overlap.py [NAME...]

It runs in a network namespace of its own, whose loopback is limited to 1 Gbit/s.

A step is a forward and a backward. The manual's figures are from WAYS="wrap,eager,stock
DDPOptimizer" and ROUNDS=16. Exposed communication counts only all-reduce time with no backward
beside it, though Gloo's threads also slow the backward, whose cores they share.
"""

import functools
import os
import subprocess
import sys

from compiles import MODELS
from real_kernel import START, Kernel, choose, compare

SETUP = f"""%%ddp{MODELS}
import time
def steps(model, n):
    dist.barrier()
    began = time.perf_counter()
    for _ in range(n):
        model.zero_grad()
        model(**batch).loss.backward()
    return (time.perf_counter() - began) / n

def build(kind, way, backend):
    global batch
    net, batch = kind()
    if way == 'wrap':
        model = dn.wrap(net, compile=dict(backend=backend), bucket_cap_mb=4)
    else:
        model = DDP(net, bucket_cap_mb=4)
        # A backend object of its own, or Dynamo would reuse another way's graph.
        own = lambda gm, inputs: torch._dynamo.lookup_backend(backend)(gm, inputs)
        model = model if way == 'eager' else torch.compile(model, backend=own)
    with torch._dynamo.config.patch(optimize_ddp=way != 'unsplit'):
        steps(model, 3)
    return model
"""
BACKEND = os.environ.get("BACKEND", "inductor")
ROUNDS = int(os.environ.get("ROUNDS", 20))
WAYS = os.environ.get("WAYS", "wrap,eager,unsplit,stock DDPOptimizer").split(",")


def measure(kernel: Kernel, call: str) -> float:
    kernel.time(f"%%ddp\nresult = {call}")
    return kernel.value("dn.current().pull('result')")


def model(kind: str) -> None:
    with Kernel(OMP_NUM_THREADS="1") as kernel:
        kernel.time(START.format(2))
        kernel.time(SETUP)
        kernel.time(f"%%ddp\nways = {{way: build({kind}, way, {BACKEND!r}) for way in {WAYS}}}")
        ways = {w: functools.partial(measure, kernel, f"steps(ways[{w!r}], 1)") for w in WAYS}
        compare(f"A step of {kind}, {BACKEND}", ways, ROUNDS)

        def exposed(way: str) -> float:
            kernel.time(f"%%ddp --profile\nsteps(ways[{way!r}], 4)")
            return kernel.value("dn.current().profile().to_dict()['exposed_comm_ms']") / 1000

        split = {w: functools.partial(exposed, w) for w in ("wrap", "stock DDPOptimizer")}
        compare("Exposed communication, by --profile", split, 5)


if __name__ == "__main__":
    if not os.environ.get("ON_THE_SLOW_LINK"):
        os.execvp(
            "unshare", ["unshare", "--net", "env", "ON_THE_SLOW_LINK=1", sys.executable, *sys.argv]
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    limit = "tc qdisc add dev lo root tbf rate 1000mbit burst 512kb latency 200ms"
    subprocess.run(limit.split(), check=True)
    choose({kind: functools.partial(model, kind) for kind in ("Llama", "ViT", "ResNet")})

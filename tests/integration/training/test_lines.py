"""Every line that wraps a model again is run as it is printed, and changes only what it says."""

import json
import re

import pytest

SETUP = """
import types, numpy
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP
del dn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(3))
    def forward(self, x):
        for layer in self.layers: x = layer(x).tanh()
        return x

def backend(gm, inputs):
    return lambda *args: seen.append('compiled') or gm.forward(*args)

def hook(state, bucket):
    seen.append('hooked'); state['calls'] += 1
    return default_hooks.allreduce_hook(None, bucket)

def step(m): return m(torch.ones(2, 512)).sum()

def settings(m):
    seen.clear()
    for _ in range(2): step(m).backward()
    cap = m.bucket_bytes_cap / 2**20
    return sorted(set(seen)), cap, m.broadcast_buffers, m.gradient_as_bucket_view

OWN = dict(bucket_cap_mb=2, broadcast_buffers=False, gradient_as_bucket_view=True)
seen, state = [], {'calls': 0}
"""


@pytest.fixture(scope="module", autouse=True)
def _setup(pair):
    pair.ddp(SETUP)


def sliders_line(pair, name, cap):
    code = f"_dn.views.explorer.pages.data(_dn.current().splits({name!r})._first)['line']"
    return f"={cap}".join(json.loads(pair.value(f"__import__('json').dumps({code})")))


@pytest.mark.parametrize(
    ("making", "wrapper", "called"),
    [
        ("net = {wrap}", "net", "net"),
        ("trainer = types.SimpleNamespace(model={wrap})", "trainer.model", "trainer.model"),
        ("runs = {{'a': [{wrap}]}}", "runs['a'][0]", "runs['a'][0]"),
        ("ddp = DDP(Net(), **OWN); fast = torch.compile(ddp, backend=backend)", "ddp", "fast"),
        ("pipe = nn.Sequential(nn.Identity(), {wrap})", "pipe[1]", "pipe[1]"),
        ("nets = nn.ModuleDict({{'gen-a': {wrap}}})", "nets['gen-a']", "nets['gen-a']"),
        ("own = DDP(Net(), **OWN); own.compile(backend=backend)", "own", "own"),
        ("inside = DDP(torch.compile(Net(), backend=backend), **OWN)", "inside", "inside"),
    ],
)
def test_the_sliders_line(pair, making, wrapper, called):
    making = making.format(wrap="ddp_notebook.wrap(Net(), compile={'backend': backend}, **OWN)")
    pair.ddp(f"{making}\n{wrapper}.register_comm_hook(state, hook); settings({called})")
    pair.ddp(f"weights = next({called}.parameters())")
    pair.ddp(sliders_line(pair, wrapper, 0.5))
    assert pair.values(f"settings({called})") == [(["compiled", "hooked"], 0.5, False, True)] * 2
    assert pair.values(f"next({called}.parameters()) is weights") == [True] * 2
    assert len(pair.value(f"_dn.current().splits({called!r}).to_dict()['buckets']")) == 3


def test_the_line_of_a_finding(pair):
    pair.ddp("""import ddp_notebook as helpers
torch._dynamo.reset()
stock = torch.compile(DDP(Net(), **OWN), backend='aot_eager'); settings(stock)""")
    [finding] = pair.value("_dn.current().splits('stock').to_dict()['findings']")
    assert finding["code"] == "misaligned"
    assert finding["message"].endswith("# state_dict keys lose _orig_mod.")
    pair.ddp(finding["message"].partition("run: ")[2])
    assert pair.values("settings(stock)") == [([], 2, False, True)] * 2
    assert pair.value("_dn.current().splits('stock').to_dict()['findings']") == []
    pair.ddp("del helpers")


def test_check_and_tune_keep_hooks_and_tunes_line_works(pair):
    cell = pair.ddp("""
holder = types.SimpleNamespace(m=ddp_notebook.wrap(Net(), compile={'backend': backend}, **OWN))
holder.m.register_comm_hook(state, hook); seen.clear(); calls = state['calls']
assert ddp_notebook.check(holder.m, step) and 'hooked' in seen
seen.clear(); tuned = ddp_notebook.tune(holder.m, step, caps=numpy.array([1.0]))
assert 'hooked' in seen and state['calls'] == calls
if rank == 0: print(tuned)""")
    assert "compiled, 1 MiB" in cell.text
    pair.ddp(re.search(r"holder\.m = ddp_notebook.*", cell.text)[0])
    assert "get_ipython" not in cell.text
    cap, eager = pair.values("(tuned.best['bucket_cap_mb'], tuned.best['compile'] is False)")[0]
    assert pair.values("settings(holder.m)")[0] == (
        ["compiled", "hooked"][eager:],
        cap,
        False,
        True,
    )


def test_power_sgd_goes_on_with_other_buckets(pair):
    # Each model has one bucket when it compresses: with more, torch's hook deadlocks on Gloo.
    pair.ddp("""
small = ddp_notebook.wrap(Net(), compile={'backend': backend}, bucket_cap_mb=25)
power = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
small.register_comm_hook(power, powerSGD_hook.powerSGD_hook); settings(small); settings(small)
before = len(power.error_dict[0]); small.module.layers[0].requires_grad_(False)""")
    pair.ddp(sliders_line(pair, "small", 50))
    pair.ddp("settings(small); settings(small)")
    assert pair.values("len(power.error_dict[0]) / before") == [pytest.approx(2 / 3)] * 2


def test_a_hook_that_cannot_be_copied_is_named(pair):
    cell = pair.ddp("""
import threading
locked = ddp_notebook.wrap(Net(), compile={'backend': backend})
locked.register_comm_hook({'calls': 0, 'lock': threading.Lock()}, hook)
ddp_notebook.check(locked, step)""")
    assert "The copies ran without the communication hook hook" in cell.text


def test_a_wrapper_that_is_compiled_from_outside_keeps_its_backend_and_module_hooks(pair):
    pair.ddp("""
import dataclasses
plain = DDP(Net()); outer = torch.compile(plain, backend=backend)
frozen = dataclasses.make_dataclass('Run', ['model'], frozen=True)(outer)
seen.clear(); assert ddp_notebook.check(plain, step) and 'compiled' in seen
settings(outer); plain.register_state_dict_post_hook(lambda m, saved, *_: saved.update(mark=1));""")
    line = sliders_line(pair, "plain", 1)
    assert line.endswith("# then make frozen.model again")
    pair.ddp(line)
    assert pair.values("outer.state_dict()['mark']") == [1, 1]

"""A new wrapper of the same kind runs the code that was compiled for an earlier one."""

import pytest


@pytest.fixture(scope="module", autouse=True)
def _definitions(pair):
    pair.ddp("""
import gc, weakref
QUICK, SHIFT = {'backend': 'aot_eager'}, 1.0
class Net(nn.Module):
    def __init__(self, scale=1.0, breaks=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(3))
        self.scale, self.breaks = scale, breaks
    def forward(self, x):
        x = self.layers[0](x)
        if self.breaks:
            print(end='')
        return self.layers[2](self.layers[1](x).tanh()) * self.scale + SHIFT
x = torch.randn(4, 512)
def start(net=None, x=x, **keywords):
    '''Wrap a model, check its first steps against eager, and count the compiles.'''
    global model
    before = torch._dynamo.utils.counters['stats']['unique_graphs']
    model = dn.wrap(net or Net(), **{'compile': QUICK, 'bucket_cap_mb': 1, **keywords})
    for _ in range(3):
        (output := model(x)).sum().backward()
        torch.testing.assert_close(output, model.module(x))
    return torch._dynamo.utils.counters['stats']['unique_graphs'] - before
""")


def splits(pair):
    return pair.value("_dn.current().splits('model').to_dict()")


@pytest.mark.parametrize("breaks", [False, True])
def test_a_new_instance_compiles_nothing_and_has_the_same_explorer(pair, breaks):
    assert min(pair.values(f"start(Net(breaks={breaks}))")) > 0
    first = splits(pair)
    pair.ddp("old = weakref.ref(model.module.layers[0].weight)")
    for _ in range(10):
        assert pair.values(f"start(Net(breaks={breaks}))") == [0, 0]
    assert splits(pair) == first
    assert pair.values("gc.collect() >= 0 and old() is None") == [True, True]


def test_other_settings_get_their_own_splits(pair):
    for cap, count in ((1, 3), (100, 1), (1, 3)):
        pair.ddp(f"start(bucket_cap_mb={cap})")
        report = splits(pair)
        assert (len(report["graphs"][0]["splits"]), len(report["buckets"])) == (count, count)


@pytest.mark.parametrize(
    "change",
    [
        "net.layers[1].register_forward_hook(lambda m, i, o: o * 2)",
        "net.layers[1].requires_grad_(False)",
        "net.layers[1].forward = lambda x, f=net.layers[1].forward: f(x) * 3",
    ],
)
def test_a_changed_instance_does_not_run_stale_code(pair, change):
    pair.ddp(f"start()\nnet = Net()\n{change}\nassert start(net) > 0")


@pytest.mark.parametrize(
    "each", ["start(Net(scale=n / 3))", "(globals().update(SHIFT=n / 7), start())[1]"]
)
@pytest.mark.slow
def test_a_sweep_does_not_use_up_dynamos_recompiles(pair, each):
    assert pair.values(f"min({each} for n in range(11, 21))") == [1, 1]


def test_code_that_dynamo_does_not_guard_is_compiled_each_time(pair):
    pair.ddp("""
scaled = torch.compiler.allow_in_graph(lambda x: x * FACTOR)
class Opaque(Net):
    def forward(self, x):
        return scaled(super().forward(x))
for FACTOR in (2, 5):
    start(Opaque())""")


@pytest.mark.slow
def test_what_tune_has_compiled_is_used(pair):
    pair.ddp("""
model = dn.wrap(Net(scale=0.5), compile=QUICK)
tuned = dn.tune(model, lambda m: m(x).sum(), caps=[1.5])
assert start(model.module, bucket_cap_mb=1.5) == 0""")

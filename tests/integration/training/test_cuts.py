"""What torch.compile gets right without DDP, wrap gets right. It says what it left out."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[2]

DEFINITIONS = '''
import copy, warnings
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
QUICK = {'backend': 'aot_eager'}

def Model(forward, layers=4, width=64):
    """A module with layers a, b, c and so on, a buffer, and a float."""
    torch.manual_seed(0)
    net = type('Model', (nn.Module,), {'forward': forward})()
    for name in 'abcdefgh'[:layers]:
        net.add_module(name, nn.Linear(width, width))
    net.register_buffer('centre', torch.zeros(width))
    net.scale = 0.5
    return net

def wrap(net, **options):
    return dn.wrap(net, compile=QUICK | options, bucket_cap_mb=0.01)

def agrees(net, prepare=wrap, rows=(8, 8, 5), each_step=lambda net, step: None):
    """Train with eager DDP and with what `prepare` makes, which is left in `model`."""
    global model
    found = []
    for model in (DDP(copy.deepcopy(net)), prepare(net)):
        inner = dn.unwrap(model)
        for step, n in enumerate(rows):
            each_step(inner, step)
            torch.manual_seed(10 * rank + step)
            model.zero_grad()
            (output := model(torch.randn(n, len(inner.centre)) + 1)).square().mean().backward()
            gradients = [p.grad for p in inner.parameters()]
            found.append(copy.deepcopy([output.detach(), gradients, inner.centre]))
    torch.testing.assert_close(found[len(rows):], found[:len(rows)], rtol=1e-4, atol=1e-5)

def centred(self, x):
    a = self.a(x)
    self.centre.lerp_(a.detach().mean(0), 0.5)
    return self.d(a * self.c(self.b(x) - self.centre))

def relu_in_place(self, x):
    x = x - 1
    a = self.a(x.clone())
    x.relu_()
    return self.d(a * self.c(self.b(x)))

def keeps_shape(self, x):
    shape, root = x.shape, x.shape[0] ** -0.5
    return self.d(self.c(self.b(self.a(x)))).flatten().view(shape) * root

def scaled(self, x):
    for layer in self.children():
        x = x + self.scale * layer(x)
    return x

def distilled(self, x):
    with torch.inference_mode():
        target = self.b(self.a(x))
    return self.d(self.c(self.b(self.a(x)))) - target.clone()

def summed_in_place(self, x):
    total = self.a(x)
    for layer in (self.b, self.c, self.d):
        total.add_(layer(x))
    return total

def in_contexts(self, x):
    with torch.no_grad():
        target = self.b(self.a(x))
    with sdpa_kernel(SDPBackend.MATH):
        x = self.d(self.c(self.b(self.a(x))))[None, None]
        return nn.functional.scaled_dot_product_attention(x, x, x)[0, 0] - target

class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)

def reversed_gradient(self, x):
    x = self.a(x)
    return self.d(self.c(y := Reverse.apply(x)) + self.b(x) + y.t().t())

def multiplied(self, x):
    h = self.a(x)
    h @= self.b.weight
    return self.d(self.c(h) + self.b(h))

def by_keyword(self, x):
    h = self.a(x) + 1
    view = h.t()
    y = self.b(x)
    nn.functional.relu(input=h, inplace=True)
    return self.d(self.c(y) + view.t())

def normalised(self, x):
    mean = self.centre.view(1, -1)
    h = nn.functional.batch_norm(self.b(self.a(x)), self.centre, torch.ones(64), training=True)
    return self.d(self.c(h)) + mean

def viewed_without_grad(self, x):
    h = self.a(x)
    with torch.no_grad():
        view = h[:, :]
    return self.d(self.c(h) + self.b(view))

def mapped(self, x):
    return self.d(torch.vmap(torch.sin)(self.a(x)) + self.c(self.b(x)))

def squeezed(self, x):
    y = self.a(x)[None].clone()
    z = self.c(self.b(y))[0]
    y.detach_()
    return self.d(z + y[0])
'''


@pytest.fixture(scope="module", autouse=True)
def _definitions(pair):
    pair.ddp(DEFINITIONS)


def report(kernel):
    return kernel.value("_dn.current().splits('model').to_dict()")


def findings(kernel):
    return {finding["code"]: finding["message"] for finding in report(kernel)["findings"]}


def require_plain_compile(forward):
    if forward == "distilled" and metadata.version("torch").startswith("2.10."):
        pytest.skip("torch 2.10 cannot compile a layer under inference_mode, even without DDP")


def splits(kernel):
    return [split for graph in report(kernel)["graphs"] for split in graph["splits"]]


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        ("centred", 4),
        ("relu_in_place", 4),
        ("keeps_shape", 4),
        ("distilled", 5),
        ("summed_in_place", 4),
        ("in_contexts", 6),
        ("reversed_gradient", 2),
    ],
)
def test_a_program_is_cut_and_gives_eagers_results(pair, forward, count):
    require_plain_compile(forward)
    pair.ddp(f"agrees(Model({forward}))")
    assert len(splits(pair)) == count
    assert "cut-dropped" not in findings(pair)


@pytest.mark.parametrize(
    "forward",
    ["multiplied", "by_keyword", "normalised", "viewed_without_grad", "mapped", "squeezed"],
)
def test_what_a_cut_would_change_does_not_cross(pair, forward):
    pair.ddp(f"agrees(Model({forward}), rows=[8, 8])")
    assert "cut-dropped" not in findings(pair)


def test_drawn_programs_give_eagers_results_at_every_cap(pair):
    pair.ddp(
        f"""
sys.path.append({str(TESTS)!r})
import drawn_programs
alone = [dist.new_group([each]) for each in range(2)][rank]
counts = drawn_programs.check_all(range(rank, 40, 2), alone)""",
        seconds=380,
    )
    counts = pair.values("counts")
    assert sum(each["programs"] for each in counts) > 25
    assert sum(each["cuts"] for each in counts) > 100


STOCK = "lambda net: torch.compile(DDP(net, bucket_cap_mb=1), **QUICK)"


@pytest.mark.parametrize("forward", ["centred", "relu_in_place"])
def test_hand_written_wrapping_keeps_the_order_and_its_cuts(pair, forward):
    pair.ddp(f"torch._dynamo.reset()\nagrees(Model({forward}, width=512), {STOCK})")
    assert [s["params"][0] for s in splits(pair)] == [f"{name}.weight" for name in "abcd"]


def test_an_exported_script_keeps_the_order(kernel):
    kernel.run("%ddp start -n 1 --device cpu")
    code = DEFINITIONS.replace("dn.unwrap(model)", "model.module").replace("dn.wrap", "print")
    kernel.ddp(f"from torch import nn\n{code}\nagrees(Model(centred, width=512), {STOCK}, [8])")
    kernel.run("%ddp export script.py\n%ddp stop")
    assert "ddp_notebook" not in (kernel.cwd / "script.py").read_text()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    subprocess.run([*torchrun, "--local-addr=127.0.0.1", "script.py"], cwd=kernel.cwd, check=True)


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_float_that_changes_is_cut_through_and_compiled_twice(pair, dynamic):
    pair.ddp(f"""
change = lambda net, step: setattr(net, 'scale', 1 / (step + 2))
agrees(Model(scaled), lambda net: wrap(net, dynamic={dynamic}), [8] * 5, change)""")
    assert len(splits(pair)) == 4
    assert [each["step"] for each in report(pair)["compiles"]] == [1, 2]


def test_the_advice_of_dynamic_shapes_compiles_once(pair):
    pair.ddp("agrees(Model(scaled))")
    assert "compile={'dynamic': True}" in findings(pair)["recompiled"]
    first, second = report(pair)["compiles"]
    assert (first["step"], first["reason"], second["step"]) == (1, "first call", 3)
    assert "size mismatch" in second["reason"]
    assert "x = x + self.scale" in first["line"]
    assert min(first["seconds"], second["seconds"]) > 0
    pair.ddp("agrees(Model(scaled), lambda net: wrap(net, dynamic=True))")
    assert (len(report(pair)["compiles"]), len(splits(pair))) == (1, 4)


def test_a_backend_that_lays_outputs_out_differently(pair):
    pair.ddp("""
def turning(gm, examples):
    def run(*inputs):
        assert [t.stride() for t in inputs] == strides
        return [t.t().contiguous().t() for t in gm(*inputs)]
    strides = [t.stride() for t in examples]
    return run
def broadcasts(self, x):
    a = self.a(x)
    mean, part = a.mean(0).expand_as(a), torch.cat((a, a), 1)[:, 1:65]
    return self.d(self.c(self.b(a)) * mean + part)
agrees(Model(broadcasts), lambda net: wrap(net, backend=turning), [8])""")
    assert len(splits(pair)) == 4


PICKY = """
def picky(gm, examples):
    'It fails, inside a context, on a split that ends with sin.'
    if rank in failing and gm.graph.output_node().args[0][0].target == 'sin':
        torch.amp._enter_autocast('cpu', None, True, None)
        raise NotImplementedError('no sin at the end')
    return torch._dynamo.lookup_backend('aot_eager')(gm, examples)
def with_sin(self, x):
    return self.f(self.e(self.d(self.c(self.b(self.a(x))).sin()).cos()).exp())
"""


@pytest.mark.parametrize("failing", [[0, 1], [0], [1]])
def test_a_cut_that_fails_is_dropped_and_the_ranks_agree_on_buckets(pair, failing):
    cell = pair.ddp(f"""{PICKY}
failing = {failing}
agrees(Model(with_sin, 6), lambda net: wrap(net, backend=picky), [8] * 4)""")
    buckets = pair.values("model._get_ddp_logging_data()['rebuilt_per_bucket_param_indices']")
    assert buckets[0] == buckets[1]
    assert len(splits(pair)) == (4 if 0 in failing else 6)
    assert "cut-dropped" in cell.text
    assert "NotImplementedError: no sin at the end" in findings(pair)["cut-dropped"]


def test_ranks_that_recompile_at_different_steps_agree_on_buckets(pair):
    pair.ddp("agrees(Model(keeps_shape), rows=[[8, 5, 8, 8, 8], [5, 5, 5, 1, 8]][rank])")
    buckets = pair.values("model._get_ddp_logging_data()['rebuilt_per_bucket_param_indices']")
    assert buckets[0] == buckets[1]
    assert buckets[0].count(",") == 3


def test_an_error_of_the_whole_graph_is_raised(pair):
    code = "def never(gm, _): raise ValueError('never')\nwrap(Model(scaled), backend=never)"
    assert "ValueError: never" in pair.fail(f"%%ddp\n{code}(torch.ones(64))").traceback


@pytest.mark.parametrize("forward", ["distilled", "keeps_shape"])
def test_a_failed_compile_spoils_nothing_and_its_hint_works(pair, forward):
    require_plain_compile(forward)
    pair.ddp(f"torch._dynamo.reset()\nnet = Model({forward}, width=512)")
    cell = pair.begin(f"%%ddp\nagrees(net, {STOCK})").finish()
    if cell.error:  # torch may mend its own cuts
        assert "Use ddp_notebook.wrap(model)" in cell.traceback
    else:
        assert forward == "keeps_shape"
    pair.ddp("pass")  # the error is let go
    pair.ddp("import gc; gc.collect()\nnet.zero_grad()\nagrees(copy.deepcopy(net))")


def test_a_failed_compile_without_ddp_spoils_nothing(kernel):
    kernel.run("%ddp start -n 1 --device cpu")
    failed = kernel.fail("""%%ddp
def only_once(x, calls=[]):
    calls.append(None)
    assert len(calls) == 1, 'only once'
    return x + 1
allowed = torch.compiler.allow_in_graph(only_once)
def function(x):
    with torch.inference_mode():
        return allowed(x)
torch.compile(function, backend='aot_eager')(torch.ones(2))""")
    assert "only once" in failed.traceback
    kernel.fail("%%ddp\n1 / 0")  # the first error is let go
    kernel.ddp("import gc; gc.collect()\ntorch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()")


def test_layers_that_run_eagerly_are_counted_with_the_cause(pair):
    cell = pair.ddp("""
def noting(layer, x):
    print(end='')
    return layer.forward(x)
def checkpointed(self, x):
    for layer in (self.b, self.c, self.d):
        x = checkpoint(noting, layer, x, use_reentrant=False)
    return x
def outer(self, x):
    return checkpointed(self, self.a(x))
agrees(Model(outer), rows=[8, 8])""")
    for text in (cell.lines[-1], findings(pair)["partly-compiled"]):
        assert "6 of 8 parameters were not compiled" in text
        assert "print(end='')" in text


def test_the_recompile_limit_is_named_and_its_advice_works(pair):
    cell = pair.ddp("""
def counting(self, x):
    self.calls += 1
    return self.a(x) * (self.calls % 7)
net = Model(counting, 1); net.calls = 0
with torch._dynamo.config.patch(recompile_limit=3):
    agrees(net, rows=[8] * 5)""")
    said = findings(pair)
    for text in (cell.lines[-1], said["recompile-limit"]):
        assert "recompile limit and now runs eagerly (self.calls changed from 2" in text
        assert "line 4: self.calls += 1" in text
    assert list(said) == ["recompile-limit"]
    assert [each["step"] for each in report(pair)["compiles"]] == [1, 2, 3]
    pair.ddp(f"""
del net.calls; net.register_buffer('calls', torch.tensor(5))
{said["recompile-limit"].partition("run: ")[2]}
for _ in range(3): model(torch.randn(8, 64)).sum().backward()""")
    assert (list(findings(pair)), len(report(pair)["compiles"])) == (["single-split"], 1)


HEADS = """
def heads(self, x):
    features = torch.vmap(torch.sin)(self.a(x))
    return self.d(self.c(features)), self.b(features).t(), features.detach()
def train(used):
    for _ in range(3):
        model.zero_grad()
        outputs = model(torch.randn(8, 64))
        sum(outputs[each].sum() for each in used).backward()
    return ''.join(name for name, layer in model.module.named_children() if layer.bias.grad is None)
"""


@pytest.mark.parametrize("cap", [0.01, 0.03, 1])
def test_a_head_that_the_loss_leaves_out_gets_none(pair, cap):
    wrap = f"dn.wrap(Model(heads), compile=QUICK, bucket_cap_mb={cap}, find_unused_parameters=True)"
    pair.ddp(f"{HEADS}\nmodel = {wrap}")
    assert pair.values("[train([0]), train([1]), train([0, 1])]") == [["b", "cd", ""]] * 2
    assert pair.values("train([rank])") == [""] * 2
    assert "unused" not in findings(pair)


def test_a_head_that_ddp_gives_zeros_is_named_and_the_advice_works(pair):
    assert "unused" not in pair.ddp(f"{HEADS}\nmodel = wrap(Model(heads))\ntrain([0, 1])").text
    assert "step 4 the loss did not use b.weight, b.bias" in pair.ddp("train([0])").lines[-1]
    pair.ddp(findings(pair)["unused"].partition("run: ")[2])
    assert pair.values("train([0])") == ["b"] * 2


def test_a_head_that_another_batch_of_the_step_used_is_not_named(pair):
    pair.ddp(f"""{HEADS}
model = wrap(Model(heads))
for _ in range(2):
    model.zero_grad()
    with model.no_sync():
        model(torch.randn(8, 64))[0].sum().backward()
    model(torch.randn(8, 64))[1].sum().backward()""")
    assert "unused" not in findings(pair)


@pytest.mark.parametrize("cap", [0.01, 1])
def test_under_static_graph_a_head_that_joins_the_loss_later_is_averaged(pair, cap):
    wrap = f"dn.wrap(Model(heads), compile=QUICK, bucket_cap_mb={cap}, static_graph=True)"
    pair.ddp(f"{HEADS}\nmodel = {wrap}\ntorch.manual_seed(rank)\ntrain([0]); train([0, 1])")
    first, second = pair.values("model.module.b.weight.grad.sum().item()")
    assert first == second != 0
    pair.ddp(findings(pair)["unused"].partition("run: ")[2])
    assert pair.values("train([0])") == ["b"] * 2


def test_each_model_of_a_cell_says_what_was_not_compiled(pair):
    cell = pair.ddp("""
def chatty(self, x):
    for layer in self.children():
        print(end='')
        x = layer(x)
    return x
generator, model = wrap(Model(chatty)), wrap(Model(scaled))
for _ in range(2):
    model(generator(torch.randn(8, 64))).sum().backward()""")
    assert cell.lines[-2].startswith("generator: not compiled")
    assert "print(end='')" in cell.lines[-2]
    assert cell.lines[-1].startswith("model: 4 splits")

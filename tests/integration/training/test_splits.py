"""Splits and buckets of real models on real ranks, held to what torch itself says."""

import json
import re
from importlib import metadata

import pytest

MIB = 2**20

DEFINITIONS = """
import copy, logging, re
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel
QUICK = {'backend': 'aot_eager'}

class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(512, 512) for _ in range(6))
    def run(self, x, layers):
        for layer in layers:
            x = layer(x).tanh()
        return x
    def forward(self, x):
        return self.run(x, self.layers)

class Checkpointed(MLP):
    def forward(self, x):
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False).tanh()
        return x

class Broken(MLP):
    def forward(self, x):
        x = self.run(x, self.layers[:3])
        print(end='')
        return self.run(x, self.layers[3:])

class Ignoring(MLP):
    def __init__(self):
        super().__init__()
        self.layers[1].requires_grad_(False)
        DDP._set_params_and_buffers_to_ignore_for_model(self, ['layers.4.weight'])

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(64, 64, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(64), nn.BatchNorm2d(64)
    def forward(self, x):
        return (x + self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))).relu()

def ResNet():
    return nn.Sequential(nn.Conv2d(3, 64, 3), *(Block() for _ in range(4)))

def Bert():
    return BertForMaskedLM(BertConfig(
        vocab_size=1000, hidden_size=128, num_hidden_layers=3, num_attention_heads=2,
        intermediate_size=512, hidden_dropout_prob=0, attention_probs_dropout_prob=0))

def GPT2():
    return GPT2LMHeadModel(GPT2Config(
        vocab_size=2000, n_embd=128, n_layer=3, n_head=2, n_positions=16, use_cache=False,
        bos_token_id=0, eos_token_id=0, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))

def steps(model, n=3, rows=4):
    torch.manual_seed(rank)
    inner = dn.unwrap(model)
    for _ in range(n):
        model.zero_grad()
        if hasattr(inner, 'config'):
            out = model(torch.randint(1000, (rows, 8))).logits
        else:
            conv = isinstance(inner, nn.Sequential) and isinstance(inner[0], nn.Conv2d)
            out = model(torch.randn(rows, 3, 8, 8) if conv else torch.randn(rows, 512))
        out.square().mean().backward()

class Tables(logging.Handler):
    '''The sizes and parameter names in DDPOptimizer's debug log, for each graph.'''
    def emit(self, record):
        if 'bucket assignments' in record.getMessage():
            lines = record.getMessage().splitlines()
            rows = [line.split('│')[2:4] for line in lines if '│' in line]
            splits = []
            for size, name in rows[1:]:
                splits += [[int(size), set()]] if size.strip() else []
                name = re.sub(r'^L_[a-z]+_|modules_|parameters_', '', name.strip())
                splits[-1][1].add(name.strip('_'))
            logged.append([[size, sorted(names)] for size, names in reversed(splits)])

logged = []
log = logging.getLogger('torch._dynamo.backends.distributed')
log.setLevel(logging.DEBUG); log.handlers = [Tables()]; log.propagate = False
"""


@pytest.fixture(scope="module", autouse=True)
def _definitions(pair):
    pair.ddp(DEFINITIONS)


def report(kernel, name="model"):
    return kernel.value(f"_dn.current().splits({name!r}).to_dict()")


def findings(kernel, name="model"):
    return {finding["code"]: finding["message"] for finding in report(kernel, name)["findings"]}


def sizes(parts):
    return [round(part["bytes"] / MIB) for part in parts]


def explorer_data(kernel):
    code = "_dn.views.explorer.pages.data(_dn.current().splits('model')._first)"
    return json.loads(kernel.value(f"__import__('json').dumps({code})"))


def predicted(data, cap):
    [found] = [each["graphs"] for each in data["predictions"] if each["cap_mb"] == cap]
    return [[{"bytes": size, "ops": ops} for size, ops in graph] for graph in found]


def finding_codes(found):
    """Without the finding that torch 2.10 cannot line these buckets up."""
    return [f["code"] for f in found["findings"] if "Before torch 2.11" not in f["message"]]


@pytest.mark.parametrize(
    ("kind", "cap", "others"),
    [
        ("MLP", 2, [0.25, 3, 12]),
        ("ResNet", 0.25, [0.1, 0.5]),
        pytest.param("Bert", 0.5, [1.5], marks=pytest.mark.slow),
        pytest.param("GPT2", 0.5, [0.25], marks=pytest.mark.slow),
        ("Ignoring", 2, [1]),
        ("Checkpointed", 2, [1]),
        ("Broken", 2, [1]),
    ],
)
def test_models(pair, kind, cap, others):
    cell = pair.ddp(f"""
logged.clear()
torch.manual_seed(0)
net = {kind}()
eager = DDP(copy.deepcopy(net))
model = dn.wrap(net, compile=QUICK, bucket_cap_mb={cap})
steps(eager); steps(model)
gradients = lambda m: {{name: p.grad for name, p in m.named_parameters()}}
torch.testing.assert_close(gradients(model), gradients(eager))
""")
    found = report(pair)
    assert f"model: {sum(len(g['splits']) for g in found['graphs'])} splits" in cell.text
    assert all(len(graph["splits"]) > 1 for graph in found["graphs"])
    assert finding_codes(found) == ["graph-break"] * (kind == "Broken")

    logged = pair.values("logged")[0]
    assert [[s["bytes"] for s in g["splits"]] for g in found["graphs"]] == [
        [size for size, _ in graph] for graph in logged
    ]
    data = explorer_data(pair)
    # The log may know a tied weight by another of its names.
    real = {
        n.replace(".", "_"): p["name"]
        for p in data["parameters"]
        for n in (p["name"], *p["aliases"])
    }
    for graph, theirs in zip(found["graphs"], logged, strict=True):
        for split, (_, names) in zip(graph["splits"], theirs, strict=True):
            assert sorted(split["params"]) == sorted(real[name] for name in names)

    for other in others:
        pair.ddp(f"model = dn.wrap(model, compile={{'backend': 'eager'}}, bucket_cap_mb={other})")
        pair.ddp("steps(model, 2)")
        found = report(pair)
        assert predicted(data, other) == [
            [{"bytes": s["bytes"], "ops": s["ops"]} for s in g["splits"]] for g in found["graphs"]
        ]
        assert "misaligned" not in finding_codes(found)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", [1, 5]),
        ("bucket_cap_mb=2", [2, 2, 2]),
        ("bucket_cap_mb=0.5", [1] * 6),
        ("bucket_cap_mb_list=[3, 1, 2]", [3, 1, 2]),
        ("bucket_cap_mb=2, static_graph=True", [2, 2, 2]),
    ],
)
def test_wrap_lines_splits_up_with_buckets(pair, arguments, expected):
    if "list" in arguments and metadata.version("torch").startswith("2.10."):
        pytest.skip("torch 2.10 has no list of caps")
    pair.ddp(f"model = dn.wrap(MLP(), compile=QUICK, {arguments}); steps(model, 4)")
    found = report(pair)
    splits = found["graphs"][0]["splits"][::-1]
    assert sizes(splits) == expected
    assert [set(s["params"]) for s in splits] == [set(b["params"]) for b in found["buckets"]]


@pytest.mark.slow
def test_wrapping_again_and_again(pair):
    pair.ddp("""
other = torch.compile(DDP(Broken()), **QUICK); steps(other)
model = Broken()
for cap in [1, 2] * 5:
    model = dn.wrap(model, compile=QUICK, bucket_cap_mb=cap); steps(model, 2)
graphs = torch._dynamo.utils.counters['stats']['unique_graphs']
steps(other)
assert torch._dynamo.utils.counters['stats']['unique_graphs'] == graphs
before = dist.group.WORLD._get_sequence_number_for_group()
steps(model, 1)
issued = dist.group.WORLD._get_sequence_number_for_group() - before
""")
    found = report(pair)
    assert [sizes(graph["splits"]) for graph in found["graphs"]] == [[1, 2], [1, 2]]
    assert pair.values("issued")[0] == len(found["buckets"])


def test_fullgraph_and_marks(pair):
    pair.ddp("""
net = Ignoring()
net.spare = nn.Linear(2, 2); net.layers[3].weight = net.layers[2].weight
net.register_buffer('seen', torch.ones(1))
model = dn.wrap(net, compile={**QUICK, 'fullgraph': True}, find_unused_parameters=True)
steps(model)""")
    marks = {p["name"]: p["marks"] for p in explorer_data(pair)["parameters"] if p["marks"]}
    assert marks == {
        **{f"layers.1.{name}": ["frozen"] for name in ("weight", "bias")},
        **{f"spare.{name}": ["unused"] for name in ("weight", "bias")},
        "layers.2.weight": ["tied"],
        "layers.4.weight": ["ignored"],
        "seen": ["buffer"],
    }
    assert report(pair)["ignored"] == ["layers.4.weight"]


def test_a_split_that_was_extended(pair):
    pair.ddp("""
class Mutating(MLP):
    def forward(self, x):
        x = self.run(x, self.layers[:5]) + 1
        half = x[:, :256]
        y = self.layers[5](x + 1)
        half.mul_(2)
        return x + y
model = dn.wrap(Mutating(), compile=QUICK, bucket_cap_mb=1); steps(model)""")
    assert "(extended)" in pair.run("%ddp splits").text
    last = explorer_data(pair)["graphs"][0]["splits"][-1]
    assert last["obstacle"] == "half shares memory that is later changed in place"
    ops = [split["ops"] for split in report(pair)["graphs"][0]["splits"]]
    assert [split["ops"] for split in predicted(explorer_data(pair), 1)[0]] == ops


def test_splits_are_in_the_order_they_run(pair):
    pair.ddp("""
ran = []
def backend(gm, inputs):
    def run(*args):
        ran.append([name for name, p in net.named_parameters() if any(p is a for a in args)])
        return gm(*args)
    return run
normed = nn.utils.parametrizations.spectral_norm
net = nn.Sequential(*[normed(nn.Linear(512, 512)) for _ in range(3)])
model = dn.wrap(net, compile={'backend': backend}, bucket_cap_mb=1)
for _ in range(3): ran.clear(); steps(model, 1)""")
    data, found = explorer_data(pair), report(pair)["graphs"][0]["splits"]
    assert [set(s["params"]) for s in found] == list(map(set, pair.values("ran")[0]))
    nodes = data["graphs"][0]["nodes"]
    assert all(nodes[arg]["split"] <= node["split"] for node in nodes for arg in node["args"])
    assert [each["ops"] for each in predicted(data, 1)[0]] == [each["ops"] for each in found]


def test_each_cut_names_the_parameter_that_filled_it(pair):
    pair.ddp("model = dn.wrap(MLP(), compile=QUICK, bucket_cap_mb=2.5); steps(model)")
    splits = explorer_data(pair)["graphs"][0]["splits"]
    assert [(s["filled_by"], round(s["filled_to"] / MIB), s["cap"] / MIB) for s in splits] == [
        ("layers.0.weight", 3, 2.5),
        ("layers.3.weight", 3, 2.5),
    ]


def test_a_layer_that_is_frozen_after_wrapping_is_marked_and_predicted(pair):
    pair.ddp("model = dn.wrap(MLP(), compile=QUICK, bucket_cap_mb=2); steps(model)")
    pair.ddp("model.module.layers[4].requires_grad_(False);")
    data = explorer_data(pair)
    marked = [p["name"] for p in data["parameters"] if p["marks"] == ["frozen since wrapping"]]
    assert marked == ["layers.4.weight", "layers.4.bias"]
    pair.ddp("=2".join(data["line"]) + "\nsteps(model)")
    assert sizes(predicted(data, 2)[0]) == sizes(report(pair)["graphs"][0]["splits"]) == [1, 2, 2]


def test_a_layer_that_is_unfrozen_after_wrapping_trains_after_the_findings_line(pair):
    pair.ddp("""net = MLP(); net.layers[0].requires_grad_(False)
model = dn.wrap(net, compile=QUICK); steps(model); net.requires_grad_(True);""")
    train = "steps(model); torch.optim.SGD(net.parameters()).step()"
    said = pair.ddp(train).text
    assert "layers.0.weight, layers.0.bias were unfrozen" in said
    assert findings(pair)["unfrozen"].startswith("layers.0.weight and 1 more became trainable")
    pair.ddp(
        findings(pair)["unfrozen"].partition("run: ")[2] + "\nbefore = net.layers[0].bias.clone()"
    )
    assert "unfrozen" not in pair.ddp(train).text
    assert pair.values("net.layers[0].bias.equal(before)") == [False] * 2
    assert "unfrozen" not in findings(pair)


def test_with_no_name_it_is_the_live_model(pair):
    making = "model = DDP(torch.compile(MLP(), **QUICK)); steps(model)"
    pair.ddp(f"import gc; gc.disable(); torch._dynamo.reset()\n{making}\nmodel.cycle = [model]")
    pair.ddp(making)
    assert pair.value("_dn.current().splits().to_dict()['name']") == "model"
    pair.ddp("gc.enable()")


def test_findings_agree_with_the_picture(pair):
    pair.ddp("torch._dynamo.reset()")
    pair.ddp("model = torch.compile(DDP(MLP(), bucket_cap_mb=2), **QUICK); steps(model)")
    waiting = re.findall(r"^\d+ .* split \d+ ", pair.run("%ddp splits").text, re.MULTILINE)
    assert findings(pair)["misaligned"].startswith(f"In {len(waiting)} of 4 buckets")


def test_buckets_in_the_order_of_definition_wait_until_the_advice_is_followed(pair):
    pair.ddp("""
class Backwards(MLP):
    def forward(self, x): return self.run(x, self.layers[::-1])
model = dn.wrap(Backwards(), compile=QUICK, bucket_cap_mb=1, find_unused_parameters=True)
steps(model)""")
    message = findings(pair)["misaligned"]
    assert "83% of all" in message
    pair.ddp(f"{message.partition('run: ')[2]}\nsteps(model)")
    assert finding_codes(report(pair)) == []


def test_the_advice_for_a_single_split_cuts_it_and_a_new_cap_is_reported(pair):
    pair.ddp("model = dn.wrap(MLP(), compile=QUICK, bucket_cap_mb=25); steps(model)")
    said = pair.ddp(findings(pair)["single-split"].partition("run: ")[2]).text
    assert "model: its next forward compiles it, with a 1 MiB cap" in said
    assert "model: 6 splits" in pair.ddp("steps(model)").text
    assert finding_codes(report(pair)) == []
    stock = "model = torch.compile(DDP(MLP(), bucket_cap_mb={}), **QUICK); steps(model)"
    pair.ddp(f"torch._dynamo.reset(); {stock.format(2)}")
    assert "reused" in pair.ddp(stock.format(3)).text


def test_lines_inside_torch_are_given_as_the_users_call(pair):
    pair.ddp("""
model = dn.wrap(nn.TransformerEncoderLayer(8, 2, 8), compile={'backend': 'eager'})
for model.module.dropout.p in (0.1, 0.2): model(torch.randn(2, 2, 8)).sum().backward()""")
    [graph], compiles = explorer_data(pair)["graphs"], report(pair)["compiles"]
    assert compiles[1]["reason"] == "self.dropout.p changed from 0.1"
    [line] = {node["source"] for node in graph["nodes"]} | {each["line"] for each in compiles}
    assert re.match(r"Cell .*: for model.module.dropout.p in", line)


@pytest.mark.slow
def test_a_hugging_face_model_that_computes_its_loss(pair):
    pair.ddp(
        """
net, ids = GPT2(), torch.randint(1000, (4, 8)); del net.transformer.h[1:]
model = dn.wrap(net, compile=QUICK, bucket_cap_mb=0.5)
for _ in range(4): model(ids, labels=ids).loss.backward()""",
        "--profile",
    )
    [graph] = explorer_data(pair)["graphs"]
    assert graph["nodes"][0]["source"].startswith("modeling_gpt2.py")
    assert graph["nodes"][0]["caller"].endswith("model(ids, labels=ids).loss.backward()")
    pair.run("_dn.current().profile().save('trace.json')")
    events = json.loads((pair.cwd / "trace.json").read_text())["traceEvents"]
    named = {each["name"] for each in events if each["name"].startswith("split")}
    assert named == {f"split {number}" for number in range(len(graph["splits"]))}


def test_a_graph_break_in_a_library_is_not_called_the_users(pair):
    pair.ddp("""
source = 'def activate(x):\\n    x = x.sin()\\n    print(end="")\\n    return x.cos()'
library, path = {}, os.path.dirname(torch.__path__[0]) + '/elsewhere/layers.py'
exec(compile(source, path, 'exec'), library)
activate = library['activate']
class Using(MLP):
    def forward(self, x): return self.run(activate(self.layers[0](x)), self.layers[1:])
model = dn.wrap(Using(), compile=QUICK); steps(model)""")
    messages = [f["message"] for f in report(pair)["findings"] if f["code"] == "graph-break"]
    assert messages
    assert all(text.startswith("Code in elsewhere breaks") for text in messages)


def test_a_change_of_batch_shape(pair):
    pair.ddp("model = dn.wrap(MLP(), compile=QUICK); steps(model); steps(model, rows=7)")
    assert "size mismatch" in findings(pair)["recompiled"]
    assert len(report(pair)["graphs"]) == 1
    data = explorer_data(pair)
    assert data["otherGraphs"][0]["nodes"][0]["value"] == "float32[4, 512]"
    first = data["graphs"][0]["nodes"][0]
    assert (first["op"], first["module"]) == ("linear", "layers.0")
    assert first["source"].endswith("x = layer(x).tanh()")


@pytest.mark.parametrize(
    ("code", "finding", "words"),
    [
        ("model = dn.wrap(MLP(), compile=QUICK)", "not-compiled", "not run yet"),
        ("model = DDP(MLP()); steps(model)", "not-compiled", "plain DDP"),
        (
            "model = torch.compile(DDP(nn.Sequential(nn.Linear(512, 2))), **QUICK); steps(model)",
            "not-compiled",
            "nn.Sequential",
        ),
        (
            "steps(torch.compile(MLP(), **QUICK))\n"
            "model = DDP(torch.compile(MLP(), **QUICK)); steps(model)",
            "not-compiled",
            "without DDP",
        ),
        (
            "class Loop(MLP):\n    def forward(self, x):\n"
            "        for layer in self.layers: x = layer(x); print(end='')\n        return x\n"
            "model = dn.wrap(Loop(), compile=QUICK); steps(model)",
            "graph-break",
            "print(end='')",
        ),
        (
            "model = dn.wrap(nn.Linear(512, 2), compile=QUICK); steps(model)",
            "single-split",
            "small",
        ),
        (
            "model = torch.compile(DDP(MLP(), bucket_cap_mb=2), **QUICK); steps(model)",
            "misaligned",
            "model = dn.wrap(model",
        ),
        (
            "for cap in (2, 3): model = torch.compile(DDP(MLP(), bucket_cap_mb=cap), **QUICK); "
            "steps(model)",
            "reused",
            "other settings",
        ),
        (
            "class Odd(MLP):\n    def forward(self, x): return self.run(x.sin() if rank else x, "
            "self.layers)\nmodel = dn.wrap(Odd(), compile=QUICK); steps(model)",
            "ranks-differ",
            "rank 1: 13 operations",
        ),
        (
            "with torch._dynamo.config.patch(optimize_ddp=False):\n"
            "    model = dn.wrap(MLP(), compile=QUICK); steps(model)",
            "optimizer-off",
            "DDPOptimizer is off",
        ),
        (
            "with torch._dynamo.config.patch(optimize_ddp='python_reducer'):\n"
            "    model = dn.wrap(MLP(), compile=QUICK); steps(model)",
            "optimizer-off",
            "Python reducer",
        ),
    ],
)
def test_findings(pair, code, finding, words):
    pair.ddp(f"torch._dynamo.reset()\n{code}")
    assert words in findings(pair)[finding]
    if "python_reducer" in code:  # torch leaves this switched on for the whole process
        pair.ddp(
            "rules = torch._dynamo.trace_rules\n"
            "rules.LEGACY_MOD_INLINELIST.discard('torch.nn.parallel.distributed')\n"
            "rules.get_legacy_mod_inlinelist.cache_clear()\n"
            "torch._inductor.config._fuse_ddp_communication = False"
        )


SCALAR = """
class Scaled(MLP):
    def forward(self, x):
        for layer in self.layers[:2]:
            x = layer(x) * self.scale
        return x
net = Scaled(); del net.layers[2:]
model = torch.compile(DDP(net))
for net.scale in (1.0, 0.5, 0.25): steps(model, 1)"""


@pytest.mark.parametrize(
    ("code", "hint"),
    [
        ("steps(DDP(torch.compile(nn.Sequential(MLP()), **QUICK), bucket_cap_mb=0.5))", "under 1"),
        ("steps(torch.compile(DDP(MLP()), fullgraph=True, **QUICK))", "cannot trace DDP's own"),
        (SCALAR, "where a float, a size or inference_mode crosses"),
    ],
)
def test_known_failures_get_a_hint_and_break_nothing(pair, code, hint):
    if code is SCALAR and pair.values("torch.__version__ >= (2, 16)")[0]:
        pytest.skip("torch 2.16 compiles this")
    pair.ddp("torch._dynamo.reset()")
    assert hint in pair.fail(f"%%ddp\n{code}").traceback.partition("Hint:")[2]
    pair.ddp("model = torch.compile(DDP(MLP()), **QUICK); steps(model)")
    assert sizes(report(pair)["graphs"][0]["splits"]) == [5, 1]


def test_other_forms(pair):
    pair.ddp("model = dn.wrap(MLP(), compile=QUICK, bucket_cap_mb=2); steps(model)")
    pair.run("import ddp_notebook\nreport = ddp_notebook.current().splits()")
    assert len(pair.run("report.plot()").bundles("image/png")) == 1
    assert "x.png" in pair.fail("report.save('x.png')", "ArgumentError").traceback
    cell = pair.run("report")
    [output] = cell.outputs
    assert set(output["data"]) == {"text/plain", "text/html"}
    assert "layers.5.weight" in cell.text

"""Draws small models from a seed, and compares `wrap` with eager mode at every cap.

python tests/drawn_programs.py FIRST COUNT checks that many in one process.
"""

import collections
import copy
import linecache
import os
import random
import sys
import textwrap
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddp_notebook as dn
from ddp_notebook.training import model_records
from ddp_notebook.training.compile.plan import Planner
from ddp_notebook.training.wrapper import split_records

WIDTH = 4
LAYER_BYTES = 4 * WIDTH * WIDTH
DDP = nn.parallel.DistributedDataParallel
BACKEND = os.environ.get("BACKEND", "aot_eager")

# In each, {new} is a new tensor, and {a} and {b} are earlier ones. All have the batch's shape.
STATEMENTS = {
    "branches": ["{new} = {a} * {b}", "{new} = {a} + {b}", "{new} = {a}.tanh()"],
    "in place": [
        "{a}.add_({b})",
        "{a} += {b}.sin()",
        "{new} = nn.functional.relu({a}, True)",
        "{a}[:, :2] *= 2",
        "{a}[0] = {b}[1]",
        "{a}.mul_(0.5)",
    ],
    "buffers": [
        "self.centre.lerp_({a}.detach().float().mean(0), 0.5)",
        "{new} = {a} - self.centre",
        "{new} = ({a} + self.centre).sin()",
        "self.calls += 1; {new} = {a} + self.calls",
        "{new} = self.norm({a}.float())",
    ],
    "views": [
        "{new} = {a}.t().t()",
        "{new} = {a}[:1].expand_as({b})",
        "{new} = torch.cat(({a}, {b}), 1)[:, 1:5]",
        "{new} = {a}.t().contiguous().t()",
        "{new} = {a}.detach()",
        "{new} = Reverse.apply({a})",
        "{new}, _ = torch.cat(({a}, {b}), 1).chunk(2, 1)",
    ],
    "sizes": [
        "shape = {a}.shape",
        "{new} = {a}.reshape(-1).view(shape)",
        "{new} = {a} / shape.numel() + shape[0] // 2",
        "{new} = {a}[{b}.sum(1).argsort()]",
    ],
    "floats": ["factor = shape[0] ** -0.5", "{new} = {a} * factor", "{new} = {a} * self.scale"],
    "random": ["{new} = nn.functional.dropout({a}, 0.25)"],
    "checkpointing": ["{new} = checkpoint(linear, {a}.sin(), {layer}, use_reentrant=False)"],
    "graph breaks": ["torch._dynamo.graph_break()"],
}
CONTEXTS = {
    "autocast": "with torch.autocast('cpu'):",
    "no_grad": "with torch.no_grad():",
    "inference_mode": "with torch.inference_mode():",
}


class Reverse(torch.autograd.Function):
    """A view whose gradient is not its base's."""

    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Writer:
    """Writes the lines of a forward."""

    def __init__(self, seed):
        self.draw = random.Random(seed)
        self.names, self.layers, self.features = ["x", "y"], 0, set()
        self.spare = self.draw.randint(0, 2)  # more uses of a layer. Each adds a cap to try.

    def lines(self, count, layer=None, depth=0):
        found = []
        for _ in range(count):
            roll = self.draw.random()
            if roll < 0.12 and depth < 2:
                feature = self.draw.choice(list(CONTEXTS))
                self.features.add(feature)
                known = len(self.names)
                inner = self.lines(self.draw.randint(1, 3), layer, depth + 1)
                found += [CONTEXTS[feature], *(f"    {line}" for line in inner)]
                if feature != "no_grad":
                    found += [f"{name} = {name}.float().clone()" for name in self.names[known:]]
            elif roll < 0.35 and self.spare and not layer:
                self.spare -= 1
                found.append(self.fill("{new} = linear({a}.float(), {layer})", layer))
            else:
                kinds = list(STATEMENTS)
                [feature] = self.draw.choices(kinds, [3, 4, 3, 3, 2, 2, 1, 1, 0.5])
                self.features.add(feature)
                found.append(self.fill(self.draw.choice(STATEMENTS[feature]), layer))
        return found

    def fill(self, text, layer=None):
        recent = self.names[-3:] if self.draw.random() < 0.6 else self.names
        words = {"a": self.draw.choice(recent), "b": self.draw.choice(self.names)}
        if "{layer}" in text:
            words["layer"] = layer or f"self.w{self.layer()}"
        if "{new}" in text:
            words["new"] = f"v{len(self.names)}"
            self.names.append(words["new"])
        return text.format(**words)

    def layer(self):
        if self.layers and self.draw.random() < 0.15:
            self.features.add("ties")
            return self.draw.randrange(self.layers)
        self.layers += 1
        return self.layers - 1

    def loop(self):
        """Blocks that repeat, or that only look as if they did."""
        self.features.add("repeats")
        self.spare = 0
        carried, first = self.names[-1], self.layers
        self.layers += (blocks := 3)
        body = [self.fill(f"{{new}} = linear({carried}.float(), layer)")]
        body += self.lines(self.draw.randint(2, 3), "layer")
        factor = self.draw.choice(["1", "1", "(i + 1)", "(1 if i else 1.5)"])
        body.append(f"{carried} = {carried} + {self.names[-1]} * {factor}")
        weights = ", ".join(f"self.w{n}" for n in range(first, first + blocks))
        head = f"for i, layer in enumerate([{weights}]):"
        return [head, *(f"    {line}" for line in body)]


@dataclass
class Program:
    """A model, and the steps to run it for: each has a batch size and a value of its float."""

    source: str
    model: nn.Module
    features: set
    steps: list
    in_loss: list
    dynamic: bool | None


def drawn(seed):
    writer = Writer(seed)
    draw = writer.draw
    lines = ["x, y = x.clone(), y.clone()"] * (draw.random() < 0.8)
    lines += [
        "shape, factor = x.shape, self.scale * 2",
        writer.fill("{new} = linear({a}, {layer})"),
    ]
    lines += writer.lines(draw.randint(2, 4))
    if draw.random() < 0.2:
        lines += writer.loop()
    lines += [
        *writer.lines(draw.randint(1, 3)),
        writer.fill("{new} = linear({a}.float(), {layer})"),
    ]
    returned = [writer.names[-1], *draw.sample(writer.names[:-1], draw.randint(0, 2))]
    lines.append(f"return {', '.join(returned)},")
    source = "def forward(self, x, y):\n" + textwrap.indent("\n".join(lines), "    ")

    filename, names = f"<program {seed}>", {"torch": torch, "nn": nn, "checkpoint": checkpoint}
    names["Reverse"] = Reverse
    names["linear"] = nn.functional.linear  # Dynamo takes twice as long over modules
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), names)
    torch.manual_seed(seed)
    model = type("Drawn", (nn.Module,), {"forward": names["forward"]})()
    frozen = draw.randrange(writer.layers) if draw.random() < 0.15 else None
    for n in range(writer.layers):
        model.register_parameter(f"w{n}", nn.Parameter(torch.randn(WIDTH, WIDTH) / 3, n != frozen))
    model.norm = nn.BatchNorm1d(WIDTH)
    model.register_buffer("centre", torch.zeros(WIDTH))
    model.register_buffer("calls", torch.zeros(()))
    rows, scale = draw.choices([(5, 0.5), (3, 0.5), (5, 0.75)], [8, 2, 1])[0]
    in_loss = [0, *(i for i in range(1, len(returned)) if draw.random() < 0.7)]
    in_loss = in_loss[1:] if len(in_loss) > 1 and draw.random() < 0.2 else in_loss
    dynamic = True if draw.random() < 0.05 else None
    return Program(source, model, writer.features, [(5, 0.5), (rows, scale)], in_loss, dynamic)


def results(program, prepare):
    """The outputs, inputs, gradients and buffers after each step, and the model that ran."""
    model, found = copy.deepcopy(program.model), {}
    ready = prepare(model)
    for step, (rows, model.scale) in enumerate(program.steps):
        torch.manual_seed(step)
        model.zero_grad()
        inputs = torch.randn(rows, WIDTH), torch.randn(rows, WIDTH)
        outputs = ready(*inputs)
        sum(outputs[i].float().sin().sum() for i in program.in_loss).backward()
        found[step] = copy.deepcopy(
            {
                "outputs": [each.detach() for each in (*outputs, *inputs)],
                "gradients": {name: p.grad for name, p in model.named_parameters()},
                "buffers": dict(model.named_buffers()),
            }
        )
    return found, ready


def compare(program, expected, prepare):
    torch.compiler.reset()
    actual, ready = results(program, prepare)
    for step, found in actual.items():
        for name, gradient in found["gradients"].items():
            # A write in place can hide that a gradient is None. DDP gives torch.compile zeros too.
            hidden = "in place" in program.features or not isinstance(ready, DDP)
            if hidden and expected[step]["gradients"][name] is None and gradient is not None:
                found["gradients"][name] = gradient if gradient.any() else None
    tolerance = 5e-2 if "autocast" in program.features else 1e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    return ready


def wrong_elsewhere(program, expected, options, group):
    """Say so if torch gets this program wrong with no cut at all."""
    ways = {
        "compiled without DDP": lambda model: torch.compile(model, **options),
        "under eager DDP": lambda m: DDP(m, process_group=group, find_unused_parameters=True),
    }
    for name, prepare in ways.items():
        try:
            compare(program, expected, prepare)
        except Exception:
            return f"wrong {name} too"
    return None


def other_caps(model, graphs, whole_too):
    """One cap, in layers, for each other way in which these graphs can be cut."""
    trained = {name for name, p in model.named_parameters() if p.requires_grad}
    planners = [
        Planner(g.nodes, g.inputs, {i for i, each in enumerate(g.inputs) if each.name in trained})
        for g in graphs
    ]
    caps = {}
    for cap in range(1, 20):
        plans = [planner.plan([cap * LAYER_BYTES]) for planner in planners]
        cuts = tuple((n, span.start) for n, spans in enumerate(plans) for span in spans[1:])
        caps.setdefault(cuts, cap)
    return [cap for cuts, cap in caps.items() if cap > 1 and (cuts or whole_too)]


def check(seed, group=None):
    """Check one program, and count what it covered. Raises if only `wrap` gets it wrong."""
    program = drawn(seed)
    options = {"backend": BACKEND, "dynamic": program.dynamic}
    try:
        expected, _ = results(program, lambda model: model)
    except RuntimeError:
        return collections.Counter({"refused by eager mode": 1})
    counts = collections.Counter({"programs": 1, **dict.fromkeys(program.features, 1)})
    caps = [1]  # in layers
    for cap in caps:

        def wrapped(model, cap=cap):
            keywords = {"bucket_cap_mb": cap * LAYER_BYTES / 2**20, "process_group": group}
            return dn.wrap(model, compile=options, find_unused_parameters=True, **keywords)

        try:
            ddp = compare(program, expected, wrapped)
        except Exception as error:
            if excuse := wrong_elsewhere(program, expected, options, group):
                return collections.Counter({excuse: 1})
            error.add_note(f"Seed {seed}, at a cap of {cap} layers:\n{program.source}")
            raise error from None
        graphs = split_records.record(model_records.of(ddp), None, compiled_outside=False).graphs
        # An error's first words. Tracing a backward that the loss never needs can fail, for one.
        counts.update({f"dropped: {cut.reason:.50}" for g in graphs for cut in g.failed_cuts})
        splits = [split for graph in graphs for split in graph.splits]
        counts.update(cuts=len(splits) - len(graphs), wraps=1)
        counts.update({"shared splits": sum(split.twin is not None for split in splits)})
        if cap == 1:
            caps += other_caps(program.model, graphs, whole_too=seed % 4 == 0)
    return counts


def check_all(seeds, group=None):
    with torch._inductor.config.patch(fallback_random=True):
        return dict(sum((check(seed, group) for seed in seeds), collections.Counter()))


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    print(check_all(range(first, first + count)))

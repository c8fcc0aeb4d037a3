"""The private parts of Dynamo, DDPOptimizer, Inductor and the profiler."""

import contextlib
import logging
import types

import pytest
import torch
from torch import nn
from torch._dynamo import convert_frame
from torch._dynamo.callback import CompilationCallbackHandler
from torch._dynamo.exc import Unsupported
from torch._dynamo.output_graph import OutputGraph

from ddp_notebook._compat import aot_autograd, dynamo, fx_graphs, kineto, patching

X = torch.ones(2, 512)


class Breaks(nn.Module):
    def forward(self, x):
        x = x + 1
        print(end="")
        return x + 2


@pytest.fixture
def graphs(restore):
    """What is seen of each graph that Dynamo compiles."""
    restore(OutputGraph, "call_user_compiler")
    restore(Unsupported, "add_to_stats")
    found = []

    def record(compile_graph, gm, inputs, ending):
        seen = {"nodes": fx_graphs.nodes_of(gm), "inputs": fx_graphs.inputs_of(gm)}
        function = compile_graph()
        found.append({**seen, "ending": ending()})
        found[-1]["compile"] = dynamo.present_compile()
        return function

    dynamo.around_compile(record)
    return found


def test_a_graph_can_be_read(ddp, graphs):
    torch.compile(lambda x: ddp(x), backend="eager")(X)
    assert dynamo.optimize_ddp_mode() == "ddp_optimizer"
    [graph] = [each for each in graphs if each["nodes"]]
    nodes = list(graph["nodes"].values())
    assert [(node.op, node.module, node.value) for node in nodes] == [
        ("linear", str(number), "float32[2, 512]") for number in range(3)
    ]
    assert sorted(each.bytes for each in graph["inputs"]) == [0, 2**20, 2**20, 2**20]
    assert fx_graphs.value_text([X, 1]) == "(float32[2, 512], int)"


def test_each_call_of_torch_compile_is_seen(restore):
    restore(torch._TorchCompileWrapper, "__init__")
    restore(torch._TorchCompileInductorWrapper, "__init__")
    calls = []
    dynamo.on_torch_compile(lambda: calls.append(None))
    torch.compile(print)
    nn.ReLU().compile(backend="eager")
    assert len(calls) == 2


def test_each_frame_is_seen_up_to_the_recompile_limit(restore):
    restore(convert_frame, "_compile", "exceeds_recompile_limit")
    compiled, limits = [], []

    def frame(compile_frame, code):
        result = compile_frame()
        compiled.append((code.co_name, dynamo.has_code(result)))
        return result

    def function(x, holder):
        return x + len(holder.text)

    dynamo.around_frame(frame)
    dynamo.on_recompile_limit(limits.append)
    torch.compile(lambda: 1, backend="eager")()
    with torch._dynamo.config.patch(recompile_limit=2):
        for text in ("a", "b", "c"):
            torch.compile(function, backend="eager")(X, types.SimpleNamespace(text=text))
    assert compiled == [("<lambda>", False), ("function", True), ("function", True)]
    guard, line = fx_graphs.guard_of(*limits)
    assert guard == "holder.text changed from 'b'"
    assert line.endswith("return x + len(holder.text)")


def test_a_backward_that_is_compiled_late_is_timed(graphs, restore):
    restore(CompilationCallbackHandler, "install_callbacks")
    timed = []
    aot_autograd.around_backward_compile(
        lambda seconds: timed.append((*dynamo.present_compile()[:2], seconds))
    )
    output = torch.compile(lambda x: x.sin(), backend="aot_eager")(X.clone().requires_grad_())
    assert timed == []
    output.sum().backward()
    [(frame, number, seconds)] = timed
    assert (frame, number) == graphs[0]["compile"][:2]
    assert seconds > 0


def test_a_graph_break_is_reported_with_the_users_line(graphs):
    breaks = []
    dynamo.on_unsupported(lambda *report: breaks.append(report))
    torch.compile(Breaks(), backend="eager")(X)
    assert 'print(end="")' in fx_graphs.break_at(*graphs[0]["ending"]).source
    assert graphs[1]["ending"] is None
    reason, stack, _ = next(each for each in breaks if each[2])
    assert 'print(end="")' in fx_graphs.break_at(reason, stack).source
    assert "x = x + 1" in next(iter(graphs[0]["nodes"].values())).source


def test_a_recompile_is_counted_with_its_reason(graphs):
    def function(x):
        return x + 1

    before = dynamo.compile_count()
    assert dynamo.compiled_versions(function) == 0
    for value in (X, X.double()):
        torch.compile(function, backend="eager")(value)
    (frame, first, _), (same, second, why) = (each["compile"] for each in graphs)
    assert (frame, first, second) == (same, 0, 1)
    assert "dtype" in why
    assert dynamo.compile_count() == before + 2
    assert dynamo.compiled_versions(function) == 2
    dynamo.forget_compiled_code()
    assert dynamo.compiled_versions(function) == 0


def test_a_recompile_can_stay_static(graphs):
    function = torch.compile(lambda x: x + 1, backend="eager")
    for size in (2, 3, 4):
        with dynamo.as_a_first_compile({}):
            function(torch.ones(size))
    assert dynamo.compiled_versions(function) == 3


def test_the_settings_digests_follow_them():
    before = dynamo.config_hashes()
    for change in (dynamo.with_eager_random, dynamo.without_ddp_optimizer):
        with change():
            assert dynamo.config_hashes() != before
    assert dynamo.config_hashes() == before


def test_a_compiled_module_tells_its_backend():
    plain, in_place = nn.ReLU(), nn.ReLU()
    in_place.compile(backend="eager")
    compiled = torch.compile(plain, backend="aot_eager")
    assert list(map(dynamo.is_compiled, (plain, in_place, compiled))) == [False, True, True]
    assert dynamo.backend_of(compiled).compiler_fn is dynamo.find_backend("aot_eager")


def test_inductor_has_the_settings_that_we_use():
    with dynamo.with_eager_random():
        assert torch._inductor.config.fallback_random
    assert dynamo.missing_cpp_compiler() is False
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert dynamo.missing_cpp_compiler() is True


@pytest.mark.parametrize("mark", [patching.never_compile, patching.graph_break])
def test_dynamo_stays_out_of_a_marked_function(graphs, mark):
    def ours(x):
        return x * 3

    # As with a hook or a signal handler, the caller is no frame that Dynamo traces.
    marked = mark(ours)
    caller = torch.compiler.disable(lambda x: marked(x), recursive=False)
    torch.compile(lambda x: caller(x + 1), backend="eager")(X)
    torch.compile(lambda x: marked(x + 1), backend="eager")(X)
    traced = [node.op for graph in graphs for node in graph["nodes"].values()]
    assert traced.count("mul") == (mark is patching.never_compile)


def test_the_profiler_names_its_events_as_we_expect(ddp, restore, monkeypatch):
    monkeypatch.delenv("KINETO_LOG_LEVEL", raising=False)
    kineto.silence()
    model, optimizer = torch.compile(ddp, backend="aot_eager"), torch.optim.SGD(ddp.parameters())
    with torch.profiler.profile() as session:
        assert kineto.is_profiling()
        torch.compile(lambda x: model(x) * 2, backend="aot_eager")(X).sum().backward()
        optimizer.step()
        # Gloo's thread ends its event after it has woken us. One that ran two has ended the first.
        for _ in range(3):
            torch.distributed.barrier()
    assert not kineto.is_profiling()
    events = kineto.events_of(session)
    assert all(event.start <= event.end and event.launched is None for event in events)
    for prefix in (kineto.COMPILED_NODE, kineto.ALL_REDUCE, kineto.GLOO, kineto.STEP):
        assert any(event.name.startswith(prefix) for event in events), prefix


def test_a_compiled_module_gives_its_options(restore):
    options = dynamo.options_of(torch.compile(nn.Linear(1, 1), backend="eager", dynamic=True))
    assert options["dynamic"] is True
    (in_place := nn.Linear(1, 1)).compile(backend="eager", dynamic=True)
    assert dynamo.options_of(in_place) == options
    assert torch.compile(lambda x: x + 1, **options)(torch.ones(1)) == 2


def test_an_error_while_tracing_has_its_cause_and_the_users_frames(restore, caplog):
    def product(x):
        return x @ x

    logger = logging.getLogger("torch._subclasses.fake_tensor")
    logger.addHandler(caplog.handler)
    dynamo.quieten_fake_tensor_errors()
    with pytest.raises(RuntimeError) as raised:
        torch.compile(product, backend="eager")(X)
    logger.removeHandler(caplog.handler)
    cause, frames = dynamo.cause_of(raised.value)
    assert (type(cause), frames[-1].name) == (RuntimeError, "product")
    assert str(cause).startswith("a and b must have same reduction dim")
    assert "Traceback" not in caplog.text
    assert dynamo.cause_of(cause) is None
    with pytest.raises(RuntimeError) as raised:
        torch.compile(product, backend="eager", dynamic=True)(torch.ones(5, 7))
    cause = dynamo.cause_of(raised.value)[0]
    assert {size for name, size in dynamo.sizes_in(cause).items() if name in str(cause)} == {5, 7}


def test_attributes_are_put_back_after_an_error_too():
    module = torch.nn.Identity()
    with contextlib.suppress(KeyError), patching.attributes_kept(module, "training"):
        module.eval()
        raise KeyError
    assert module.training


def test_cupti_stays_attached_only_on_cuda_and_without_a_teardown(monkeypatch):
    cuda = torch.device("cuda", 0)
    monkeypatch.delenv("TEARDOWN_CUPTI", raising=False)
    monkeypatch.setattr(torch.version, "hip", None)
    assert kineto.leaves_cupti_attached(cuda)
    assert not kineto.leaves_cupti_attached(torch.device("cpu"))
    monkeypatch.setenv("TEARDOWN_CUPTI", "1")
    assert not kineto.leaves_cupti_attached(cuda)
    monkeypatch.setenv("TEARDOWN_CUPTI", "0")  # as torch sets it for CUDA graphs
    assert kineto.leaves_cupti_attached(cuda)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert not kineto.leaves_cupti_attached(cuda)

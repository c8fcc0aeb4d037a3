"""What the splitter assumes of Dynamo's graphs, DDPOptimizer and AOTAutograd."""

import contextlib
import gc

import pytest
import torch
from torch import fx, nn
from torch._dynamo.backends.distributed import DDPOptimizer
from torch._dynamo.output_graph import OutputGraph
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ddp_notebook._compat import (
    aot_autograd,
    ddp_optimizer,
    dynamo,
    fx_effects,
    fx_values,
    thread_state,
)

pytestmark = pytest.mark.usefixtures("restore")


def within_backend(inspect, function, *arguments, **options):
    """What `inspect(graph_module, example_inputs)` returns while `function` is being compiled."""
    found = []
    backend = lambda gm, inputs: found.append(inspect(gm, inputs)) or gm  # noqa: E731
    torch.compiler.reset()
    torch.compile(function, backend=backend, fullgraph=True, **options)(*arguments)
    return found[-1]


def nodes_of(function, *arguments, **options):
    return within_backend(lambda gm, _: list(gm.graph.nodes), function, *arguments, **options)


def names(test, nodes):
    return [fx_effects.name_of(node) for node in nodes if test(node)]


@torch.library.custom_op("contract::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


@torch.library.custom_op("contract::double", mutates_args=("x",))
def double(x: torch.Tensor) -> None:
    x.mul_(2)


doubled.register_fake(torch.empty_like)


def test_writes_are_found():
    def function(x):
        y = (x + 1) & (x + 2)
        y.add_(1)
        y += 1
        y[0] = 1
        nn.functional.relu(y, True)
        nn.functional.relu(y)
        torch.neg(x, out=y)
        double(y)
        y.unsqueeze_(0)
        return doubled(x), y.as_strided((1,), (1,))

    nodes = nodes_of(function, torch.ones(2, dtype=torch.int64))
    in_place = ["add_", "iadd", "setitem", "relu", "unsqueeze_"]
    assert names(fx_effects.works_in_place, nodes) == in_place
    assert names(fx_effects.written_by, nodes) == [*in_place[:4], "neg", "double", "unsqueeze_"]
    assert {fx_effects.first_argument(n).name for n in nodes if n.target == "add_"} == {"y"}
    assert not any(fx_effects.runs_backward(n) or fx_effects.changes_history(n) for n in nodes)
    assert names(fx_effects.changes_metadata, nodes) == ["unsqueeze_"]
    assert names(fx_effects.needs_the_original, nodes) == ["unsqueeze_", "as_strided"]


def test_contexts_are_found():
    def function(x):
        with torch.autocast("cpu"), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
            x = torch.vmap(torch.sin)(x)
        with torch.inference_mode():
            return x + 1

    calls = [n for n in nodes_of(function, torch.ones(2)) if fx_effects.changes_global_state(n)]
    assert len(calls) == 10
    assert fx_effects.exit_of_autocast(calls[0]) is calls[7]
    assert list(filter(fx_effects.sets_grad_mode, calls)) == [calls[1], calls[6]]
    assert [fx_effects.change_of_nesting(each) for each in calls[2:6]] == [0, 1, -1, 0]
    assert len(set(map(fx_effects.setting_of, calls)) - {None}) == 4


def test_calls_that_dynamo_does_not_look_into_are_found():
    allowed = torch.compiler.allow_in_graph(lambda x: x * 2)

    def function(x):
        return nn.functional.gelu(allowed(x)), checkpoint(doubled, x, use_reentrant=False)

    calls = within_backend(lambda gm, _: fx_effects.opaque_calls(gm), function, torch.ones(2))
    assert list(map(fx_effects.is_operator, calls)) == [False, True]
    nodes = nodes_of(function, torch.ones(2))
    assert names(fx_effects.is_opaque, nodes) == ["<lambda>"]
    assert len(names(fx_effects.may_have_own_backward, nodes)) == 2


def test_example_values_show_what_shares_memory():
    nodes = nodes_of(lambda x: (x.t(), x[:1], x + 1, x.chunk(2)), torch.ones(2, 3))
    x, turned, part, other, chunks = map(fx_values.value_of, nodes[:5])
    assert all(map(fx_values.is_plain, (x, *fx_values.tensors_in(chunks))))
    assert not fx_values.may_carry_gradient(chunks)
    assert torch.vmap(lambda y: y * fx_values.may_carry_gradient(y))(torch.ones(1)) == 1
    assert not fx_values.is_plain(torch.ones(1).to_sparse())
    assert list(map(fx_values.fills_storage, (turned, part))) == [True, False]
    assert fx_values.storage_of(x) == fx_values.storage_of(part) != fx_values.storage_of(other)
    assert fx_values.signature(x) == fx_values.signature(other) != fx_values.signature(turned)


def test_a_symbolic_number_can_be_computed_from_its_symbols():
    def inspect(gm, _):
        values = [fx_values.value_of(node) for node in gm.graph.nodes]
        sizes, graph = values[:2], fx.Graph()
        nodes = {fx_values.symbol_of(n): graph.placeholder(f"n{i}") for i, n in enumerate(sizes)}
        joined, root = values[-2], next(v for v in values if isinstance(v, torch.SymFloat))
        assert set(fx_values.symbols_in(joined)) == set(nodes)
        graph.output([fx_values.computed(graph, each, nodes) for each in (joined.shape, root)])
        return fx.GraphModule({}, graph), fx_values.strides_of(joined, sizes)

    def function(x):
        return torch.cat((x, x * x.shape[0] ** 0.5), 1)

    numbers, strides = within_backend(inspect, function, torch.ones(2, 3), dynamic=True)
    assert numbers(9, 5) == [(9, 10), 3.0]
    assert strides([9, 5]) == (10, 1)


def test_a_part_of_a_graph_compiles_in_a_context_of_its_own():
    def inspect(gm, inputs):
        graph, placeholders = fx.Graph(), list(gm.graph.find_nodes(op="placeholder"))
        graph.output(graph.graph_copy(gm.graph, {}))
        part = aot_autograd.as_dynamo_graph(gm, graph, placeholders)
        examples = [aot_autograd.fake_input(inputs[0]), fx_values.value_of(placeholders[1])]
        examples[1] = aot_autograd.fake_like(examples[1])
        with aot_autograd.compiling_a_split():
            compiled = dynamo.find_backend("aot_eager")(part, examples)
            assert torch._guards.TracingContext.get().fw_metadata
        assert torch._guards.TracingContext.get().fw_metadata is None
        return compiled

    x, y = torch.ones(2, 3), torch.ones(2, 3, requires_grad=True)
    compiled = within_backend(inspect, lambda x, y: ((z := x * y)[0], z[1], y.t()), x, y)
    before = aot_autograd.next_node_number()
    outputs = compiled(x, y)
    first, second, view = (aot_autograd.edge_of(each, before) for each in outputs)
    assert first == second
    assert (len(first[0].next_functions), view) == (2, None)
    assert aot_autograd.edge_of(compiled(x, y)[0], before + 1000) is None


@pytest.mark.parametrize(("cache", "donate"), [(True, False), (False, True)])
def test_the_cache_and_donated_buffers_can_be_turned_off(cache, donate):
    function = torch.compile(lambda x: (x @ x) @ x, backend="aot_eager")
    with aot_autograd.configured(cache=cache, donate=donate):
        assert torch._functorch.config.enable_autograd_cache is cache
        output = function(torch.ones(2, 2, requires_grad=True))
    assert (output.grad_fn._forward_cls.metadata.bw_donated_idxs != []) is donate


def test_floats_can_be_made_constants():
    seen = []

    def inspect(gm, _):
        floats = aot_autograd.symbolic_floats()
        seen.append((sorted(value for _, value in floats.values()), len(gm.graph.nodes)))
        with aot_autograd.using_only_floats(()):
            assert aot_autograd.symbolic_floats() == {}
        assert aot_autograd.all_floats_are_inputs()
        if floats:
            with pytest.raises(aot_autograd.signals()) as raised:
                aot_autograd.trace_again_with_constants(floats)
            raise raised.value
        return gm

    function = torch.compile(lambda x, a, b: x * a + b, backend=inspect, dynamic=True)
    for a in (0.5, 0.75):
        with aot_autograd.constants_for_one_frame():
            function(torch.ones(1), a, 0.25)
    assert seen == [([0.25, 0.5], 8), ([], 4), ([0.25, 0.75], 8), ([], 4)]


@pytest.fixture
def handle(restore):
    """A function that has each call of DDPOptimizer go to a handler."""
    restore(OutputGraph, "call_user_compiler")
    restore(DDPOptimizer, "compile_fn", "__init__")
    ddp_optimizer.install(takes_any_cap=lambda: True)

    def install(handler):
        def compile_graph(backend, *_):
            with ddp_optimizer.intercepted(handler):
                return backend()

        dynamo.around_compile(compile_graph)

    return install


def test_ddp_optimizers_splits_can_be_read_and_set(ddp, handle):
    calls = []
    handle(lambda call: calls.append(call) or call.run())
    ddp.bucket_bytes_cap = 1000
    torch.compile(lambda x: ddp(x), backend="eager")(torch.ones(2, 512))
    [call] = calls
    assert isinstance(call, ddp_optimizer.Call)
    assert call.caps == (1000, 1000)
    assert [(p.bytes, len(p.params), len(p.nodes)) for p in call.parts()] == [(2**20, 1, 1)] * 3
    assert [code.count("nn.linear") for code in call.code] == [1] * 3
    call.set_parts([ddp_optimizer.Part([], ["a"], 4, 0)])
    assert call.parts() == [([], ["a"], 4, 0)]

    torch.compiler.reset()
    with dynamo.without_ddp_optimizer():
        torch.compile(lambda x: ddp(x), backend="eager")(torch.ones(2, 512))
    assert calls == [call]


def test_contexts_that_an_error_leaves_open_are_closed():
    def state():
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        keys = str(torch._C._dispatch_tls_local_include_set())
        transforms = torch._C._functorch.get_dynamic_layer_stack_depth()
        return modes, autocast, keys, transforms, torch.backends.cuda.flash_sdp_enabled()

    before = state()
    with contextlib.suppress(KeyError), thread_state.restored_on_error():
        torch.amp._enter_autocast("cpu", torch.float16, True, None)
        torch.nn.attention._sdpa_kernel([SDPBackend.MATH])
        torch._C._functorch._vmap_increment_nesting(2, "error")
        with torch._dispatch.python.enable_python_dispatcher():
            guard = torch.autograd.grad_mode._enter_inference_mode(True)
        raise KeyError
    assert state() == before
    del guard
    gc.collect()
    assert state() == before

"""What waits, what is folded and how it is named, on models that are written out by hand."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.diagnosis.findings import findings
from ddp_notebook.records.graphs import Bucket, Graph, Input, ModelSplits, Node, Parameter, Split
from ddp_notebook.views.explorer import flows
from ddp_notebook.views.explorer.folds import folds
from ddp_notebook.views.explorer.labels import module_labels
from ddp_notebook.views.explorer.overview import overview

SIZES = {"weight": 1000, "bias": 1}


def chain(kinds, buckets, **facts):
    """A split for each of `kinds`. A bucket lists its parameters, as in "2.weight 1.bias"."""
    inputs = [
        Input(f"h.{n}.{name}", f"float32[{size}]", size)
        for n in range(len(kinds))
        for name, size in SIZES.items()
    ]
    nodes = [
        Node("y", "linear", f"h.{n}", "", "", (n - 1,)[:n], (2 * n, 2 * n + 1), (), n, False, kind)
        for n, kind in enumerate(kinds)
    ]
    graph = Graph((Split((), 1001, 1),) * len(kinds), tuple(nodes), tuple(inputs), caps=(1000,))
    sent = [
        Bucket(tuple(f"h.{n}" for n in own), sum(SIZES[n.partition(".")[2]] for n in own))
        for own in map(str.split, buckets)
    ]
    parameters = tuple(Parameter(each.name, each.value, each.bytes, "reduced") for each in inputs)
    return ModelSplits("m", (graph,), tuple(sent), parameters, (1000,), forwards=2, **facts)


def whole(*splits):
    return " ".join(f"{n}.weight {n}.bias" for n in splits)


@pytest.mark.parametrize(
    ("buckets", "share"),
    [
        ([whole(2), whole(1), whole(0)], None),
        ([whole(2, 1), whole(0)], None),
        ([f"{whole(2)} 1.bias", "1.weight 0.bias", "0.weight"], "67%"),  # one byte past each cut
        ([whole(0), whole(1), whole(2)], "67%"),  # at the cuts, in the wrong order
        ([whole(1), whole(2), whole(0)], "33%"),
        (["2.weight", f"2.bias {whole(1)}", whole(0)], None),  # only one byte waits
    ],
)
def test_misaligned_goes_by_the_bytes_that_wait(buckets, share):
    found = {each.code: each.message for each in findings(chain([0] * 3, buckets), [])}
    assert f"{share} of all" in found["misaligned"] if share else found == {}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"value": "bfloat16[1]"}, "Each dtype has buckets of its own"),
        ({"name": "spare"}, "every parameter is in a graph, unlike spare"),
    ],
)
def test_wrap_is_not_advised_where_it_could_not_line_buckets_up(change, words):
    model = chain([0] * 3, [whole(0), whole(1), whole(2)], wrapping="compile outside")
    model = replace(model, parameters=(*model.parameters, replace(model.parameters[1], **change)))
    [finding] = findings(model, [])
    assert words in finding.message
    assert "run: " not in finding.message


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        ("tensor 'x' size mismatch at index 0. expected 4, actual 5", "drop_last=True"),
        ("tensor 'x' size mismatch at index 1. expected 4, actual 5", "pad to one length"),
        ("tensor 'x' dtype mismatch. expected Float, actual Double", "the same type"),
        ("tensor 'x' stride mismatch at index 0. expected 4, actual 1", "contiguous"),
        ("self.scale changed from 0.5", "in a tensor"),
        ("self.mode changed from 'a'", "the same in every call"),
    ],
)
def test_advice_on_a_recompile_fits_its_reason(reason, words):
    model = chain([0] * 2, [whole(1), whole(0)])
    again = replace(model.graphs[0], compile=1, recompile_reason=reason)
    [finding] = findings(replace(model, other_graphs=(again,)), [])
    assert words in finding.message


@st.composite
def models(draw):
    kinds = draw(st.lists(st.sampled_from([[0], [0] * 7, [1], [0, 1] * 5]), min_size=1, max_size=4))
    kinds = [kind for own in kinds for kind in own]
    names = whole(*reversed(range(len(kinds)))).split()
    names = draw(st.just(names) | st.permutations(names))
    length = draw(st.integers(1, 9))
    return chain(kinds, [" ".join(names[n : n + length]) for n in range(0, len(names), length)])


@given(models())
def test_a_bucket_leaves_when_the_reducer_would_send_it(model):
    ready, sent = set(), []
    for split in reversed(range(len(model.graphs[0].splits))):
        ready |= {f"h.{split}.{name}" for name in SIZES}
        while len(sent) < len(model.buckets) and ready >= set(model.buckets[len(sent)].params):
            sent.append(split)
    assert flows.departures(model) == sent


@given(models())
def test_a_fold_hides_only_repeats_and_loses_no_gradient(model):
    kinds, found = [node.kind for node in model.graphs[0].nodes], folds(model)
    assert all(kinds[n] == kinds[n - fold.period] for fold in found for n in fold.splits)
    picture = overview(model, found)
    for kind, number in (("split", len(kinds)), ("bucket", len(model.buckets))):
        boxes = (box for box in picture.boxes if box.kind == kind)
        shown = (n for box in boxes for n in range(box.number, (box.last or box.number) + 1))
        assert sorted(shown) == list(range(number))
    waiting = sum(flow.bytes for flow in flows.flows(model) if flow.waits_for is not None)
    drawn = [ribbon.flow for ribbon in picture.ribbons]
    assert sum(flow.bytes for flow in drawn if flow.waits_for is not None) == waiting
    assert sum(flow.bytes for flow in drawn) == 1001 * len(kinds)


@pytest.mark.parametrize("change", [{"role": "ignored"}, {"aliases": ("other",)}])
def test_a_block_with_an_unusual_parameter_stays_in_view(change):
    model = chain([0] * 48, [whole(n) for n in reversed(range(48))])
    assert [fold.splits for fold in folds(model)] == [range(1, 47)]
    parameters = [replace(p, **change) if p.name == "h.20.bias" else p for p in model.parameters]
    found = folds(replace(model, parameters=tuple(parameters)))
    assert [fold.splits for fold in found] == [range(1, 19), range(22, 47)]


def test_a_label_names_the_blocks_that_are_there_in_whatever_order():
    names = ["t.h.3.mlp.bias", "t.h.0.up.weight", "t.h.4.up.weight", "t.h.2.up.weight", "t.ln.bias"]
    assert module_labels(names) == ["h.0,2-4, ln", "h.0,2-4 +1"]

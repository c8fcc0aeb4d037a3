"""Matching training objects across ranks, and deciding what of them to copy."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.diagnosis.matching import match
from ddp_notebook.diagnosis.repair_plan import repair
from ddp_notebook.records.replicas import ObjectSummary


def part(key, kind="model", path="", **fields):
    return ObjectSummary(key, kind, path, path or key, kind, **fields)


@given(st.lists(st.tuples(st.permutations(range(4)), st.sets(st.integers(0, 3))), max_size=4))
def test_counterparts_are_found_whatever_the_variables_are_called(ranks):
    def parts(names):
        models = [part(f"m{i}", path=f"v{name}") for i, name in enumerate(names)]
        opts = [part(f"o{i}", "optimizer", serves=frozenset([f"m{i}"])) for i in range(4)]
        return models + opts

    held = {
        rank: {p.key: p for p in parts(names) if p.kind == "model" or int(p.key[1]) not in lacking}
        for rank, (names, lacking) in enumerate(ranks)
    }
    groups = match(held)
    assert all(len({each.key for each in group.values()}) == 1 for group in groups)
    assert len(groups) == len({key for own in held.values() for key in own})


def test_a_path_matches_only_objects_of_the_same_model():
    def held(key, model):
        opt = part(key, "optimizer", "opt", serves=frozenset([model]))
        return {"a": part("a"), "b": part("b"), key: opt}

    groups = match({0: held("first", "a"), 1: held("again", "a"), 2: held("first", "b")})
    assert [sorted(group) for group in groups[2:]] == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("source", "target", "copied", "named"),
    [
        ((0, 2), (0, 1), True, False),
        ((0, 0), (0, 1), False, True),  # only the target updates it
        ((0, 2), (5, 6), False, True),  # it differed before
        ((0, 0), (5, 5), False, False),  # the cell did not touch it
    ],
)
def test_a_copy_of_the_weights_is_overwritten_only_if_it_lags(source, target, copied, named):
    group = {
        rank: part(
            "ema",
            "module",
            "ema",
            sums_before={"w": before},
            sums={"w": now},
            samples={1: {"sample": before}},
        )
        for rank, (before, now) in enumerate([source, target])
    }
    done = repair(group, [0, 1], source=0, lagging=[1], early=[1])
    assert (bool(done.copies), bool(done.left)) == (copied, named)

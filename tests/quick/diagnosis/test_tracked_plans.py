"""What the plans of a repair do with an object that is tracked, a rank's own, or only guessed."""

import pytest

from ddp_notebook.diagnosis import repair_plan
from ddp_notebook.diagnosis.matching import match
from ddp_notebook.records.replicas import ObjectSummary

MODEL = {rank: ObjectSummary("model", "model", "model", "model", "") for rank in range(3)}


def group(kind, **flags):
    """An object that differs on rank 2 alone."""
    serves = frozenset(["model"])
    return {
        rank: ObjectSummary(
            "ema", kind, "ema", "ema", "", (), serves, {"state": rank // 2}, **flags
        )
        for rank in MODEL
    }


@pytest.mark.parametrize("kind", ["value", "module"])
@pytest.mark.parametrize("lagging", [[], [2]])
def test_a_tracked_object_is_copied_wherever_it_differs(kind, lagging):
    [belonging] = repair_plan.belonging_to(MODEL, [group(kind, tracked=True, steps=1)])
    plan = repair_plan.repair(belonging, MODEL, 0, lagging, early=[])
    assert (list(plan.copies), plan.left, plan.notes) == ([2], [], [])


def test_one_that_any_rank_calls_its_own_belongs_to_no_model():
    mixed = group("value", tracked=True) | {2: group("value", tracked=True, per_rank=True)[2]}
    assert repair_plan.belonging_to(MODEL, [mixed]) == []


def test_a_guess_copies_nothing_and_its_report_suggests_track():
    guessed = group("tensors")
    plan = repair_plan.repair(guessed, MODEL, 0, lagging=[2], early=[])
    assert (plan.copies, plan.left) == ({}, [2])
    report = repair_plan.not_repaired([guessed[0]], plan.left, 0)
    assert "    %ddp sync ema --from 0\nTo have such state repaired" in report
    assert "ddp_notebook.track" in report


def test_tracked_objects_go_by_their_paths_if_the_ranks_tracked_them_in_another_order():
    def tracked(*paths):
        keyed = zip(("first", "second"), paths, strict=True)
        return {key: ObjectSummary(key, "value", p, p, "dict", tracked=True) for key, p in keyed}

    def pairs(parts):
        return sorted((each[0].path, each[1].path) for each in match(dict(enumerate(parts))))

    assert pairs([tracked("a", "b"), tracked("b", "a")]) == [("a", "a"), ("b", "b")]
    in_a_loop = [tracked("run", "runs[1]"), tracked("runs[0]", "run")]
    assert pairs(in_a_loop) == [("run", "runs[0]"), ("runs[1]", "run")]

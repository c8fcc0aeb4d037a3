"""The comparison of samples, in whatever order they arrive."""

from ddp_notebook.diagnosis.comparison import ReplicaComparison
from ddp_notebook.diagnosis.divergence import UNKNOWN_CAUSE, opening
from ddp_notebook.records.messages import ReplicaSample


def sample(step, checksum, *, moment=None, name="net", rates=None):
    settings = {(group, "lr"): rate for group, rate in (rates or {}).items()}
    sums = {} if checksum is None else {"w": checksum}
    return ReplicaSample("key", name, (0, 1), moment or step, step, sums, settings)


def compared(*samples):
    comparison = ReplicaComparison()
    for rank, each in samples:
        comparison.add(rank, each)
    return comparison


def test_a_rank_that_runs_ahead_is_compared_with_the_same_step():
    ahead = [(0, sample(step, step)) for step in (1, 4, 16)]
    assert compared(*ahead, (1, sample(1, 1)), (1, sample(4, 4))).lines == []
    [line] = compared(*ahead, (1, sample(1, 1)), (1, sample(4, 0)), (1, sample(16, 0))).lines
    assert "first seen after step 4, and not after step 1." in line


def test_the_same_step_at_another_moment_is_not_compared():
    assert compared((0, sample(4, 1, moment="a")), (1, sample(4, 2, moment="b"))).lines == []


def test_settings_alone_are_no_divergence_and_name_their_group():
    first, second = {"w": "0.1", "head": "0.1"}, {"w": "0.1", "head": "0.2"}
    assert compared((0, sample(1, 1, rates=first)), (1, sample(1, 1, rates=second))).lines == []
    [line] = compared((0, sample(1, 1, rates=first)), (1, sample(1, 2, rates=second))).lines
    assert "rate of the group with head was 0.1 on rank 0 and 0.2 on rank 1." in line


def test_the_note_after_the_cell_gets_the_step_though_the_models_name_came_first():
    comparison = compared(
        (0, sample(6, None, name="kept")),
        (0, sample(4, 1, rates={"w": "1"})),
        (1, sample(4, 2, rates={"w": "2"})),
    )
    note = f"{opening('kept', 'w', [1], 0)} {UNKNOWN_CAUSE} %ddp sync --from 0"
    other, merged = comparison.with_notes(["Another note.", note])
    assert other == "Another note."
    assert merged.endswith("dist.all_reduce first. %ddp sync --from 0")
    assert "after step 4" in merged

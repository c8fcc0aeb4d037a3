"""The arithmetic of the profile and of `tune`."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.diagnosis.overlap import covered, overlap, times_of
from ddp_notebook.records.profiles import Event, GraphRun, RankProfile, Span, StepTrace
from ddp_notebook.records.trials import Timing
from ddp_notebook.reports.profile import Profile
from ddp_notebook.reports.tuning import Tuning
from ddp_notebook.training.checks.tracing import MARK, steps


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 9)), max_size=6))
def test_covered_time_counts_each_moment_once(pairs):
    moments = {moment for start, length in pairs for moment in range(start, start + length)}
    assert covered(Span("", start, start + length) for start, length in pairs) == len(moments)


def test_tune_says_what_is_within_noise():
    rounds = {"a": (10, 12, 10, 12), "b": (12, 10.5, 12, 10.5), "c": (20, 22, 21, 22)}
    report = Tuning([Timing(label, {"bucket_cap_mb": 5}, own) for label, own in rounds.items()])
    assert 'Fastest: a. "b" is within noise of it.' in repr(report)
    assert "model = ddp_notebook.wrap(model, bucket_cap_mb=5)" in repr(report)
    assert len(report.plot().axes[0].patches) == 3


def test_on_a_device_spans_are_when_the_kernels_ran():
    node = "autograd::engine::evaluate_function: CompiledFunctionBackward"
    host = [(f"{MARK}2", 0, 0), (node, 2, 3, None, 8), ("c10d::allreduce_", 3.1, 3.2)]
    host += [(node, 4, 5, None, 7), ("c10d::allreduce_", 4.8, 4.9)]
    kernels = [("gemm", 10, 20, 1), ("gemm", 20, 30, 2.5), ("ncclDevKernel", 30, 38, 3.15)]
    kernels += [("gemm", 30, 40, 4.5), ("ncclDevKernel", 40, 47, 4.85)]
    graphs = [GraphRun(range(7, 9), range(2))]
    [step] = steps([Event(*each) for each in host + kernels], graphs, buckets=2)
    assert step.of("split") == [Span("split", 20, 30, 1), Span("split", 30, 40, 0)]
    times = times_of(step)
    assert (times.step_ms, times.hidden_comm_ms, times.exposed_comm_ms) == (37, 8, 7)


def test_an_all_reduce_that_nothing_waits_for_takes_no_part_of_the_next_step():
    def step(number, at, used_until):
        node = "autograd::engine::evaluate_function: AddBackward0"
        events = [(f"{MARK}{number}", at, at), (node, at + 2, at + 6)]
        events += [("c10d::allreduce_", at + 3, at + 3.1), ("gloo:all_reduce", at + 3.2, at + 7)]
        return [*events, ("c10d::allreduce_", at + 4, at + 4.1), ("gloo:x", at + 4.2, used_until)]

    events = [Event(*each) for each in step(1, 0, used_until=15) + step(2, 10, used_until=17)]
    first, second = steps(events, [], buckets=1, finds_unused=True)
    assert (first.end, second.start) == (10, 10)
    for each in (first, second):
        assert [span.number for span in each.of("all_reduce")] == [0, None]


@pytest.mark.parametrize(
    ("made", "frozen", "expected"),
    [
        ([10, 11, 12, 20], 0, [None, 2, 1, 0]),  # a loss with a graph of its own
        ([11, 12], 1, [2, 1]),  # the first split has no backward
        ([11, 12], 0, [None, None]),  # one has none, and it is not known which
    ],
)
def test_a_backward_has_the_number_of_the_split_that_made_it(made, frozen, expected):
    node = "autograd::engine::evaluate_function: CompiledFunctionBackward"
    events = [Event(node, 1 + at, 2 + at, node=n) for at, n in enumerate(reversed(made))]
    graphs = [GraphRun(range(10, 13), range(3), frozen)]
    [step] = steps([Event(f"{MARK}2", 0, 0), *events], graphs, buckets=1)
    assert [span.number for span in step.of("split")] == expected


@pytest.mark.parametrize(
    ("facts", "exposed", "words", "absent"),
    [
        ({}, 0, "Compute limits the step", "mixed precision"),
        ({"may_mix_precision": True}, 0, "try mixed precision", "compiling"),
        ({"splits": ()}, 0, "try compiling the model", "mixed precision"),
        ({"gradient_bytes": 1000, "buckets": ((),)}, 50, "try larger batches", "bucket_cap_mb"),
        ({"gradient_bytes": 2**30, "buckets": ((),)}, 50, "a lower bucket_cap_mb", "batches"),
        ({"misaligned": True}, 50, "see misaligned", "batches"),
    ],
)
def test_advice_fits_the_model(facts, exposed, words, absent):
    spans = Span("backward", 0, 20), Span("all_reduce", 10, 20 + exposed, 0)
    step = StepTrace(1, 0, 20 + exposed, spans)
    facts = {"splits": ((), ()), "buckets": ((), ()), **facts}
    advice = overlap({0: RankProfile("m", (step,), **facts)}).advice
    assert words in advice
    assert absent not in advice


@pytest.mark.parametrize(
    ("later", "words"),
    [
        ([Span("optimizer", 12, 60)], "The optimizer takes 80%"),
        ([Span("backward", 12, 22), Span("all_reduce", 22, 60, 0)], "all but the last under"),
    ],
)
def test_advice_fits_the_loop(later, words):
    step = StepTrace(1, 0, 60, (Span("backward", 0, 10), Span("all_reduce", 10, 12, 0), *later))
    assert words in overlap({0: RankProfile("m", (step,), ((),), ((),))}).advice


def ranks_that_sleep(sleeps, **facts):
    """The summary of ranks that compute for 20 ms a step, after these pauses, and the clock."""
    traces, now = [[] for _ in sleeps[0]], 0
    for number, pauses in enumerate(sleeps):
        sent = now + max(pauses) + 22
        for own, pause in zip(traces, pauses, strict=True):
            at = now + pause
            spans = [Span("forward", at, at + 10), Span("backward", at + 10, at + 20)]
            spans += [Span("all_reduce", at + 15, sent), Span("optimizer", sent, sent + 2)]
            own.append(StepTrace(number, now, sent + 2, tuple(spans)))
        now = sent + 2
    profiles = {r: RankProfile("m", tuple(own), (), (), **facts) for r, own in enumerate(traces)}
    return overlap(profiles), now


@given(st.lists(st.tuples(*[st.sampled_from([0, 0, 3, 80, 600])] * 3), min_size=1, max_size=9))
def test_the_parts_add_up_to_the_clock(sleeps):
    found, clock = ranks_that_sleep(sleeps)
    for times in found.by_rank.values():
        assert times.step_ms * len(sleeps) == pytest.approx(clock)
        assert times.compute_ms + times.waiting_ms + times.outside_ms == pytest.approx(
            times.step_ms
        )
        assert times.exposed_comm_ms <= found.whole.exposed_comm_ms
    assert all(int(share) <= 100 for share in re.findall(r"(\d+)%", found.advice))


@pytest.mark.parametrize(
    ("third", "others", "advice"),
    [
        ((0, 600), (0, 0), "In 4 of 12 steps, rank 1 stalled for 600 ms"),
        ((600, 600), (0, 0), "In 4 of 12 steps, ranks 0-1 stalled for 600 ms"),
        ((0, 80), (0, 80), "The others wait for rank 1"),
        ((80, 80), (80, 80), "Work outside the model"),
        ((0, 0), (0, 0), "Compute limits the step"),
    ],
)
def test_a_stall_is_told_from_a_slow_rank(third, others, advice):
    assert ranks_that_sleep([others, others, third] * 4)[0].advice.startswith(advice)


@pytest.mark.parametrize("cupti", [False, True])
@pytest.mark.parametrize("later_ms", [12.0, 24.0, 48.0])
def test_the_report_says_that_cupti_stays_attached(cupti, later_ms):
    facts = {"later_steps": 40, "later_step_ms": later_ms, "cupti_attached": cupti}
    report = Profile(ranks_that_sleep([(0, 0)] * 4, **facts)[0])
    for text in (repr(report), report._repr_html_()):
        assert bool(re.search("later cells may be slower.*%ddp restart", text)) == cupti
        assert ("next 40 steps took" in text) == (later_ms != 24)
        assert ("ms each, with CUPTI still attached." in text) == (cupti and later_ms != 24)

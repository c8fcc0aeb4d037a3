"""Which faults `--retries` gets past, from real exceptions where the standard library has them."""

import errno
import http.client
import os
import socket
import urllib.error

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch._utils import ExceptionWrapper

from ddp_notebook.diagnosis import retry_policy as policy
from ddp_notebook.diagnosis.verdict import judge
from ddp_notebook.engine.jobs import failures
from ddp_notebook.records.retries import Progress
from ddp_notebook.records.series import StepNumber
from ddp_notebook.records.verdicts import Evidence


def system(number):
    return OSError(number, os.strerror(number))


def named(name, message, base=Exception):
    return type(name, (base,), {})(message)


def http_error(code):
    return urllib.error.HTTPError("", code, "", None, None)


def caused(error, cause):
    error.__cause__ = cause
    return error


def during(error, context):
    error.__context__ = context
    return error


def in_worker(error):
    try:
        raise error
    except Exception:
        wrapper = ExceptionWrapper(where="in DataLoader worker process 0")
    with pytest.raises((type(error), RuntimeError)) as caught:
        wrapper.reraise()
    return during(caught.value, None)


def failure(error):
    return failures.describe(error, None)


def classified(lost=(), **seen):
    evidence = Evidence([0, 1], [0, 1], **seen)
    return policy.classify(judge(evidence), evidence, lost)


S3 = "An error occurred ({}) when calling the GetObject operation"
TRANSIENT = [
    *map(system, (errno.EIO, errno.ESTALE, errno.ENOSPC, errno.ECONNRESET, errno.EHOSTUNREACH)),
    *(TimeoutError(), socket.gaierror(-3, "again"), http.client.IncompleteRead(b"")),
    *(http_error(503), http_error(429), urllib.error.URLError(system(errno.ECONNREFUSED))),
    named("HTTPError", "502 Server Error: Bad Gateway for url", OSError),
    named("ReadTimeout", "read timed out", OSError),
    named("ClientError", S3.format("SlowDown")),
    caused(ValueError("no shard"), ConnectionError()),
    during(RuntimeError("download failed"), TimeoutError()),
]
MISTAKES = [
    *map(system, (errno.ENOENT, errno.EACCES, errno.EISDIR)),
    *(NameError("x"), ZeroDivisionError(), KeyError("TimeoutError"), ValueError("[Errno 5]")),
    *(http_error(404), named("ClientError", S3.format("NoSuchKey"))),
    urllib.error.URLError("unknown url type: s4"),
    during(NameError("loger"), ConnectionError()),
]


@pytest.mark.parametrize("error", TRANSIENT + MISTAKES, ids=repr)
def test_an_error_is_judged_alike_here_and_from_a_loaders_worker(error):
    assert policy.is_transient(failure(error)) == (error in TRANSIENT)
    assert policy.is_transient(failure(in_worker(error))) == (error in TRANSIENT)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed. "), True),
        (RuntimeError("DataLoader worker (pid(s) 7) exited unexpectedly"), True),
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"), True),
        (RuntimeError("NCCL error: remote process exited or there was a network error"), True),
        (RuntimeError("NCCL error: invalid usage"), False),
        (OSError("save on rank 1: could not write in ckpt: No space left on device."), True),
        (OSError("save on rank 1: could not write in ckpt: Permission denied."), False),
    ],
)
def test_errors_that_are_known_only_by_their_text(error, expected):
    assert policy.is_transient(failure(error)) == expected


def test_a_mistake_beside_a_transient_error_is_not_retried():
    network, mistake = failure(ConnectionError()), failure(NameError("x"))
    assert classified(failures={0: network}).text == "rank 0 raised ConnectionError"
    assert "NameError on rank 1" in classified(failures={0: network, 1: mistake})


def test_an_interrupt_or_a_timeout_wins_over_a_death():
    assert classified(deaths={1: -9}).text == "rank 1 died (SIGKILL)"
    assert classified(deaths={1: -9}, interrupted=True) == policy.INTERRUPTED
    assert classified(deaths={1: -9}, timeout=3) == policy.TIMED_OUT


def test_a_lost_context_is_retried_unless_an_assertion_lost_it():
    ecc = {1: failure(RuntimeError("CUDA error: uncorrectable ECC error encountered"))}
    index = {1: failure(RuntimeError("CUDA error: device-side assert triggered"))}
    assert isinstance(classified([1], failures=ecc), policy.Fault)
    assert isinstance(classified([1], failures=index), str)


def fault(error, step=None, updates=0, weights=None):
    progress = Progress(None if step is None else StepNumber(step), updates, weights)
    return policy.Fault("", error, True, progress)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 2)), min_size=1), st.integers(1, 4))
def test_it_stops_at_the_limit_or_at_the_first_repeat(sequence, limit):
    faults = [fault(*each) for each in sequence]
    stops = [n for n, each in enumerate(faults) if policy.refusal(each, faults[:n], limit)]
    repeats = {n for n in range(1, len(faults)) if sequence[n] == sequence[n - 1]}
    assert stops == sorted(repeats | set(range(limit, len(faults))))


def test_with_no_step_variable_the_weights_say_whether_the_step_is_the_same():
    first = fault("a", updates=130, weights=1)
    assert policy.refusal(fault("a", updates=30, weights=1), [first], 9)
    assert not policy.refusal(fault("a", updates=130, weights=2), [first], 9)


def test_the_pause_grows_with_the_run_and_while_it_is_stalled():
    stalled, moving = [fault("a", 9), fault("a", 5)], [fault("a", 1), fault("a", 2)]
    assert policy.pause_seconds(fault("a", 5), moving, 1000) == 10
    assert policy.pause_seconds(fault("a", 5), stalled, 1000) == 40
    assert policy.pause_seconds(fault("a", 5), stalled * 900, 1) == 60
    assert policy.pause_seconds(policy.Fault("", "died", False), stalled, 1000) == 0

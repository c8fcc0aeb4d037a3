"""The frames and the messages of multiprocessing's queues and pools."""

import multiprocessing
import queue
from types import SimpleNamespace

import pytest

from ddp_notebook._compat import process_queues


class Probe:
    def __reduce__(self):
        return str, (process_queues.writes_for_forks(),)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pickler_can_tell_a_queues_start_method(method):
    context = multiprocessing.get_context(method)
    for channel in (context.Queue(), context.SimpleQueue()):
        channel.put(Probe())
        assert channel.get() == str(method == "fork")
        channel.close()


def test_a_pool_has_a_queue_and_a_pipe_has_none():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(str, [Probe()]) == "True"
    near, far = multiprocessing.Pipe()
    near.send(Probe())
    assert far.recv() == "None"


def test_a_worker_answers_each_task_even_if_its_initializer_raises():
    answers = []
    for argument in ("1", "x"):
        tasks = queue.SimpleQueue()
        tasks.put((7, 0, abs, (-2,), {}))
        tasks.put(None)
        process_queues.pool_worker(tasks, SimpleNamespace(put=answers.append), int, [argument])
    assert answers[0] == (7, 0, (True, 2))
    assert answers[1][:2] == (7, 0)
    assert "invalid literal" in str(answers[1][2][1])

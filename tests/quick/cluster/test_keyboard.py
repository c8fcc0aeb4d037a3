"""An Interrupt that is held is never lost."""

import signal

import pytest

from ddp_notebook.cluster.keyboard import held_interrupts


@pytest.fixture(autouse=True)
def _default_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_it_is_counted_once_by_each_block_and_raised_after_the_outermost():
    counts = []

    def interrupted():
        with held_interrupts() as outer:
            with held_interrupts() as inner:
                signal.raise_signal(signal.SIGINT)
            counts.extend([outer.count, inner.count])

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert counts == [1, 1]


def test_a_blocks_own_error_stands_for_it():
    def failing():
        with held_interrupts():
            signal.raise_signal(signal.SIGINT)
            raise ValueError("stopped")

    with pytest.raises(ValueError, match="stopped"):
        failing()

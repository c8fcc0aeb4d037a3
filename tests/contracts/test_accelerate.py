"""Accelerate's private parts."""

import pytest

from ddp_notebook._compat import accelerate


def test_its_state_is_made_afresh_within_the_block_and_put_back_after():
    PartialState = pytest.importorskip("accelerate").PartialState
    with accelerate.state_set_aside():
        PartialState(cpu=True).process_index = 5
        with accelerate.state_set_aside():
            assert PartialState(cpu=True).process_index == 0
        assert PartialState().process_index == 5

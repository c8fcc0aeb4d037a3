"""What `call` and `map` refuse to copy."""

import pytest

from ddp_notebook._compat.accelerate import state_set_aside
from ddp_notebook.cluster import calling
from ddp_notebook.records.transfers import Holdings
from ddp_notebook.serialization.packing import pack
from ddp_notebook.serialization.pickling import SerializationError


def test_training_arguments_that_were_set_up_in_the_notebook_are_refused(tmp_path):
    pytest.importorskip("accelerate")
    kind = pytest.importorskip("transformers").Seq2SeqTrainingArguments
    with state_set_aside():
        arguments = kind(tmp_path, use_cpu=True, report_to="none")
    with pytest.raises(SerializationError) as raised:
        pack({"x": [arguments]}, Holdings(frozenset()), calling.refuse_unfit)
    assert "Make that within the function" in calling.unsendable("x", raised.value)

import pytest

from ddp_notebook.cluster.nccl import configure
from ddp_notebook.records.errors import ArgumentError

ASYNC, OLD_ASYNC = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"
BLOCKING, OLD_BLOCKING = "TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"


def as_torch_reads(env):
    return env.get(ASYNC, env.get(OLD_ASYNC)), env.get(BLOCKING, env.get(OLD_BLOCKING))


@pytest.mark.parametrize(
    ("asked", "inherited", "mode", "values", "said"),
    [
        (None, {}, "recover", ("0", "0"), "recover"),
        ("crash", {}, "crash", ("1", "0"), "watchdog"),
        ("block", {}, "block", ("0", "1"), "block"),
        (None, {ASYNC: "3"}, "crash", ("3", "0"), f"because {ASYNC}=3"),
        (None, {OLD_ASYNC: "1"}, "crash", ("1", "0"), f"because {OLD_ASYNC}=1"),
        (None, {OLD_ASYNC: "1", ASYNC: "0"}, "recover", ("0", "0"), "recover"),
        (None, {OLD_BLOCKING: "true"}, "block", ("0", "true"), f"because {OLD_BLOCKING}=true"),
        (None, {ASYNC: "2"}, "recover", ("2", "0"), f"{ASYNC}=2 is kept"),
        ("recover", {OLD_ASYNC: "1"}, "recover", ("0", "0"), f"{OLD_ASYNC}=1 became 0"),
        ("crash", {BLOCKING: "1"}, "crash", ("1", "0"), f"{BLOCKING}=1 became 0"),
        (None, {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}, "recover", ("2", "0"), "recover"),
        (
            None,
            {"TORCH_NCCL_ENABLE_MONITORING": "1"},
            "recover",
            ("0", "0"),
            "MONITORING=1 is kept",
        ),
    ],
)
def test_modes(asked, inherited, mode, values, said):
    found, env, notes = configure(asked, inherited)
    assert (found, as_torch_reads(env)) == (mode, values)
    assert said in "\n".join(notes)


def test_a_value_that_torch_would_reject():
    with pytest.raises(ArgumentError, match=f"{OLD_ASYNC}=yes"):
        configure(None, {OLD_ASYNC: "yes"})

from pathlib import Path

import pytest

from ddp_notebook.config.nccl import configure, policy, recorder_notes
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


@pytest.mark.parametrize("mode", ["recover", "crash", "block"])
def test_each_setting_is_in_the_manual_and_yields_to_the_user(mode):
    manual = (Path(__file__).parents[3] / "docs" / "nccl.md").read_text().splitlines()
    for setting in [
        *policy(mode, "2.11", one_machine=True),
        *policy(mode, "2.16", one_machine=True),
    ]:
        [row] = [line for line in manual if line.startswith("| `") and f"`{setting.name}`" in line]
        assert f"| {setting.reason} | {setting.cost} |" in row
        assert f"`{setting.value}`" in row
    for setting in policy(mode, "2.11", one_machine=True):
        assert configure(mode, {}, "2.11", one_machine=True)[1][setting.name] == setting.value
        if setting.name not in (ASYNC, BLOCKING):
            _, env, notes = configure(mode, {setting.name: "7"}, "2.11", one_machine=True)
            assert env[setting.name] == "7"
            assert f"{setting.name}=7 is kept" in notes[-1]


@pytest.mark.parametrize(
    ("backend", "env", "torch", "warned"),
    [
        ("nccl2", {}, "2.14.1+cu130", True),
        ("nccl", {"TORCH_DIST_USE_NCCL2": "1"}, "2.14.0", True),
        ("nccl", {}, "2.14.1", False),
        ("nccl2", {}, "2.16.0", False),
    ],
)
def test_a_backend_with_no_recorder_is_named(backend, env, torch, warned):
    assert bool(recorder_notes(backend, env, torch)) == warned


def test_a_value_that_torch_would_reject():
    with pytest.raises(ArgumentError, match=f"{OLD_ASYNC}=yes"):
        configure(None, {OLD_ASYNC: "yes"})

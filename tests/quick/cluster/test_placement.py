import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook.config.environment import shared_variables
from ddp_notebook.config.placement import place
from ddp_notebook.config.settings import checked, numbers
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.launch import Hardware
from ddp_notebook.views.words import spans

MAP = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl", "mps": "gloo"}
CPU = Hardware(None, 0, None, MAP, ("gloo",))
CUDA_BUILD = Hardware(None, 0, "cuda", MAP, ("gloo", "nccl"))
MAC = Hardware("mps", 1, "mps", MAP, ("gloo",))
XPU = Hardware("xpu", 2, "xpu", MAP, ("gloo", "xccl"))
UNKNOWN = Hardware("npu", 2, "npu", MAP, ("gloo", "hccl"))
NO_NCCL = Hardware("cuda", 2, "cuda", MAP, ("gloo",))
VISIBLE = "CUDA_VISIBLE_DEVICES"


def cuda(count):
    return Hardware("cuda", count, "cuda", MAP, ("gloo", "nccl"))


@pytest.mark.parametrize(
    ("hardware", "asked", "devices", "backend", "reason"),
    [
        (CPU, {}, "cpu cpu", "gloo", "no GPU"),
        (CPU, {"n": 3}, "cpu cpu cpu", "gloo", "no GPU"),
        (CUDA_BUILD, {}, "cpu cpu", "gloo", "built for cuda"),
        (MAC, {}, "cpu cpu", "gloo", "Apple"),
        (XPU, {}, "xpu:0 xpu:1", "xccl", "default for xpu"),
        (UNKNOWN, {"backend": "hccl"}, "npu:0 npu:1", "hccl", "--backend"),
        (UNKNOWN, {"backend": "hccl", "gpus": 1}, "npu:1", "hccl", "--backend"),
        (cuda(1), {}, "cuda:0", "nccl", "default for cuda"),
        (cuda(3), {}, "cuda:0 cuda:1 cuda:2", "nccl", "default for cuda"),
        (cuda(4), {"n": 2}, "cuda:0 cuda:1", "nccl", "default for cuda"),
        (cuda(2), {"n": 3}, "cuda:0 cuda:1 cuda:0", "gloo", "share a GPU"),
        (cuda(4), {"gpus": "3,3"}, "cuda:0 cuda:0", "gloo", "share a GPU"),
        (cuda(2), {"device": "cpu"}, "cpu cpu", "gloo", "asked for"),
        (cuda(2), {"backend": "GLOO"}, "cuda:0 cuda:1", "gloo", "--backend"),
    ],
)
def test_placement(hardware, asked, devices, backend, reason):
    placement = place(checked(**asked), hardware, {})
    assert (" ".join(placement.devices), placement.backend) == (devices, backend)
    assert reason in placement.reason


@pytest.mark.parametrize(
    ("inherited", "gpus", "expected"),
    [
        ({}, "0,2", {VISIBLE: "0,2"}),
        ({VISIBLE: "4,5,7"}, "2,0", {VISIBLE: "7,4"}),
        ({VISIBLE: "GPU-aa, MIG-bb/1/0,GPU-cc"}, "1-2", {VISIBLE: "MIG-bb/1/0,GPU-cc"}),
        ({VISIBLE: "4,5,7"}, None, {}),
        ({"HIP_VISIBLE_DEVICES": "1,2,3"}, "1", {"HIP_VISIBLE_DEVICES": "2"}),
    ],
)
def test_visible_devices_are_opaque(inherited, gpus, expected):
    assert place(checked(gpus=gpus), cuda(3), inherited).env == expected


@pytest.mark.parametrize(
    ("hardware", "asked", "words"),
    [
        (UNKNOWN, {}, "npu.*--backend"),
        (NO_NCCL, {}, "lacks nccl.*--backend"),
        (CPU, {"gpus": "0"}, "--gpus 0: no GPU"),
        (CPU, {"backend": "nccl"}, "--backend nccl"),
        (CPU, {"device": "cuda"}, "--device cuda"),
        (MAC, {"device": "mps"}, "--device cpu"),
        (cuda(2), {"gpus": "0,2"}, "no GPU 2"),
        (cuda(2), {"gpus": [-1]}, "no GPU -1"),
        (cuda(2), {"gpus": "0,1", "n": 1}, "-n 1"),
        (cuda(1), {"n": 2, "backend": "nccl"}, "one CUDA GPU for each rank"),
        (cuda(2), {"backend": "nccl-lazy"}, "--backend nccl-lazy: .*Use nccl"),
        (cuda(2), {"backend": "cpu:gloo,cuda:NCCL-lazy"}, "cuda:NCCL-lazy: .*Use nccl"),
        (CPU, {"n": 0}, "-n 0"),
        (CPU, {"n": 1.5}, "1.5"),
        (CPU, {"gpus": "1-0"}, "'1-0'"),
        (CPU, {"collective_timeout": float("nan")}, "nan"),
    ],
)
def test_refusals_name_the_value(hardware, asked, words):
    with pytest.raises(ArgumentError, match=words):
        place(checked(**asked), hardware, {})


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6))
def test_each_rank_gets_the_gpu_it_was_given_and_the_list_never_widens(picks):
    entries = ["GPU-a", "7", "MIG-c", "2"]
    placement = place(checked(gpus=picks), cuda(4), {VISIBLE: ",".join(entries)})
    visible = placement.env[VISIBLE].split(",")
    assert [visible[int(d.split(":")[1])] for d in placement.devices] == [entries[i] for i in picks]
    assert set(visible) == {entries[i] for i in picks}


@given(st.sets(st.integers(0, 70), min_size=1))
def test_printed_ranks_can_be_typed_back(ranks):
    assert numbers(spans(ranks), "--ranks") == tuple(sorted(ranks))


def variables(inherited, cores=8, **asked):
    settings = checked(**asked)
    return shared_variables(settings, place(settings, CPU, inherited), inherited, cores)


def test_threads_are_divided_unless_chosen():
    assert variables({}, n=3)[0]["OMP_NUM_THREADS"] == "2"
    assert variables({}, n=16)[0]["OMP_NUM_THREADS"] == "1"
    assert variables({"OMP_NUM_THREADS": "5"})[0]["OMP_NUM_THREADS"] == "5"


def test_accelerate_is_told_of_cpu_ranks_unless_the_user_has_chosen():
    assert variables({})[0]["ACCELERATE_USE_CPU"] == "true"
    assert variables({}, env={"ACCELERATE_USE_CPU": "false"})[0]["ACCELERATE_USE_CPU"] == "false"


def test_an_inherited_interface_is_overridden_aloud():
    env, notes = variables({"GLOO_SOCKET_IFNAME": "eth0"})
    assert env["GLOO_SOCKET_IFNAME"].startswith("lo")
    assert "--env GLOO_SOCKET_IFNAME=eth0" in notes[0]
    assert variables({}, env={"GLOO_SOCKET_IFNAME": "eth0"})[0]["GLOO_SOCKET_IFNAME"] == "eth0"

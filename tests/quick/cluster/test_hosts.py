"""Planning for several hosts, as pure logic."""

import shlex
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_placement import CPU, cuda

from ddp_notebook.config import nccl
from ddp_notebook.config.environment import torchrun_variables
from ddp_notebook.config.planning import plan
from ddp_notebook.config.settings import as_flags, checked, completed
from ddp_notebook.magics import commands, flags  # noqa: F401  (importing commands declares them)
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.launch import Machine


def planned(*hardware, **asked):
    hosts = [
        (
            f"h{i}",
            Machine(i, 1, "", "", 8, "", f"10.0.0.{i}", f"eth{i}", {}),
            replace(h, forkable=True),
        )
        for i, h in enumerate(hardware)
    ]
    return plan(completed(checked(**{"launcher": "slurm", **asked})), hosts, "run")


@given(st.lists(st.integers(1, 8), min_size=2, max_size=5))
def test_every_gpu_gets_one_rank_with_torchruns_numbers(counts):
    made = planned(*map(cuda, counts))
    layout = [site.ranks for site in made.nodes]
    found = [torchrun_variables(r, layout, made.store_host, "") for r in range(sum(counts))]
    assert [(env["GROUP_RANK"], f"cuda:{env['LOCAL_RANK']}") for env in found] == [
        (str(node), f"cuda:{gpu}") for node, n in enumerate(counts) for gpu in range(n)
    ]
    assert [f"cuda:{env['LOCAL_RANK']}" for env in found] == list(made.placement.devices)
    assert {(env["MASTER_ADDR"], env["WORLD_SIZE"]) for env in found} == {
        ("10.0.0.0", str(sum(counts)))
    }
    assert made.nodes[1].env["GLOO_SOCKET_IFNAME"] == "eth1"
    assert "NCCL_SOCKET_IFNAME" not in made.nodes[1].env
    assert len(made.notes) == 1


def test_counts_backends_and_forks():
    assert [len(s.ranks) for s in planned(CPU, CPU, n=5, hosts="a:1,b").nodes] == [1, 4]
    assert planned(cuda(2), cuda(1), n=4).placement.backend == "gloo"
    assert planned(cuda(2)).store_host == "127.0.0.1"
    fresh = [{}, {"gpus": "1"}, {"env": {"LD_PRELOAD": "x"}}]
    assert [planned(cuda(2), **asked).nodes[0].fresh for asked in fresh] == [False, True, True]


@pytest.mark.parametrize(
    ("hardware", "asked", "words"),
    [
        ((CPU, cuda(1)), {}, "cpu on h0, cuda on h1"),
        ((cuda(4), cuda(1)), {"gpus": "2"}, "On h1: --gpus: there is no GPU 2"),
        ((CPU, CPU), {"n": 3}, "-n 3 does not fit 2 hosts"),
        ((CPU, CPU), {"n": 3, "hosts": "a:1,b:1"}, "-n 3"),
        ((CPU,), {"launcher": "ssh"}, "needs hosts"),
        ((CPU,), {"launcher": "pbs"}, "--launcher pbs"),
        ((CPU,), {"launcher": None, "python": "python3"}, "Add --hosts"),
        ((CPU,), {"python": "--help"}, "--python '--help'"),
        ((CPU,), {"launcher_options": {"--wrap": "x"}}, "no dash"),
        ((CPU,), {"launcher_options": {"comment": "x\n#SBATCH -N9"}}, "one line"),
        ((CPU,), {"launcher": "mpi", "launcher_options": {"tag-output": ":"}}, "misread"),
    ],
)
def test_refusals(hardware, asked, words):
    with pytest.raises(ArgumentError, match=words):
        planned(*hardware, **asked)


@given(st.text(st.characters(exclude_characters="\0\r\n", codec="utf-8")))
def test_the_line_to_retry_with_keeps_the_settings(value):
    settings = checked(
        n=3,
        gpus="0,2",
        env={"A": value},
        hosts={"a": 1, "me@b": None},
        launcher_options={"x": value},
    )
    advice = nccl.hang_advice(as_flags(settings), "nccl", 2)
    [line] = [each for each in advice.split("\n") if each.endswith(" NCCL_P2P_DISABLE=1")]
    assert shlex.split(line)[:2] == ["%ddp", "start"]
    again = checked(**flags.subcommand("start").parse(flags.split(line)[2:]))
    assert again == replace(settings, env={"A": value, "NCCL_P2P_DISABLE": "1"})

"""Reading a container's limits, and fitting the ranks to them."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ddp_notebook import limits
from ddp_notebook.config import container, planning
from ddp_notebook.records.launch import Hardware, Limits, Machine, Settings

MIB = 1 << 20
TWO_GPUS = Hardware("cuda", 2, "cuda", {"cuda": "nccl", "cpu": "gloo"}, ("gloo", "nccl"), "2.10")


@pytest.mark.parametrize(
    ("membership", "files", "cores", "free"),
    [
        ("0::/", {"cpu.max": "250000 100000", "memory.max": 900}, 2, 900),
        ("0::/", {"cpu.max": "50000 100000", "memory.max": 900, "memory.current": 890}, 1, 900),
        (
            "0::/jobs/mine",
            {
                "jobs/cpu.max": "400000 100000",
                "jobs/mine/cpu.max": "max 100000",
                "jobs/mine/memory.max": "max",
                "jobs/memory.max": 900,
                "jobs/memory.current": 800,
                "jobs/memory.stat": "anon 500\ninactive_file 300",
            },
            4,
            400,
        ),
        (
            "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            {
                "cpu/cpu.cfs_quota_us": 300000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 900,
                "memory/memory.usage_in_bytes": 800,
                "memory/memory.stat": "active_file 1\ntotal_active_file 50",
            },
            3,
            150,
        ),
        ("", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 1, "memory.max": 5}, 64, 5),
    ],
)
def test_both_versions_of_cgroups(tmp_path, monkeypatch, membership, files, cores, free):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n" if text else "")
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)
    monkeypatch.setattr(limits, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(limits, "visible_cores", lambda: 64)
    assert (limits.cores(), limits.free_memory()) == (cores, free)


def plan(settings=None, freed=0, cores=4, environ=None, **allowed):
    machine = Machine(0, 1, "", "", cores, "/scratch", "", "", environ or {}, Limits(**allowed))
    return planning.plan(settings or Settings(), [("here", machine, TWO_GPUS)], "", freed)


def test_a_roomy_machine_gets_no_note_and_no_variable():
    roomy = plan(visible_cores=4, free_memory=8 << 30, shared_memory=1 << 30)
    assert [note for note in roomy.notes if not note.startswith("NCCL errors")] == []
    changed = {"NCCL_SHM_DISABLE", "MPLCONFIGDIR"}
    assert not changed & roomy.nodes[0].env.keys()


def test_a_quota_is_shared_among_the_ranks():
    env = plan(visible_cores=96).nodes[0].env
    assert env["OMP_NUM_THREADS"] == env["TORCHINDUCTOR_COMPILE_THREADS"] == "2"


@pytest.mark.parametrize(
    ("asked", "cores", "visible", "workers"),
    [
        ({}, 16, 16, "8"),
        ({}, 192, 192, "32"),
        ({}, 1, 1, "1"),
        ({"n": 4}, 16, 16, "4"),
        ({"env": {"TORCHINDUCTOR_COMPILE_THREADS": "5"}}, 16, 16, "5"),
        ({"device": "cpu"}, 16, 16, None),
        ({"device": "cpu"}, 16, 192, "8"),
        ({"device": "cpu"}, 96, 192, "32"),
    ],
)
def test_gpu_ranks_share_the_cores_for_compiling(asked, cores, visible, workers):
    env = plan(Settings(**asked), cores=cores, visible_cores=visible).nodes[0].env
    assert env.get("TORCHINDUCTOR_COMPILE_THREADS") == workers


@pytest.mark.parametrize(
    ("launcher", "environ", "advice"),
    [
        ("slurm", {"SLURM_JOB_ID": "7"}, "--launcher-option cpus-per-task=2"),
        (None, {"SLURM_JOB_ID": "7"}, "Slurm job with --cpus-per-task=2"),
        (None, {}, "fewer ranks"),
    ],
)
def test_gpu_ranks_that_outnumber_the_cores_get_a_note(launcher, environ, advice):
    def notes(cores, **asked):
        made = plan(Settings(launcher=launcher, **asked), cores=cores, environ=environ)
        return [note for note in made.notes if "GPU ranks" in note]

    [note] = notes(1)
    assert note.startswith("2 GPU ranks share 1 CPU core,")
    assert advice in note
    assert notes(2) == notes(1, n=1) == notes(1, device="cpu") == []


def test_nccl_keeps_out_of_a_small_dev_shm_unless_told_otherwise():
    assert plan(shared_memory=64 * MIB).nodes[0].env["NCCL_SHM_DISABLE"] == "1"
    for settings in (
        Settings(n=1),
        Settings(device="cpu"),
        Settings(env={"NCCL_SHM_DISABLE": "0"}),
    ):
        made = plan(settings, shared_memory=64 * MIB)
        assert made.nodes[0].env.get("NCCL_SHM_DISABLE", "0") == "0"
        assert "sockets" not in "".join(made.notes)


@given(st.integers(0, 2000 * MIB), st.integers(0, 500 * MIB))
def test_only_a_number_that_was_left_to_us_is_lowered(free, freed):
    made = plan(freed=freed, free_memory=free)
    both = free + freed >= 2 * container.RANK_BYTES
    assert made.placement.devices == ("cuda:0", "cuda:1")[: 1 + both]
    assert any("has room for" in note for note in made.notes) != both
    for asked in ({"n": 2}, {"gpus": (0, 1)}):
        assert len(plan(replace(Settings(), **asked), free_memory=free).placement.devices) == 2

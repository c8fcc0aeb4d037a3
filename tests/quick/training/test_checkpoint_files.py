"""A checkpoint's files in one plain process: format, damage, mismatches, kills, a full disk.

The models are under plain DDP, since `wrap` would patch Dynamo for the other tests in this process.
"""

import gc
import json
import os
import random
import re
import resource
import subprocess
import sys
import types
import uuid
from pathlib import Path

import checkpointed
import pytest
import torch

import ddp_notebook as dn
from ddp_notebook.training.data import epochs

ROOT = Path(__file__).parents[3]
SAMPLES = ROOT / "tests/compatibility/samples"


pytestmark = pytest.mark.usefixtures("own_group")


@pytest.fixture
def saved(tmp_path):
    epochs.begin_cell(uuid.uuid4().hex)  # as a new cell does
    checkpointed.train(checkpointed.build("plain"), tmp_path / "ckpt", 7)
    return tmp_path / "ckpt"


def refused(folder, kind, pattern, **changes):
    """A load must raise this, and leave the objects and the generators as they were."""
    run = checkpointed.build("plain", seed=5) | changes

    def state():
        plain = run["schedule"].last_epoch, len(run["opt"].state), random.getstate()
        return checkpointed.digest(run["model"]), plain, torch.get_rng_state().tolist()

    before = state()
    with pytest.raises(kind, match=pattern):
        dn.load(folder, **run)
    assert state() == before


@pytest.mark.parametrize("version", [1, 2])
def test_the_sample_of_each_format_loads_whole(version):
    sample = SAMPLES / f"checkpoint_{version}"
    run, expected = (
        checkpointed.build("plain", seed=5),
        json.loads((sample / "expected.json").read_text()),
    )
    assert dn.load(sample, **run) == {"epoch": 1, "step": 7}
    assert checkpointed.digest(run["model"]) == expected["model"]
    assert [int(each["step"]) for each in run["opt"].state.values()] == [7] * 6
    assert (run["schedule"].last_epoch, run["scaler"].get_scale()) == (7, 2.0**17)
    assert random.random() == expected["random"]
    assert [y.tolist() for _, y in run["train"]] == expected["labels"]


def test_the_manuals_lines_load_the_weights_without_this_package(saved):
    [lines] = re.findall(
        r"```python\n(import json.*?)```", (ROOT / "docs/checkpoints.md").read_text(), re.S
    )
    start = "import sys, torch; from torch import nn; sys.modules['ddp_notebook'] = None\n"
    start += "net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), "
    start += "nn.Linear(16, 2))\n"
    end = "print([t.tolist() for t in net.state_dict().values()])"
    printed = subprocess.check_output([sys.executable, "-c", start + lines + end], cwd=saved.parent)
    dn.load(saved, model=(net := checkpointed.layers()))
    assert printed.decode().strip() == str([t.tolist() for t in net.state_dict().values()])


@pytest.mark.parametrize("name", ["checkpoint.json", ".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("damage", ["cut", "zeroed", "removed"])
def test_a_damaged_file_is_named_before_anything_is_assigned(saved, name, damage):
    [file] = saved.rglob(name)
    data = file.read_bytes()
    file.write_bytes(data[: len(data) // 2] if damage == "cut" else bytes(len(data)))
    if damage == "removed":
        file.unlink()
    refused(saved, (ValueError, FileNotFoundError), re.escape(name) + ".*Nothing was loaded")


def test_an_object_that_does_not_fit_is_named_before_anything_is_assigned(saved):
    wide, net = checkpointed.layers(32), checkpointed.layers()
    refused(
        saved, ValueError, r"model.0.weight has the shape \[32, 8\], and was saved with", model=wide
    )
    refused(saved, ValueError, "it has 3.weight, 3.bias, and the model does not", model=net[:3])
    refused(
        saved,
        ValueError,
        "opt's class is SGD, and was AdamW",
        opt=torch.optim.SGD(net.parameters()),
    )
    fewer, others = (torch.optim.AdamW(m.parameters()) for m in (net[:1], wide))
    refused(
        saved, ValueError, r"groups have \[2\] parameters, and were saved with \[6\]", opt=fewer
    )
    refused(saved, ValueError, r"param_groups\[0\]\['params'\]\[0\] has the shape", opt=others)
    refused(saved, ValueError, "there is no 'ema'. Choose from model, opt", ema=net)
    refused(saved, ValueError, "scaler was saved as the kind 'stateful'", scaler=net)
    refused(saved, TypeError, r"as load\(...\)\['epoch'\]", epoch=0)
    short = dn.loader(checkpointed.Noisy(8), batch_size=4)
    refused(saved, ValueError, r"train has 8 samples.*set_epoch\(2\)", train=short)


def test_an_optimizer_whose_parameters_changed_places_is_refused(tmp_path):
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    dn.save(tmp_path / "ckpt", net=net, opt=torch.optim.Adam(net.parameters()))
    with pytest.raises(ValueError, match=r"parameter 0 is net.1.weight, and was net.0.weight"):
        dn.load(tmp_path / "ckpt", net=net, opt=torch.optim.Adam(net[::-1].parameters()))


def test_a_state_dict_that_was_saved_as_a_value_gets_advice_that_works(tmp_path):
    model, first, path = checkpointed.layers(), checkpointed.layers(), tmp_path / "ckpt"
    dn.save(path, model=first.state_dict())
    with pytest.raises(ValueError, match="plain value") as error:
        dn.load(path, model=model)
    exec(re.search(r"use (.*)\. Nothing", str(error.value))[1], {"load": dn.load, **locals()})
    assert checkpointed.digest(model) == checkpointed.digest(first)


@pytest.mark.parametrize("was_on", [True, False])
def test_a_save_leaves_the_garbage_collector_as_it_was(tmp_path, request, was_on):
    request.addfinalizer(gc.enable)
    gc.enable() if was_on else gc.disable()
    dn.save(tmp_path / "good", step=1)
    with pytest.raises(TypeError):
        dn.save(tmp_path / "bad", empty=torch.ones(1, device="meta"))
    assert gc.isenabled() == was_on


def test_a_newer_format_is_neither_read_nor_replaced(saved):
    manifest = saved / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 3}))
    refused(saved, ValueError, "has format 3")
    with pytest.raises(FileExistsError):
        dn.save(saved, n=1)


def test_only_a_checkpoint_or_an_empty_folder_is_written_to(saved, tmp_path):
    for name in ("notes.txt", "checkpoint.json"):
        (theirs := tmp_path / f"with {name}").mkdir()
        (theirs / name).write_text('{"mine": 1}')
        for path in (theirs, theirs / name):
            with pytest.raises(FileExistsError, match="is not a checkpoint"):
                dn.save(path, n=1)
        assert [each.read_text() for each in theirs.iterdir()] == ['{"mine": 1}']
    (saved / "notes.txt").write_text("kept")
    (tmp_path / "empty").mkdir()
    for path in (saved, tmp_path / "empty", tmp_path / "a/new/one"):
        dn.save(path, n=2)
        assert dn.load(path) == {"n": 2}
    assert (saved / "notes.txt").read_text() == "kept"


def test_a_plain_data_loader_is_refused_with_advice(tmp_path):
    with pytest.raises(TypeError, match=r"Make it with ddp_notebook.loader"):
        dn.save(tmp_path / "ckpt", train=torch.utils.data.DataLoader(range(4)))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("hold", [list, lambda each: {"a": types.SimpleNamespace(b=each)}])
def test_optimizers_inside_a_value_are_refused_with_advice(tmp_path, hold):
    opts = [torch.optim.SGD(checkpointed.layers().parameters())]
    with pytest.raises(TypeError, match=r"opts.*\[0\] \(SGD\).*a name of its own"):
        dn.save(tmp_path / "ckpt", opts=hold(opts), activation=[torch.nn.GELU()])
    dn.save(tmp_path / "ckpt", opt0=opts[0], activation=[torch.nn.GELU()])


class Growing(torch.nn.Module):
    """Its extra state is empty at first."""

    seen = torch.empty(0)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_a_state_whose_tensors_have_grown_loads(tmp_path):
    def helper(module):
        return types.SimpleNamespace(
            state_dict=module.state_dict, load_state_dict=module.load_state_dict
        )

    (grown := Growing()).seen = torch.ones(3)
    dn.save(tmp_path / "ckpt", model=grown, helper=helper(grown))
    dn.load(tmp_path / "ckpt", model=(first := Growing()), helper=helper(second := Growing()))
    assert first.seen.tolist() == second.seen.tolist() == [1, 1, 1]


def test_a_pass_whose_loop_took_every_batch_is_over(tmp_path):
    first, second = (dn.loader(range(8), batch_size=2, shuffle=True, seed=0) for _ in range(2))
    assert len(list(zip(range(4), first, strict=False))) == 4
    dn.save(tmp_path / "ckpt", train=first)
    dn.load(tmp_path / "ckpt", train=second)
    assert torch.cat(list(second)).tolist() == torch.cat(list(first)).tolist()


def test_a_stream_with_another_seed_and_a_tensor_of_another_dtype_are_refused(tmp_path):
    first, other = (dn.loader(checkpointed.Stream(4), seed=seed) for seed in (1, 2))
    dn.save(tmp_path / "ckpt", train=first, scale=torch.ones(1))
    with pytest.raises(ValueError, match="Make it again with seed=1"):
        dn.load(tmp_path / "ckpt", train=other)
    with pytest.raises(ValueError, match=r"scale is torch.int64, and was saved as torch.float32"):
        dn.load(tmp_path / "ckpt", train=first, scale=torch.ones(1, dtype=torch.int64))


def test_tensors_generators_and_odd_values_come_back(tmp_path):
    scale, generator = torch.nn.Parameter(torch.tensor(3.0)), torch.Generator().manual_seed(1)
    odd = {
        "sparse": torch.eye(2).to_sparse(),
        "none": torch.zeros(0),
        "path": Path("a"),
        2: (1, []),
    }
    dn.save(tmp_path / "ckpt", scale=scale, generator=generator, odd=odd, path="also a name")
    first, fresh = torch.rand(1, generator=generator), torch.nn.Parameter(torch.tensor(0.0))
    back = dn.load(tmp_path / "ckpt", scale=fresh, generator=generator)
    assert (fresh, torch.rand(1, generator=generator), back["path"]) == (3, first, "also a name")
    assert repr(back["odd"]) == repr(odd)


def test_a_loader_that_is_given_another_epoch_starts_that_one_whole(saved):
    run = checkpointed.build("plain", seed=5)
    for epoch, batches in ((1, 3), (2, 5)):
        dn.load(saved, train=run["train"])
        run["train"].set_epoch(epoch)
        assert len(list(run["train"])) == batches
        assert len(list(run["train"])) == 5


@pytest.mark.parametrize("room", [0, 300, 5000, 100_000])
def test_a_write_that_runs_out_of_room_leaves_the_earlier_checkpoint(saved, room):
    before, limits = sorted(saved.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(
            OSError,
            match=r"could not write in .*: File too large.* as it was",
        ):
            dn.save(saved, big=torch.zeros(1 << 16))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(saved.rglob("*")) == before
    assert dn.load(saved)["step"] == 7


SAVING = """
import os, random, signal, sys, time, torch, ddp_notebook as dn
dn.save(sys.argv[1] + '-warm', n=torch.ones(1)); dn.load(sys.argv[1] + '-warm')
draw, seen = random.Random(0), set()
for trial in range(60):
    folder = f'{sys.argv[1]}{trial // 6}'
    if not (child := os.fork()):
        for n in range(100 * trial, 10**9):
            dn.save(folder, n=n, tensors=[torch.full([1 << 12], n) for _ in range(3)])
    while trial % 6 and not os.path.exists(folder): time.sleep(0.001)
    time.sleep(draw.random() * 0.04)  # a random moment
    os.kill(child, signal.SIGKILL); os.waitpid(child, 0)
    if os.path.exists(folder):
        back = dn.load(folder)
        assert torch.stack(back['tensors']).unique().tolist() == [back['n']]
        assert len(os.listdir(folder)) <= 5
        seen.add(back['n'])
print(len(seen))
"""


def test_a_kill_at_a_random_moment_leaves_no_checkpoint_or_a_whole_one(tmp_path):
    command = [sys.executable, "-c", SAVING, tmp_path / "ckpt"]
    printed = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
    assert int(printed.split()[-1]) >= 10


@pytest.mark.parametrize("passes", [0, 1])
def test_a_pass_that_is_interrupted_while_its_workers_start_is_not_skipped(tmp_path, passes):
    class Interrupted(torch.utils.data.RandomSampler):
        armed = False

        def __iter__(self):  # DataLoader draws the first indices as it starts its workers
            if self.armed:
                raise KeyboardInterrupt
            return super().__iter__()

    data, resumed, whole = (
        dn.loader(range(8), sampler=Interrupted(range(8)), num_workers=1, seed=0) for _ in range(3)
    )
    for _ in range(passes):
        assert list(data) == list(whole)
    data.sampler.source.armed = True
    with pytest.raises(KeyboardInterrupt):
        iter(data)
    dn.save(tmp_path / "ckpt", data=data)
    dn.load(tmp_path / "ckpt", data=resumed)
    assert [list(resumed), list(resumed)] == [list(whole), list(whole)]

"""`save` and `load` on real ranks: exact resumption, other numbers of ranks, and faults."""

import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from harness import DEADLINE, slow_but

from ddp_notebook.views.words import ranks_text

TESTS = Path(__file__).parents[2]
WORKERS = "num_workers=2, multiprocessing_context='fork'"
RUNS = {
    "workers": (f"'ddp', {{}}, {WORKERS}", [1, 7, 10, "epoch 0"]),
    "persistent": (f"'plain', {{}}, persistent_workers=True, {WORKERS}", [3, 6, "epoch 1"]),
    "compiled": ("'compiled', {}", [7]),
    "generator": ("'ddp', {}, generator=torch.Generator().manual_seed({} + 1)", [7]),
    "sampler": ("'ddp', {}, sampler=torch.utils.data.RandomSampler(range(20 * world_size))", [7]),
    "stream": (f"'ddp', {{}}, c.Stream(20 * world_size), {WORKERS}", [7, "epoch 0"]),
    "zero": ("'zero', {}", [7]),
    "fsdp": ("'fsdp', {}", [7]),
    "powersgd": ("'powersgd', {}", [1, 7]),
}


@pytest.fixture(autouse=True)
def _module(request):
    if "ranks" in request.fixturenames:
        code = f"sys.path.append({str(TESTS)!r}); import checkpointed as c"
        request.getfixturevalue("ranks").ddp(code)


@pytest.mark.parametrize("name", slow_but(RUNS, "persistent", "zero", "fsdp", "powersgd"))
def test_a_resumed_run_ends_bit_for_bit_as_an_uninterrupted_one(ranks, tmp_path, name):
    arguments, stops = RUNS[name]

    def train(seed, folder, save_at=None):
        run = f"c.build({arguments.format(seed, seed)})"
        return ranks.values(f"c.train({run}, {str(tmp_path / folder)!r}, {save_at!r})")

    whole = train(0, "never")
    assert train(1, "never") != whole
    for stop in stops:
        train(0, str(stop), stop)
        assert train(1, str(stop)) == whole, stop
    if name == "persistent":  # a resumed run is saved again, within the same pass
        train(1, "6", 9)
        assert train(2, "6") == whole


def test_skipped_batches_are_not_read_again(ranks, tmp_path):
    ranks.ddp(f"c.train(c.build(), {str(tmp_path / 'ckpt')!r}, 13)")
    data = f"c.Noisy(20 * world_size, {str(tmp_path / 'read')!r})"
    ranks.ddp(f"c.train(c.build(data={data}), {str(tmp_path / 'ckpt')!r});")
    assert len(set(read := (tmp_path / "read").read_text().split())) == len(read) == 8 * ranks.n


FAULTY_LOOP = """
make = lambda: dn.loader(range(5 * world_size), shuffle=True, seed=0)
data, steps = make(), 0
def fail_at(place):
    assert (rank, place, steps) != (last, %r, %d)
for epoch in range(3):
    fail_at('pass')
    for _ in data:
        fail_at('batch')
        opt.zero_grad(); model(batch(512)).square().mean().backward()
        fail_at('step')
        opt.step(); steps += 1
    if %r:
        dist.barrier()"""


# Where the last rank fails, after how many steps, whether a pass ends with a barrier, and how many
# steps are kept. The others make the step that it fails just before, and the repair copies that.
FAULTS = {
    "first batch": ("batch", 0, False, 0),
    "mid-pass": ("batch", 2, False, 2),
    "last batch": ("batch", 4, False, 4),
    "last batch, barrier": ("batch", 4, True, 4),
    "next pass's first batch": ("batch", 5, False, 5),
    "before any pass": ("pass", 0, False, 0),
    "between passes": ("pass", 5, False, 5),
    "step": ("step", 2, False, 3),
    "last step": ("step", 4, False, 5),
    "last step, barrier": ("step", 4, True, 5),
}


@pytest.mark.parametrize("name", slow_but(FAULTS, "mid-pass", "first batch", "between passes"))
def test_after_a_fault_the_loader_is_saved_at_the_last_good_step(ranks, run_ahead, tmp_path, name):
    """On NCCL the other ranks' CPUs have run ahead, perhaps into a later epoch."""
    place, steps, barrier, trained = FAULTS[name]
    ranks.fault(FAULTY_LOOP % (place, steps, barrier), "raised", [ranks.last])
    folder = repr(str(tmp_path / "ckpt"))
    ranks.ddp(f"dn.save({folder}, data=data); data, whole = make(), make()")
    ranks.ddp(f"dn.load({folder}, data=data);")
    samples = "[int(x) for _ in range(3) for x in {}]"
    expected = [each[trained:15] for each in ranks.values(samples.format("whole"))]
    assert [each[: 15 - trained] for each in ranks.values(samples.format("data"))] == expected


def test_each_rank_gets_back_its_own_values(ranks, tmp_path):
    code = f"""
mine = {{'order': torch.arange(9).roll(rank), 'same': torch.ones(2, device=device),
        1: rank, '1': [rank]}}
dn.save({str(tmp_path / "own")!r}, mine=mine)
back = dn.load({str(tmp_path / "own")!r})['mine']"""
    ranks.ddp(code)
    assert ranks.values("repr(back) == repr(mine)") == [True] * ranks.n


def test_a_hook_that_is_missing_gets_advice_that_works(ranks, tmp_path):
    folder = repr(str(tmp_path / "ckpt"))
    ranks.ddp(f"c.train(c.build('powersgd'), {folder}, 4)")
    said = ranks.ddp(f"dn.load({folder}, **c.build());").text
    assert "PowerSGDState, whose state is not restored. To have it, register that hook" in said
    ranks.ddp(f"run = c.build('powersgd'); dn.load({folder}, **run);")
    assert ranks.values("run['model']._comm_hooks[0][1].iter") == [4] * ranks.n
    ranks.ddp("del run")


def test_each_call_says_what_it_did_and_save_names_counts_that_differ(ranks, tmp_path):
    folder = str(tmp_path / "ckpt")
    ranks.ddp("step, seen = 20 + (rank == last), dn.track({'n': rank}, per_rank=True)")
    call = f"dn.save({folder!r}, model=model, step=step, seen=seen)"
    said = ranks.ddp(f"{call}; {call}").text
    assert len(re.findall(rf"Saved model, step, seen to {folder} \(.*iB, .* s\)\.", said)) == 2
    assert re.findall("counts differ: (.*?)\\. Each", said) == [
        f"step is 20 on {ranks_text(ranks.all[:-1])}, 21 on rank {ranks.last}"
    ]
    assert "differ" not in ranks.ddp(f"step = 20; {call}").text
    said = ranks.ddp(f"dn.load({folder!r}, model=model);").text
    assert re.fullmatch(rf".*Loaded model from {folder}, and returned step, seen \(.*\)\.\s*", said)
    ranks.ddp("del seen")


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_what_goes_wrong_on_one_rank_costs_none_its_state_or_its_checkpoint(ranks, tmp_path, kind):
    """The tensors are read in pieces, as large ones are."""
    folder = repr(str(tmp_path / "ckpt"))
    ranks.ddp(f"""
from unittest import mock
from ddp_notebook.training.checkpoints import archives, assignments
@mock.patch.object(assignments, 'STAGED_BYTES', 0)
@mock.patch.object(archives, 'PIECE_BYTES', 40)
def attempt(call):
    try: call({folder}, **run)
    except ValueError as error: return str(error)
c.train(run := c.build({kind!r}), {folder}, 3)
saved, inner = c.digest(run['model']), dn.unwrap(run['model'])
for p in inner.parameters(): p.data.add_(1)
if rank == last: inner[1].running_var[0] = torch.inf
spoiled = c.digest(inner)
def picky(*_): assert rank != last or sys.exc_info()[0]
hook = inner.register_load_state_dict_post_hook(picky)""")
    where = f"on rank {ranks.last}: model"
    assert f"{where}.1.running_var has an infinity" in ranks.assert_equal("attempt(dn.save)")
    assert f"{where} did not take its saved state" in ranks.assert_equal("attempt(dn.load)")
    assert ranks.values("c.digest(inner) == spoiled") == [True] * ranks.n
    ranks.ddp("hook.remove(); assert attempt(dn.load) is None")
    assert ranks.values("c.digest(inner) == saved") == [True] * ranks.n
    ranks.ddp("del run, inner, hook")


def test_replicas_that_have_drifted_are_not_mixed(ranks, tmp_path):
    code = "net = DDP(Net(8).to(device)); other = Net(8).to(device)\n"
    code += "for p in net.parameters(): p.data += rank\n"
    folder = repr(str(tmp_path / "ckpt"))
    ranks.ddp(f"{code}dn.save({folder}, net=net); dn.load({folder}, net=other);")
    assert ranks.values("digest(net) == digest(other)") == [True] * ranks.n
    ranks.ddp("del net")


@pytest.mark.parametrize("kind", ["ddp", "zero", "fsdp"])
@pytest.mark.slow
def test_another_number_of_ranks_loads_it_and_is_told_what_is_not_exact(ranks, tmp_path, kind):
    folder = str(tmp_path / "ckpt")
    ranks.ddp(f"run = c.build({kind!r}); c.train(run, {folder!r}, 7); net = run['model']")
    ranks.ddp("""
whole = lambda t: getattr(t, 'full_tensor', t.detach)().double().sum().item()
inner = getattr(run['opt'], 'optim', run['opt'])
sums = [whole(p) for p in net.parameters()], [whole(s['exp_avg']) for s in inner.state.values()]""")
    saved = ranks.values("sums")
    moments = [each for _, own in (saved if kind == "zero" else saved[:1]) for each in own]
    script = f"""
import checkpointed as c, ddp_notebook as dn
run = c.build(data=c.Noisy({20 * ranks.n}))
assert dn.load({folder!r}, **run) == {{'epoch': 1, 'step': 7}}
assert [p.double().sum().item() for p in run['model'].parameters()] == {saved[0][0]}
moments = [s['exp_avg'].double().sum().item() for s in run['opt'].state.values()]
assert sorted(moments) == {sorted(moments)}
assert sum(len(x) for x, _ in run['train']) == {12 * ranks.n}"""
    done = subprocess.run([sys.executable, "-c", script], cwd=TESTS, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"saved by {ranks.n} ranks, and there are 1" in done.stderr
    assert "train has another world_size" in done.stderr
    ranks.ddp("del run, net, inner")


def test_a_save_on_one_rank_alone_gets_a_hint_that_works(ranks, tmp_path):
    call = f"dn.save({str(tmp_path / 'ckpt')!r}, model=model)"
    text = ranks.fault(f"if rank == 0: {call}", "deadlock", ranks.all[1:])
    assert "Every rank must call save and load" in text
    ranks.ddp(call)


def test_an_error_on_one_rank_is_raised_on_all_and_costs_nothing(ranks, tmp_path):
    folder = str(tmp_path / "ckpt")
    ranks.ddp(f"dn.save({folder!r}, model=model, note='first')")
    bad = f"dn.save({folder!r}, model=model, note=threading.Lock() if rank == last else 1)"
    text = ranks.fault(bad, "raised", ranks.all)
    assert f"save on rank {ranks.last}: note cannot be pickled" in text
    apart = ranks.fault(f"dn.save({folder!r} + str(rank), model=model)", "raised", ranks.all)
    assert "Give all ranks the same" in apart
    assert ranks.values(f"dn.load({folder!r})") == [{"note": "first"}] * ranks.n
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ckpt"]
    assert len(list(Path(folder).iterdir())) == 2


@pytest.mark.slow
def test_a_rank_that_dies_at_a_random_moment_leaves_a_whole_checkpoint(ranks, tmp_path):
    folder, draw = tmp_path / "ckpt", random.Random(0)
    saving = f"""
for n in range(10**6):
    dn.save({str(folder)!r}, n=n, own=torch.full([1 << 19], n + rank / 8), all=torch.full([99], n))
    if n == 1: print('ready')"""
    for victim in (0, ranks.last, 0):
        pid, cell = ranks.pids()[victim], ranks.begin(f"%%ddp\n{saving}").wait_for("ready")
        time.sleep(draw.random() / 10)  # a random moment
        os.kill(pid, signal.SIGKILL)
        ranks.follow(cell.finish().traceback, "%ddp sync")
        ranks.ddp(f"back = dn.load({str(folder)!r})")
        left = "{*(back['own'] - rank / 8).unique().tolist(), *back['all'].tolist(), back['n']}"
        assert len(ranks.assert_equal(left)) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "n"), [("plain", 3), ("ddp", 1)])
def test_a_script_that_is_killed_in_mid_epoch_resumes_exactly(tmp_path, kind, n):
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={n}"] * (n > 1)

    def run(folder, save_at):
        command = [sys.executable, *torchrun, TESTS / "checkpointed.py", kind, folder, str(save_at)]
        options = {"capture_output": True, "text": True, "timeout": DEADLINE}
        done = subprocess.run(command, cwd=tmp_path, start_new_session=True, **options)
        return sorted(re.findall(r"digest \d \w+", done.stdout))

    assert len(whole := run("never", 0)) == n
    assert run("ckpt", 8) == []
    assert (tmp_path / "ckpt" / "checkpoint.json").exists()
    assert run("ckpt", 0) == whole

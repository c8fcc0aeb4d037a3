"""Plain Python and PyTorch behave on a rank as they do without us."""

import pytest

SPAWNER = """
import os, socket, torch.distributed as dist, torch.multiprocessing as mp
from torch.distributed import init_process_group
def main(rank, port):
    os.environ.update(MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port))
    init_process_group('gloo', rank=rank, world_size=2); dist.barrier()
    os.write(1, b'done %d\\n' % rank); dist.destroy_process_group()
if __name__ == '__main__':
    # Held, so that nothing else is given the port. The store can bind it all the same.
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1); held.bind(('127.0.0.1', 0))
        mp.start_processes(main, (held.getsockname()[1],), nprocs=2, start_method={!r})
"""


@pytest.mark.parametrize("cell", ["%run spawner.py", "!{sys.executable} spawner.py", "pasted"])
@pytest.mark.slow
def test_a_script_that_spawns_its_own_ranks(pair, cell):
    script = SPAWNER.format("spawn")
    (pair.cwd / "spawner.py").write_text(script)
    text = pair.ddp(script if cell == "pasted" else cell, "--ranks 0").text
    assert "done 0" in text
    assert "done 1" in text


def test_a_fork_is_told_at_once_that_it_has_no_group(pair):
    text = pair.fail(f"%%ddp --ranks 0\n{SPAWNER.format('fork')}").traceback
    assert "%%ddp has made the ranks already" in text
    code = "mp.start_processes(lambda _: dist.barrier(), start_method='fork')"
    assert "fork of a rank" in pair.fail(f"%%ddp --ranks 0\n{code}").traceback
    pair.ddp("dist.barrier()")


def test_a_rendezvous_from_the_environment_finds_the_store(pair):
    pair.ddp(
        "store = next(dist.rendezvous('env://'))[0]; store.set(f'k{rank}', 'v'); dist.barrier()"
    )
    assert pair.values("store.get(f'k{1 - rank}')") == [b"v"] * 2


def test_a_groups_methods_take_keywords(pair):
    pair.ddp("""
group, t = dist.group.WORLD, torch.tensor([rank + 5])
if rank == 0: group.send(tensors=[t], dstRank=1, tag=0).wait()
else: group.recv(tag=0, srcRank=0, tensors=[t]).wait()""")
    assert pair.values("t.item()") == [5, 5]
    assert "incompatible function arguments" in pair.fail("%%ddp\ngroup.send([t])").traceback


@pytest.mark.parametrize(
    "value",
    ["torch.randn(4, 3)[:, 0]", "torch.randn(4, 3)[:1, 0]", "torch.tensor(1.0)", "torch.ones(0)"],
)
def test_parameters_of_any_layout(pair, value):
    cell = pair.ddp(f"""
class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.p, self.q = nn.Parameter({value}), nn.Parameter(torch.ones(2))
        self.flags = nn.Parameter(torch.ones(3, dtype=torch.bool), requires_grad=False)
    def forward(self, x): return self.p.sum() * x + self.q.sum()
odd = dn.wrap(Odd(), compile=False); odd_opt = torch.optim.Adam(odd.parameters())
odd(rank).backward(); odd_opt.step()""")
    assert "could not follow" not in cell.text
    report = pair.fail("%%ddp\nodd(rank).backward(); 1 / rank; odd_opt.step()").traceback
    assert "Copied odd, odd_opt" in report
    first, second = pair.values("odd.module.p.tolist()")
    assert first == second


def test_an_observers_failure_stays_out_of_the_users_code(pair):
    cell = pair.ddp("""
class Shy(nn.Linear):
    hidden = False
    def named_parameters(self, *args, **kwargs):
        if self.hidden: raise RuntimeError('do not look')
        return super().named_parameters(*args, **kwargs)
shy = dn.wrap(Shy(2, 2), compile=False); shy_opt = torch.optim.SGD(shy.parameters(), 0.1)
shy.module.hidden, before = True, shy.module.bias.tolist()
for _ in range(2): shy(torch.ones(2)).sum().backward(); shy_opt.step()
assert shy.module.bias.tolist() != before""")
    assert "could not follow a Shy model's weights (RuntimeError: do not look)" in cell.text
    assert "formed again" in pair.fail("%%ddp\nif rank: dist.barrier()").traceback
    pair.ddp("shy.module.hidden = False; del shy, shy_opt")


def test_reset_leaves_the_names_that_ranks_are_given(pair):
    pair.ddp(
        "mine = 1\n%reset -f\ndist.barrier(); assert 'mine' not in dir() and rank < world_size"
    )
    pair.ddp("del rank, device")
    assert pair.values("(rank, str(device))") == [(0, "cpu"), (1, "cpu")]

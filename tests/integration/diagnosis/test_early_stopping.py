"""Deadlocks from leaving a loop on a rank's own loss, and from `mean` on only some ranks."""

import re

import pytest

PREPARE = """
small = dn.wrap(Net(8), compile=False); small_opt = torch.optim.SGD(small.parameters(), 0.1)
batches = dn.loader(torch.randn(4 * world_size, 8), batch_size=2)
def one_epoch():
    for rows in batches:
        small_opt.zero_grad(); small(rows.to(device)).sum().backward(); small_opt.step()
def evaluate(epoch):
    return [3, 2, 1.9, 1, 9][epoch] + 0.15 * (rank == 0 and epoch == 2)
class Stopper:
    best, done = 9, False
    def update(self, loss):
        self.done, self.best = loss > self.best, loss
"""
BREAK = """
best = 9
for epoch in range(5):
    one_epoch()
    val_loss = evaluate(epoch)
    if val_loss > best:
        break
    best = val_loss
"""
RETURN = """
def fit():
    global epoch
    stopper = Stopper()
    for epoch in range(5):
        one_epoch()
        val_loss = evaluate(epoch)
        stopper.update(val_loss)
        if stopper.done: return
fit()
"""
WHILE = """
best, patience, epoch = 9, 1, -1
while patience:
    one_epoch(); epoch += 1
    val_loss = evaluate(epoch)
    if val_loss > best: patience -= 1
    best = val_loss
"""


def hints(report):
    return re.findall(r"^Hint: .*(?:\n  .*)*", report, re.MULTILINE)


@pytest.mark.parametrize(
    ("loop", "then", "condition"),
    [
        (BREAK, "", "line 7: if val_loss > best:"),
        (BREAK, "batches.gather([rows for rows in batches]);", "line 7: if val_loss > best:"),
        (RETURN, "dn.mean(1);", "line 10: if stopper.done: return"),
        (WHILE, "next_fold = dn.wrap(Net(8), compile=False)", "line 4: while patience:"),
    ],
    ids=["finishes", "gathers", "averages", "wraps"],
)
def test_stopping_on_a_ranks_own_loss_is_named_and_the_advice_works(ranks, loop, then, condition):
    ranks.ddp(PREPARE)
    report = ranks.fail(f"%%ddp\n{loop}{then}").traceback
    [hint] = hints(report)
    assert "It seems that rank 0 left the loop early" in hint, report
    assert hint.endswith(condition)
    advice = re.search(r"val_loss = \S+\(val_loss\)", hint)[0]
    fixed = loop.replace("evaluate(epoch)", f"evaluate(epoch); {advice}")
    assert ranks.ddp(f"import ddp_notebook\n{fixed}{then}").lines == []
    assert ranks.assert_equal("(epoch, digest(small))")[0] == 4


@pytest.mark.parametrize("waits", ["", "1"], ids=["waiting", "running ahead"])
def test_a_mean_after_the_loop_leaves_the_weights_of_the_last_whole_step(ranks, waits):
    ranks.ddp(f"torch.manual_seed(0){PREPARE}for _ in range(3): one_epoch()")
    expected = ranks.assert_equal("digest(small)")
    ranks.ddp(f"torch.manual_seed(0){PREPARE}os.environ['DDP_NOTEBOOK_RUN_AHEAD'] = {waits!r}")
    report = ranks.fail(f"%%ddp\n{BREAK}dn.mean(1)").traceback
    ranks.ddp("del os.environ['DDP_NOTEBOOK_RUN_AHEAD']")
    assert "deadlock" in report
    assert ranks.assert_equal("digest(small)") == expected


def test_a_rank_that_dies_while_its_peers_wait_in_mean(ranks):
    ranks.follow(ranks.fault("if rank == 0: os._exit(1)\ndn.mean(1)", "died", [0]), "%ddp sync")
    assert ranks.assert_equal("dn.mean(rank)") == ranks.last / 2


def test_uneven_batches_under_an_averaged_loss_get_their_own_hint(ranks):
    ranks.ddp(PREPARE + "batches = [torch.ones(2, 8)] * (2 if rank else 1)")
    code = BREAK.replace("evaluate(epoch)", "dn.mean(evaluate(epoch))")
    report = ranks.fail(f"%%ddp\n{code}").traceback
    assert "Give all as many batches" in report
    assert "left the loop" not in report


@pytest.mark.parametrize(
    ("name", "arguments", "for_all"),
    [("mean", "5", "5, weight=rank == 0"), ("all_gather", "x[:1] * 5", "x[: rank == 0] * 5")],
)
def test_a_helper_on_one_rank_is_named_with_its_line(ranks, name, arguments, for_all):
    code = f"if rank == 0: dn.{name}({arguments})"
    report = ranks.fault(code, "deadlock", ranks.all[1:])
    assert f"never joined ddp_notebook.{name}" in report
    assert f"line 2: {code}" in report
    [hint] = hints(report)
    assert f"Every rank must call ddp_notebook.{name}" in hint
    assert ranks.assert_equal(f"float(dn.{name}({for_all}))") == 5

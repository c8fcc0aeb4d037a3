"""Which conditions are taken to end a loop on a rank's own value."""

import linecache
import textwrap

import pytest
from torch.utils.data import DataLoader, DistributedSampler

import ddp_notebook as dn
from ddp_notebook.engine.ipython import loop_exits
from ddp_notebook.engine.runtime.stacks import FrameInfo

pytestmark = pytest.mark.usefixtures("own_group")


def loops(source, **names):
    """The guess for a thread that waits at the line with `step()`."""
    lines, file = source.splitlines(keepends=True), "<Cell In[1]>"
    linecache.cache[file] = len(source), None, lines, file
    line = next(number for number, text in enumerate(lines, 1) if "step()" in text)
    frame = FrameInfo(compile("", file, "exec"), line, 0, names)
    return loop_exits.loops_of([frame], lambda _: {})


@pytest.mark.parametrize(
    ("body", "condition"),
    [
        ("if evaluate() > best: break", "evaluate() > best"),
        ("if loss.mean() < 0.1: return", "loss.mean()"),
        ("v = evaluate()\nif v < best: bad = 0\nelse: bad += 1\nif bad > 2: break", "bad > 2"),
        ("v = evaluate()\nif v < best: best = v\nelse: break", "v < best"),
        ("seen.append(evaluate())\nif seen[-1] > min(seen): break", "seen[-1]"),
        ("stopper(evaluate(), model)\nif stopper.early_stop: break", "stopper.early_stop"),
        ("self.v = evaluate()\nif self.v > 1: break", "self.v"),
        ("v = evaluate()\ndn.mean(v)\nif v > best: break", "v > best"),
        ("a, b = dn.mean(f()), g()\nif b > best: break", "b > best"),
        ("if rank == 0:\n    if evaluate() > best: break", "evaluate()"),
        ("for x in val:\n    if f(x): stop = True; break\nif stop: break", "if stop"),
        ("if time.time() > deadline: break", "time.time()"),
        ("v = evaluate()\nv = dn.mean(v)\nif v > best: break\nbest = v", None),
        ("stopper(dn.mean(evaluate()))\nif stopper.should_stop(): break", None),
        ("v = evaluate()\ndist.all_reduce(v)\nif v.item() > best: break", None),
        ("n += 1\nif n >= limit or epoch == 3: break", None),
        ("if rank == 1 and epoch == 3: break", None),
        ("for x in val:\n    if f(x): break", None),
        ("def inner():\n    if f(): return", None),
    ],
)
def test_an_exit_is_named_only_if_a_ranks_own_value_decides_it(body, condition):
    found = loops(f"for epoch in range(9):\n    step()\n{textwrap.indent(body, '    ')}")
    assert [condition in each for each in found.exits] == ([True] if condition else [])


@pytest.mark.parametrize(
    ("iterable", "even"),
    [
        ("range(steps)", True),
        ("tqdm(enumerate(padded), total=3)", True),
        ("sampled", True),
        ("unpadded", False),
        ("range(3 + rank)", False),
        ("range(len(own))", False),
        ("own", False),
    ],
)
def test_other_causes_are_ruled_out_only_if_the_batches_are_even(iterable, even):
    data = list(range(5))
    found = loops(
        f"while f():\n    for x in {iterable}: step()",
        padded=dn.loader(data),
        unpadded=dn.loader(data, pad=False),
        sampled=DataLoader(data, sampler=DistributedSampler(data)),
        own=data,
    )
    assert (len(found.exits), found.even) == (1, even)


def test_a_wait_under_a_condition_on_the_rank_is_noted():
    assert loops("main = rank == 0\nwhile f():\n    if main: step()").by_rank
    assert not loops("while f():\n    step()\n    if rank == 0: print()").by_rank

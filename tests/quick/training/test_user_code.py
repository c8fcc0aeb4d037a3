"""Finding the user's own count of steps."""

import runpy
import sys

import pytest

from ddp_notebook.training import user_code

LOOPS = {
    "for step in range(5, 7): note()": [(5, None), (6, None)],
    "for epoch in [3]:\n  for step, _ in enumerate('a'): note()": [(0, 3)],
    "def run():\n  step = 4\n  while step < 5:\n    step += 1\n    note()\nrun()": [(5, None)],
    "step = 1\ndef one():\n  global step\n  step += 1\n  note()\none()": [(2, None)],
    "step = 0\nfor _ in 'a':\n  for _ in 'ab': step += 1\n  note()": [(2, None)],
    "def one(): note()\nfor step in [8]: one()": [(8, None)],
    "for epoch in range(9): pass\nfor step in [1]: note()": [(1, None)],
    "for step in range(3): pass\nfor _ in 'a': note()": [None],
    "for _ in 'a':\n  for step in range(3): pass\n  note()": [None],
    "try: 1 / 0\nexcept Exception: pass\nstep = 128\nfor _ in 'a': note()": [None],
    "step = 7\nfor _ in 'a':\n  [step for step in range(3)]\n  note()": [None],
}


@pytest.mark.parametrize("code", LOOPS)
def test_a_count_is_taken_only_within_the_loop_that_assigns_it(tmp_path, code):
    (script := tmp_path / "loop.py").write_text(code)
    found = []
    runpy.run_path(script, {"note": lambda: found.append(user_code.step_number(sys._getframe(1)))})
    assert found == LOOPS[code]

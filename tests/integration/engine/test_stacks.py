import subprocess
import sys
import threading

from ddp_notebook.engine.runtime.stacks import stack_of


def test_looking_at_a_thread_does_not_delay_its_destructors():
    """DDPOptimizer clears a flag in `__del__`. If that runs late, the next split fails."""
    main, done, seen = threading.get_ident(), threading.Event(), set()
    alive = []

    class Guard:
        def __del__(self):
            alive.pop()

    def guarded():
        alive.append(1)
        guard = Guard()  # noqa: F841
        return sum(i for i in range(20))

    def look():
        while not done.is_set():
            seen.update(step.code.co_name for step in stack_of(main))

    sys.addaudithook(lambda *_: done.is_set())  # as some libraries do
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    looker = threading.Thread(target=look)
    looker.start()
    try:
        calls = 0
        while calls < 50_000 or "guarded" not in seen:
            guarded()
            assert not alive
            calls += 1
    finally:
        done.set()
        looker.join()
        sys.setswitchinterval(interval)


COLLECTING = """
import gc, random, threading, time
from ddp_notebook.engine.runtime.stacks import stack_of

def deep(n):
    return deep(n - 1) if n else time.sleep(0)

def churn():
    while True:
        deep(random.choice([1, 900]))

random.seed(0)
thread = threading.Thread(target=churn, daemon=True)
thread.start()
# A collection that lets go of the GIL, as one that frees a tensor does.
gc.callbacks.append(lambda *_: threading.current_thread() is thread or time.sleep(1e-5))
for threshold in range(1, 60):
    gc.set_threshold(threshold)
    for _ in range(5):
        stack_of(thread.ident)
        time.sleep(1e-4)
assert gc.isenabled()
gc.disable()
stack_of(thread.ident)
assert not gc.isenabled()
"""


def test_a_collection_during_a_walk_crashes_nothing():
    assert subprocess.run([sys.executable, "-c", COLLECTING], check=False).returncode == 0

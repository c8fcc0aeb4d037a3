import sys
import threading

from ddp_notebook.engine.stacks import stack_of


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

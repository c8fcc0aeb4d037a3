"""Notes which functions of `_compat` run during the contract tests, for `test_boundary.py`."""

import contextlib
import cProfile
import inspect
import os
import sys
from pathlib import Path

VARIABLE = "DDP_TEST_ADAPTER_CALLS"  # the file that has a line for each function that has run

# A test puts this first in the code that it gives a kernel or another process.
IN_ANOTHER_PROCESS = f"""
def _note_call(frame, event, _, seen=set()):
    code = frame.f_code
    is_function = code.co_flags & {inspect.CO_OPTIMIZED}  # and not the body of a class or a module
    if event == "call" and is_function and "/_compat/" in code.co_filename and code not in seen:
        seen.add(code)
        with open(__import__("os").environ[{VARIABLE!r}], "a") as file:
            print(code.co_filename, code.co_qualname, file=file)
__import__("sys").setprofile(_note_call)
__import__("threading").setprofile(_note_call)
"""
_in_forks = []  # the code that a fork runs first, such as a DataLoader's worker
os.register_at_fork(after_in_child=lambda: exec("".join(_in_forks), {}))


@contextlib.contextmanager
def _codes_that_run():
    """Yields a dict whose keys they become. Dynamo sees neither way, since both are in C."""
    codes = {}
    if monitoring := getattr(sys, "monitoring", None):  # where this exists, cProfile loses calls
        tool, start = monitoring.PROFILER_ID, monitoring.events.PY_START
        monitoring.use_tool_id(tool, "adapter calls")
        monitoring.register_callback(tool, start, codes.__setitem__)
        monitoring.set_events(tool, start)
        yield codes
        monitoring.set_events(tool, 0)
        monitoring.free_tool_id(tool)
    else:
        with cProfile.Profile() as profile:
            yield codes
        codes |= {each.code: 0 for each in profile.getstats() if not isinstance(each.code, str)}


@contextlib.contextmanager
def noted():
    """Note the calls of this thread and its forks."""
    _in_forks.append(IN_ANOTHER_PROCESS)
    with _codes_that_run() as codes:
        yield
    _in_forks.clear()
    with open(os.environ[VARIABLE], "a") as file:
        for code in codes:
            if code.co_flags & inspect.CO_OPTIMIZED and "/_compat/" in code.co_filename:
                print(code.co_filename, code.co_qualname, file=file)


def ran(adapter):
    """The functions of this file that have run, and the classes of which a method has."""
    calls = (line.rsplit(" ", 1) for line in Path(os.environ[VARIABLE]).read_text().splitlines())
    own = (name for path, name in calls if Path(path).name == adapter.name)
    return {name.partition(".")[0] for name in own}

"""A real kernel, and a front end that keeps a cell's outputs as JupyterLab would."""

import ast
import contextlib
import json
import os
import queue
import re
import signal
import tempfile
import time
import weakref
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
from jupyter_client.manager import KernelManager

from ddp_notebook._compat import psutil_process
from ddp_notebook.protocol import codec

DEADLINE = int(os.environ.get("DDP_TEST_DEADLINE", 120))
ANSI = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
PROBE = """
import os, signal, sys, traceback
names = {}
def probe(_, frame):
    while 'service' not in frame.f_locals: frame = frame.f_back
    names.update(session=frame.f_locals['service']._session, result=None)
    try: exec(open('probe.code').read(), names); answer = '', names['result']
    except Exception: answer = traceback.format_exc(), None
    with open('probe.partial', 'w') as file: file.write(repr(answer))
    os.replace('probe.partial', 'probe.answer')
signal.signal(signal.SIGUSR1, probe)
"""


def until(condition, what, seconds=DEADLINE):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what} after {seconds} s"
        time.sleep(0.02)
    return value


def slow_but(cases, *quick):
    """These parameters, with all but the `quick` ones marked as slow."""
    return [pytest.param(each, marks=[pytest.mark.slow] * (each not in quick)) for each in cases]


def alive(processes):
    def running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return [process for process in processes if running(process)]


def connections(process):
    """A process's TCP and UDP sockets."""
    return [each for each in psutil.net_connections() if each.pid == process.pid]


def _is_card(output):
    return "ddp_notebook_card" in output.get("metadata", ())


@dataclass(eq=False)
class Cell:
    """One execution, and its outputs so far."""

    kernel: "Kernel"
    id: str
    outputs: list = field(default_factory=list)
    error: dict | None = None
    bytes: int = 0
    done: bool = False

    @property
    def text(self):
        """All the text that is showing, without the error."""
        shown = (o for o in self.outputs if not _is_card(o))
        texts = [o.get("text") or o["data"].get("text/plain", "") + "\n" for o in shown]
        return ANSI.sub("", "".join(texts))

    @property
    def lines(self):
        return [line for line in self.text.splitlines() if line]

    @property
    def traceback(self):
        """The error's whole text. A RankError has that in its card."""
        cards = [o["data"]["text/plain"] for o in self.outputs if _is_card(o)]
        return ANSI.sub("", "\n".join(cards or self.error["traceback"])) if self.error else ""

    def bundles(self, mime):
        return [o["data"][mime] for o in self.outputs if mime in o.get("data", {})]

    def wait_for(self, text, seconds=DEADLINE):
        """Wait until `text` is showing while the cell still runs."""
        self._pump(lambda: text in self.text or self.done, seconds)
        assert not self.done, f"ended before showing {text!r}:\n{self.text}\n{self.traceback}"
        return self

    def later(self, ready, seconds=DEADLINE):
        """Wait until this text shows, or `ready(cell)` is true, though the cell has returned."""
        self._pump(lambda: ready(self) if callable(ready) else ready in self.text, seconds)
        return self

    def finish(self, seconds=DEADLINE):
        self._pump(lambda: self.done, seconds)
        return self

    def _pump(self, ready, seconds):
        deadline = time.monotonic() + seconds
        while not ready():
            assert time.monotonic() < deadline, f"no end after {seconds} s:\n{self.text[-3000:]}"
            with contextlib.suppress(queue.Empty):
                self.kernel.apply(self.kernel.client.get_iopub_msg(timeout=0.2))


class Kernel:
    def __init__(self, cwd, env=None, load=True):
        # Over TCP, another process may take a port between its choice and the kernel's bind.
        self._sockets = tempfile.TemporaryDirectory(prefix="kernel-", dir="/tmp")
        self.manager = KernelManager(transport="ipc", ip=os.path.join(self._sockets.name, "ipc"))
        environ = {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"}
        self.manager.start_kernel(cwd=str(cwd), env={**environ, **(env or {})})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(DEADLINE)
        self.process = psutil_process.process(self.manager.provisioner.pid)
        self.cwd = cwd
        self._cells = {}
        self._ended = weakref.WeakValueDictionary()
        self._displays = {}
        if load:
            self.run("%load_ext ddp_notebook")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        descendants = self.descendants()
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        until(lambda: not alive(descendants), "the kernel's processes to end", 15)
        self._sockets.cleanup()

    @property
    def busy(self):
        return bool(self._cells)

    def descendants(self):
        """Every process under the kernel."""
        with contextlib.suppress(psutil.NoSuchProcess):
            return alive(self.process.children(recursive=True))
        return []

    def begin(self, code, metadata=None, **options):
        content = {"code": code, "silent": False, "allow_stdin": True, "stop_on_error": False}
        request = self.client.session.msg("execute_request", content | options, metadata=metadata)
        self.client.shell_channel.send(request)
        cell = Cell(self, request["header"]["msg_id"])
        self._cells[cell.id] = cell
        return cell

    def run(self, code, seconds=DEADLINE):
        """Run a cell that must succeed."""
        cell = self.begin(code).finish(seconds)
        assert cell.error is None, f"{cell.text}\n{cell.traceback}"
        assert "UsageError" not in cell.text, cell.text
        return cell

    def ddp(self, code, flags="", seconds=DEADLINE):
        return self.run(f"%%ddp {flags}\n{code}", seconds)

    def fail(self, code, name="RankError"):
        """Run a cell that must raise `name`."""
        cell = self.begin(code).finish()
        assert cell.error, f"no error:\n{cell.text}"
        assert cell.error["ename"] == name, cell.traceback
        return cell

    def refuse(self, code):
        """Run a cell that must give a usage error, and return its text."""
        cell = self.begin(code).finish()
        assert cell.text.lstrip().startswith("UsageError: "), cell.text + cell.traceback
        return cell.text

    def value(self, expression):
        """A literal value from the notebook."""
        code = f"import sys, ddp_notebook as _dn; print(repr({expression}))"
        return ast.literal_eval(self.run(code).lines[-1])

    def values(self, expression):
        """A literal value from each rank."""
        code = f"print(repr({expression}))"
        texts = self.value(f"[output.text for output in _dn.current().run({code!r})]")
        return [ast.literal_eval(text.splitlines()[-1]) for text in texts]

    def roster(self):
        """What the coordinator has on disk of the running ranks' processes."""
        path = self.value("str(_dn.current()._session.home.roster)")
        return codec.loads(Path(path).read_text())

    def coordinator(self):
        """The coordinator's process, while the ranks are not kept."""
        return psutil_process.process(self.value("_dn.current()._session.home.process.pid"))

    def kill_coordinator(self, number=signal.SIGKILL):
        """Kill it, and wait until the kernel has started another."""
        (first := self.coordinator()).send_signal(number)
        pid = "_dn.current()._session.home.process.pid"
        until(lambda: self.value(pid) != first.pid, "another coordinator")

    def before_coordinator(self, code=""):
        """Have later coordinators run this code first, and take `in_coordinator`."""
        first = f"exec({PROBE + code!r}, {{}}); from ddp_notebook.coordinator.main"
        self.run(
            "from ddp_notebook.protocol import home as _home\n"
            f"_home._BOOT = _home._BOOT.replace('from ddp_notebook.coordinator.main', {first!r})"
        )

    def in_coordinator(self, code):
        """Run code in the coordinator, with its `session`. Returns the literal `result`."""
        answer = self.cwd / "probe.answer"
        answer.unlink(missing_ok=True)
        (self.cwd / "probe.code").write_text(code)
        self.coordinator().send_signal(signal.SIGUSR1)
        until(answer.exists, "the coordinator's answer")
        error, result = ast.literal_eval(answer.read_text())
        assert not error, error
        return result

    def pids(self):
        return self.value("[r['pid'] for r in _dn.current().status().to_dict()['ranks']]")

    def prompt(self):
        """Wait for an input box, and return its request."""
        return self.client.get_stdin_msg(timeout=DEADLINE)["content"]

    def answer(self, *lines):
        """Type each line into the next input box, and return the prompts."""
        prompts = []
        for line in lines:
            prompts.append(self.prompt()["prompt"])
            self.client.input(line)
        return prompts

    def completions(self, code):
        """What Tab would make of the last line, with the cursor at the end."""
        reply = self.client.complete(code, reply=True, timeout=DEADLINE)["content"]
        line = code[: reply["cursor_start"]].rpartition("\n")[2]
        return [line + match for match in reply["matches"]]

    def help(self, code):
        """What Shift+Tab would show, with the cursor at the end."""
        reply = self.client.inspect(code, reply=True, timeout=DEADLINE)["content"]
        return ANSI.sub("", reply["data"].get("text/plain", ""))

    def interrupt(self):
        self.manager.interrupt_kernel()

    def apply(self, message):
        kind, content = message["msg_type"], message["content"]
        parent = message["parent_header"].get("msg_id")
        cell = self._cells.get(parent) or self._ended.get(parent)  # one in the background goes on
        if cell is None:
            return
        cell.bytes += len(json.dumps(content))
        display_id = content.get("transient", {}).get("display_id")
        if kind == "update_display_data":
            self._displays[display_id].update(content)
        elif kind in ("stream", "display_data", "execute_result"):
            cell.outputs.append(content)
            self._displays[display_id] = content
        elif kind == "error":
            assert cell.error is None, "a second error output"
            cell.error = content
        elif kind == "status" and content["execution_state"] == "idle":
            cell.done = True
            self._ended[cell.id] = self._cells.pop(cell.id)

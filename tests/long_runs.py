"""What the tests of background cells, steering and kept ranks share."""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

import psutil
from harness import DEADLINE, Kernel, until

from ddp_notebook.protocol import codec
from ddp_notebook.protocol.home import Home

# `go_on` is true on every rank until the file "stop" exists on rank 0.
LOOP = """
def go_on():
    flag = torch.tensor([float(os.path.exists('stop'))], device=device)
    dist.broadcast(flag, 0)
    return not flag.item()
def use_device():
    if device.type != 'cpu': torch.accelerator.set_device_index(device.index)
def clear(*names):
    for name in names if rank == 0 else ():
        if os.path.exists(name): os.remove(name)
    dist.barrier()
"""
FOREVER = """
clear('stop'); step = 0
while go_on():
    train(model, opt); step += 1
    if step == 3: print('under way')
"""
COUNTING = """
clear('stop', 'fault'); step = 0
while go_on():
    train(model, opt); step += 1
    dn.log(count=step)
    if step % 10 == 0: print('line', step)
    if step == 3: print('under way')
    if rank == 0: open('steps', 'a').write('.')
    if rank == 1 and os.path.exists('fault'): open('raised', 'w').close(); 1 / 0
"""


def in_background(kernel, code, flags=""):
    """Start a cell. A quick failure may show under it before it has returned."""
    cell = kernel.begin(f"%%ddp --background {flags}\n{code}").finish()
    assert "UsageError" not in cell.text, cell.text
    reply = _reply_to(kernel, cell)
    assert reply["status"] == "ok", f"{cell.text}\n{cell.traceback}"
    return cell


def _reply_to(kernel, cell):
    while True:
        message = kernel.client.get_shell_msg(timeout=DEADLINE)
        if message["parent_header"].get("msg_id") == cell.id:
            return message["content"]


def under_way(kernel, code=FOREVER, flags=""):
    return in_background(kernel, code, flags).later("under way")


def finish(kernel):
    (kernel.cwd / "stop").touch()
    return kernel.run("%ddp wait")


class Keeping(contextlib.ExitStack):
    """A kernel that can be killed and replaced, and a folder of its own for kept ranks."""

    def __init__(self, cwd):
        super().__init__()
        self.cwd, self.env = cwd, {"JUPYTER_RUNTIME_DIR": str(cwd / "runtime")}
        self.callback(self._stop_all)
        self.kernel = self.enter_context(Kernel(cwd, self.env))

    def kill_kernel(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.kernel.process.pid, signal.SIGKILL)
        self.kernel = self.enter_context(Kernel(self.cwd, self.env))

    def terminal(self, *words):
        command, env = [sys.executable, "-m", "ddp_notebook", *words], os.environ | self.env
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=DEADLINE)

    def folders(self):
        return list(Path(self.env["JUPYTER_RUNTIME_DIR"], "ddp_notebook").glob("kept-*"))

    def connections(self):
        paths = (folder / "connection.json" for folder in self.folders())
        return [json.loads(path.read_text()) for path in paths if path.exists()]

    def roster(self):
        [folder] = self.folders()
        return codec.loads((folder / "roster.json").read_text())

    def coordinator_pid(self):
        """That of the only kept ranks' coordinator, as the system names their socket's owner."""
        [folder] = self.folders()
        with until(Home(folder).connect, "a coordinator") as connection:
            owner = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        return struct.unpack("3i", owner)[0]

    def kill_coordinator(self):
        """Kill it, and wait until another listens."""
        os.kill(first := self.coordinator_pid(), signal.SIGKILL)
        until(lambda: self.coordinator_pid() != first, "another coordinator")

    def processes(self):
        """The coordinator and the agent of the only kept ranks, and all under that."""
        agent = psutil.Process(self.roster().hosts[0].machine.pid)
        return [psutil.Process(self.coordinator_pid()), agent, *agent.children(recursive=True)]

    def await_steps(self, count):
        """Wait until the run has added so many more bytes to the file "steps"."""
        steps = self.cwd / "steps"
        goal = steps.stat().st_size + count
        until(lambda: steps.stat().st_size >= goal, f"{count} more steps")

    def _stop_all(self):
        for connection in self.connections():
            self.terminal("stop", connection["name"], "--force")

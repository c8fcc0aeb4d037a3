"""The parts of ipyparallel, IPython, ipykernel and ipywidgets that we replace or rely on."""

import contextlib
import inspect
import json
import os
import signal
import subprocess
import sys
from unittest.mock import Mock

import adapter_calls
import ipykernel.comm
import pytest
import zmq
from harness import until
from ipykernel.zmqshell import ZMQDisplayPublisher
from ipyparallel.controller import hub
from ipyparallel.engine import app
from ipyparallel.engine.kernel import IPythonParallelKernel
from jupyter_client.session import Session

from ddp_notebook._compat import ipp_client, ipython, widget_proxy
from ddp_notebook.config.resources import PortReservation
from ddp_notebook.engine.ipython import shell
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.messages import WidgetMessage

CONTROLLER = """
import sys
from ddp_notebook._compat import ipp_controller
ipp_controller.main(sys.argv[1:])
"""
ENGINE = """
import json, pathlib, signal, sys
from ipykernel.zmqshell import ZMQInteractiveShell
from ddp_notebook._compat import ipp_engine

class Shell(ZMQInteractiveShell): pass

def attach(shell, schedule):
    signal.signal(signal.SIGINT, print)
    schedule(type(shell).__name__.encode())

async def handle(payload):
    if signal.getsignal(signal.SIGINT) is print:
        pathlib.Path(str(payload, "ascii")).touch()

ipp_engine.run(json.loads(sys.stdin.read()), "engine", ".", Shell, attach, handle)
"""


@contextlib.contextmanager
def running(code, *arguments, cwd):
    command = [sys.executable, "-c", adapter_calls.IN_ANOTHER_PROCESS + code, *arguments]
    options = {"stdin": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=cwd, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the controller has a child


def test_a_request_reaches_our_shell_through_the_controller(tmp_path):
    with contextlib.ExitStack() as stack:
        ports = stack.enter_context(PortReservation("127.0.0.1")).ports
        arguments = ipp_client.arguments(tmp_path, "127.0.0.1", ports)
        stack.enter_context(running(CONTROLLER, *arguments, cwd=tmp_path))
        info = until(lambda: ipp_client.connection_info(tmp_path, "engine"), "the controller")
        engine = stack.enter_context(running(ENGINE, cwd=tmp_path))
        engine.stdin.write(json.dumps(info))
        engine.stdin.close()
        until((tmp_path / "Shell").exists, "the engine to make our shell")

        stack.callback((context := zmq.Context()).destroy)
        queue = ipp_client.DirectQueue(context, ipp_client.connection_info(tmp_path, "client"))
        until(lambda: queue.send("engine", b"sent") or (tmp_path / "sent").exists(), "the request")
        engine.terminate()
        assert engine.wait(60) == 0


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (hub.Hub, "dispatch_monitor_traffic"),
        (app.IPEngine, "_signal_stop"),
        (IPythonParallelKernel, "_publish_status"),
        (IPythonParallelKernel, "pre_handler_hook"),
        (IPythonParallelKernel, "post_handler_hook"),
    ],
)
def test_a_method_that_we_replace_is_still_called(kind, name):
    owner = inspect.getmodule(getattr(kind, name))
    assert f"self.{name}" in inspect.getsource(owner)


def test_ipyparallels_sockets_come_from_the_shared_context(monkeypatch):
    monkeypatch.setattr(zmq.Context.instance(), "sockopts", {})
    ipp_client.retry_slowly()
    with zmq.Context.instance().socket(zmq.DEALER) as socket:
        assert socket.reconnect_ivl_max == 60_000
    assert "Context.instance()" in inspect.getsource(app)


@pytest.mark.parametrize(
    "kind", [shell.RankShell, shell._Publisher, shell._ResultHook, shell._Compiler]
)
def test_what_the_shell_overrides_exists_in_ipython(kind):
    own = {"run_user_cell", "run_whole_cell", "paused_cell_kept", "run_function", "run_statement"}
    methods = {name for name, each in vars(kind).items() if inspect.isfunction(each)} - own
    assert methods
    assert [name for name in methods if not hasattr(kind.__base__, name)] == []


def test_a_widget_proxy_keeps_the_state_and_forwards_the_front_ends_changes(monkeypatch):
    monkeypatch.setattr(ipykernel.comm.Comm, "send", Mock())  # an old one needs a kernel for it
    state = {"_model_name": "IntSliderModel", "value": 1}
    data = {"state": state, "buffer_paths": [["blob"]]}
    forward = Mock()
    proxy = widget_proxy.WidgetProxy(WidgetMessage("comm_open", "id", data, (b"x",)), forward)
    assert (proxy.model_id, proxy._model_name) == ("id", "IntSliderModel")
    change = {"method": "update", "state": {"value": 2}}
    proxy.comm._msg_callback({"content": {"data": change}, "buffers": []})
    forward.assert_called_once_with(WidgetMessage("comm_msg", "id", change, ()))
    assert proxy.get_state() == {**state, "value": 2, "blob": b"x"}
    proxy.close()


def test_a_cells_sender_keeps_that_cell_as_the_parent():
    publisher = ZMQDisplayPublisher(session=Session(), pub_socket=(socket := Mock()))
    publisher.set_parent({"header": {"msg_id": "first"}})
    send = ipython.cell_sender(Mock(display_pub=publisher))
    publisher.set_parent({"header": {"msg_id": "second"}})
    send("stream", {"name": "stderr", "text": "late"})
    assert json.loads(socket.send_multipart.call_args.args[0][-3]) == {"msg_id": "first"}


def test_an_error_is_rendered_by_its_own_method_if_it_has_one():
    assert ipython.rendered(KeyError(1)) == ["KeyError: 1\n"]
    assert ipython.rendered(ArgumentError("bad")) == ["\x1b[31mArgumentError\x1b[0m: bad"]

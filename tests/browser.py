"""A real Jupyter server and a real Chromium. Set SCREENSHOTS to a folder to keep pictures."""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from harness import DEADLINE, until
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=DEADLINE * 500)


@contextlib.contextmanager
def chromium():
    path = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if path is None:
        pytest.skip("no chromium on PATH, and CHROMIUM is not set")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@contextlib.contextmanager
def jupyter(folder, server="lab", widgets=True):
    """Yields a function that opens a new notebook with the given cells, or a given document.

    `server` is "lab", or "classic" for Notebook 6. Without `widgets`, lab has no widget manager.
    """
    token = secrets.token_hex()
    env = {
        **{k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"},
        **{f"JUPYTER_{k}_DIR": str(folder / f".{k}") for k in ("CONFIG", "RUNTIME", "DATA")},
        "JUPYTER_TOKEN": token,
    }
    options = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--log-level=ERROR"]
    lab = [
        *["-m", "jupyterlab"],
        *["--LabApp.expose_app_in_browser=True", "--JupyterNotebookApp.expose_app_in_browser=True"],
        *["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"],
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    with socket.create_server(("127.0.0.1", 0)) as free:  # it tries others if this gets taken
        options.append(f"--port={free.getsockname()[1]}")
    if not widgets:
        off = dict.fromkeys(["@jupyter-widgets/jupyterlab-manager", "anywidget"], True)
        (path := folder / ".CONFIG/labconfig/page_config.json").parent.mkdir(parents=True)
        path.write_text(json.dumps({"disabledExtensions": off}))
    settings = folder / ".CONFIG/lab/user-settings/@jupyterlab"
    for plugin, values in {
        "apputils-extension/notification": {"fetchNews": "false"},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        path = settings / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))

    def port():
        with contextlib.suppress(StopIteration, ValueError):
            found = next((folder / ".RUNTIME").glob("??server-*.json"))
            return json.loads(found.read_text())["port"]

    with contextlib.ExitStack() as stack:
        browser = stack.enter_context(chromium())
        command = [sys.executable, *(["-m", "notebook"] if server == "classic" else lab), *options]
        process = subprocess.Popen(command, cwd=folder, env=env)
        stack.callback(process.wait, DEADLINE)
        stack.callback(process.terminate)
        base = f"http://127.0.0.1:{until(port, 'the Jupyter server')}"

        @contextlib.contextmanager
        def notebook(name, cells, app="lab"):
            document = cells
            if isinstance(cells, list):
                document = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
                document.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
            nbformat.write(document, path := folder / f"{name}.ipynb")
            page = browser.new_page(viewport={"width": 1200, "height": 1500})
            route = f"lab/workspaces/{name}/tree" if app == "lab" else "notebooks"
            page.goto(f"{base}/{route}/{name}.ipynb?token={token}")
            opened = Classic(page, path) if app == "classic" else Notebook(page, path, app)
            try:
                yield opened
            finally:
                opened.shut_down()
                page.close()

        yield notebook


class Notebook:
    def __init__(self, page, path, app):
        self.page, self.path = page, path
        self.wait_until_idle()
        if app == "lab":
            self.command("application:toggle-left-area")

    def wait_until_idle(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'",
            timeout=DEADLINE * 1000,
        )

    def command(self, name, **arguments):
        self.page.evaluate(
            "([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments]
        )

    def output(self, index):
        return self.page.locator(".jp-CodeCell").nth(index).locator(".jp-Cell-outputArea")

    def run(self, index, wait=True):
        self.page.evaluate(
            "i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index
        )
        self.command("notebook:run-cell")
        if wait:
            prompt = self.page.locator(".jp-CodeCell").nth(index).locator(".jp-InputPrompt")
            expect(prompt).to_have_text(re.compile(r"\[\d+\]"))
        return self.output(index)

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")
        return nbformat.read(self.path, 4)

    def reopen(self):
        """Load the saved notebook again, with a new kernel."""
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.page.reload()
        self.wait_until_idle()

    def shut_down(self):
        self.page.evaluate("jupyterapp.shell.currentWidget?.sessionContext?.shutdown()")

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute(
            "data-jp-theme-name", f"JupyterLab {name}"
        )
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def photograph(self, name, target=None):
        if folder := os.environ.get("SCREENSHOTS"):
            for theme in ("Dark", "Light"):
                self.theme(theme)
                (target or self.page).screenshot(path=Path(folder) / f"{name}-{theme.lower()}.png")


class Classic:
    """The same for Notebook 6, which has only a light theme."""

    def __init__(self, page, path):
        self.page, self.path = page, path
        self.wait_until_idle()

    def wait_until_idle(self):
        ready = (
            "window.Jupyter?.notebook?.kernel?.info_reply?.status && !Jupyter.notebook.kernel_busy"
        )
        self.page.wait_for_function(ready, timeout=DEADLINE * 1000)

    def output(self, index):
        return self.page.locator(".code_cell").nth(index).locator(".output").first

    def run(self, index, wait=True):
        self.page.evaluate("i => { Jupyter.notebook.get_cell(i).execute() }", index)
        if wait:
            prompt = self.page.locator(".code_cell").nth(index).locator(".input_prompt")
            expect(prompt).to_have_text(re.compile(r"\[\d+\]"))
        return self.output(index)

    def save(self):
        self.page.evaluate("Jupyter.notebook.save_notebook().then(() => null)")
        return nbformat.read(self.path, 4)

    def reopen(self):
        self.shut_down()
        self.page.reload()
        self.wait_until_idle()

    def shut_down(self):
        self.page.evaluate("new Promise(done => Jupyter.notebook.session.delete(() => done()))")

    def photograph(self, name, target=None):
        if folder := os.environ.get("SCREENSHOTS"):
            (target or self.page).screenshot(path=Path(folder) / f"{name}-light.png")

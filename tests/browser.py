"""A real Jupyter server and a real Chromium. Set SCREENSHOTS to a folder to keep pictures."""

import contextlib
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from harness import DEADLINE, until
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=DEADLINE * 500)


@contextlib.contextmanager
def jupyter(folder):
    """Yields a function that opens a new notebook with the given cells."""
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if chromium is None:
        pytest.skip("no chromium on PATH, and CHROMIUM is not set")
    token = secrets.token_hex()
    env = {
        **{k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"},
        **{f"JUPYTER_{k}_DIR": str(folder / f".{k}") for k in ("CONFIG", "RUNTIME", "DATA")},
        "JUPYTER_TOKEN": token,
    }
    options = [
        *["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--log-level=ERROR"],
        *["--LabApp.expose_app_in_browser=True", "--JupyterNotebookApp.expose_app_in_browser=True"],
        *["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"],
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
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
            return json.loads(next((folder / ".RUNTIME").glob("jpserver-*.json")).read_text())[
                "port"
            ]

    server = subprocess.Popen([sys.executable, "-m", "jupyterlab", *options], cwd=folder, env=env)
    try:
        base = f"http://127.0.0.1:{until(port, 'the Jupyter server')}"
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium)

            @contextlib.contextmanager
            def notebook(name, cells, app="lab"):
                document = nbformat.v4.new_notebook(
                    cells=list(map(nbformat.v4.new_code_cell, cells))
                )
                document.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
                nbformat.write(document, folder / f"{name}.ipynb")
                page = browser.new_page(viewport={"width": 1200, "height": 1500})
                route = f"lab/workspaces/{name}/tree" if app == "lab" else "notebooks"
                page.goto(f"{base}/{route}/{name}.ipynb?token={token}")
                opened = Notebook(page, folder / f"{name}.ipynb", app)
                try:
                    yield opened
                finally:
                    page.evaluate("jupyterapp.serviceManager.sessions.shutdownAll()")
                    page.close()

            yield notebook
    finally:
        server.terminate()
        server.wait(DEADLINE)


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

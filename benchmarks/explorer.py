"""Time the explorer on real graphs of 500 and 5,000 operations, in headless Chromium."""

import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

import ddp_notebook as dn

MODEL = """
import ddp_notebook as dn
class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(LAYERS))
    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x.sin()).tanh() / 2
        return x
model = dn.wrap(Deep(), compile={'backend': 'eager'})
for _ in range(2):
    model(torch.randn(2, 16, device=device)).sum().backward()
"""
DRAWN = "document.querySelector('[data-packed]').shadowRoot?.querySelector('[role=treeitem]')"
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def main(layers: int) -> None:
    with dn.start(1) as cluster:
        cluster.push({"LAYERS": layers})
        cluster.run(MODEL)
        report = cluster.splits()
    operations = sum(s["ops"] for graph in report.to_dict()["graphs"] for s in graph["splits"])
    saved = report._repr_html_() + repr(report)
    print(f"{operations} operations, {len(saved.encode()) / 1000:.0f} kB in a saved notebook")

    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        path = Path(folder, "splits.html")
        report.save(path)
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        seconds = []
        for _ in range(5):
            page.goto("about:blank")
            began = time.perf_counter()
            page.goto(path.as_uri())
            page.wait_for_function(DRAWN)
            page.evaluate(PAINTED)
            seconds.append(time.perf_counter() - began)
        rows = page.locator("[role=treeitem]").count()
        print(f"drawn in {statistics.median(seconds):.2f} s (median of 5), with {rows} rows")


if __name__ == "__main__":
    for layers in map(int, sys.argv[1:] or (100, 1000)):
        main(layers)

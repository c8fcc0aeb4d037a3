"""The explorer and the timeline of models that real ranks have run, as pages in a browser."""

import os
import re
from pathlib import Path

import pytest
from browser import chromium
from playwright.sync_api import expect

MODELS = """
from torch.nn.parallel import DistributedDataParallel as DDP
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)
    def forward(self, x):
        return x + self.down(self.up(x)[:, :64].relu())
class Net(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.h, self.head = nn.ModuleList(Block() for _ in range(blocks)), nn.Linear(32, 8)
    def forward(self, x):
        for block in self.h: x = block(x)
        return self.head(x)
def train(model, steps=2):
    for _ in range(steps): model(torch.randn(4, 32)).sum().backward()
def wrapped(net, backend='eager', **keywords):
    train(model := dn.wrap(net, compile={'backend': backend}, **keywords))
    return model"""


@pytest.fixture(scope="module")
def show(pair):
    """A function that opens a page with the HTML of a cell's outputs."""
    pair.ddp(MODELS)
    with chromium() as browser:
        page, problems = browser.new_page(viewport={"width": 1000, "height": 1200}), []
        page.on("pageerror", lambda error: problems.append(error))

        def opened(name, cell):
            path = pair.cwd / f"{name}.html"
            outputs = "".join(cell.bundles("text/html"))
            path.write_text(f"<!doctype html><meta charset=utf-8>{outputs}", encoding="utf-8")
            page.goto(path.as_uri())
            if folder := os.environ.get("SCREENSHOTS"):
                expect(page.locator(".ddpx")).to_be_visible()
                page.screenshot(path=Path(folder) / f"{name}.png", full_page=True)
            return page

        yield opened
        assert problems == []


def test_48_blocks_are_folded_apart_from_those_that_differ(pair, show):
    pair.ddp("""net = Net(48); net.h[20].up.requires_grad_(False)
DDP._set_params_and_buffers_to_ignore_for_model(net, ['head.bias'])
model = wrapped(net, bucket_cap_mb=0.015)""")
    page = show("folded", pair.run("%ddp splits model"))
    splits, facts = page.locator(".ddpx-split"), page.locator(".ddpx-facts")
    expect(page.locator(".ddpx-split.ddpx-fold")).to_have_count(2)
    assert splits.count() < 12
    expect(page.locator(".ddpx-overview")).not_to_contain_text("cut")
    expect(page.locator(".ddpx-legend")).to_contain_text("repeats, not to scale")
    for width in (600, 1000):
        page.set_viewport_size({"width": width, "height": 1200})
        page.locator(".ddpx-frozen").first.click()
        expect(facts).to_contain_text(re.compile(r"Split \d+: h\.20.*2 frozen"))
        box = page.locator(".ddpx-bucket").first.bounding_box()
        assert 0 < facts.bounding_box()["y"] - box["y"] - box["height"] < 60

    page.get_by_role("button", name="2 frozen").click()
    expect(page.locator(".ddpx td:first-child")).to_have_text(["h.20.up.weight", "h.20.up.bias"])
    page.get_by_role("button", name="1 ignored").click()
    expect(page.locator(".ddpx td:first-child")).to_have_text(["head.bias"])
    page.get_by_role("button", name="Show all", exact=True).click()
    expect(page.locator(".ddpx td:first-child")).to_have_count(8)
    page.get_by_role("button", name="h.[0-19, 21-47].up.weight").click()
    page.get_by_role("button", name="h.30.up.weight").click()
    expect(page.locator(".ddpx-fold.ddpx-chosen")).to_have_count(1)
    page.get_by_role("button", name="Unfold repeats").click()
    total = pair.value("len(_dn.current().splits('model').to_dict()['graphs'][0]['splits'])")
    expect(splits).to_have_count(total)
    expect(page.locator(".ddpx-chosen.ddpx-split")).to_contain_text("h.30")

    page.get_by_role("button", name="Code", exact=True).click()
    code = page.locator(".ddpx pre")
    expect(code).to_contain_text(re.compile(r"= linear\(\w+, h\.30\.up\.weight, h\.30\.up\.bias\)"))
    expect(code).to_contain_text(re.compile(r"# Cell .*return x \+ self\.down.*\[:, :64\]  #"))
    expect(code).not_to_contain_text("_modules_")


def test_repeats_within_one_split_are_folded(pair, show):
    pair.ddp("net = Net(12); net.h[6].up.requires_grad_(False); model = wrapped(net)")
    page = show("one-split", pair.run("%ddp splits model"))
    repeats = page.get_by_role("treeitem").filter(has_text="repeats of")
    expect(repeats).to_have_text([re.compile("h.1 … h.5"), re.compile("h.8 … h.11")])
    repeats.first.click()
    expect(page.get_by_role("tree")).to_contain_text("▸ h.3")
    page.get_by_role("button", name="Code", exact=True).click()
    expect(page.locator(".ddpx pre")).not_to_contain_text("h.9.up.weight")
    page.get_by_role("button", name="4 repeats of h.7").click()
    expect(page.locator(".ddpx pre")).to_contain_text("h.9.up.weight")


def test_the_timeline_and_the_explorer_have_one_selection(pair, show):
    pair.ddp("""net = Net(4); net.h[0].requires_grad_(False)
model = wrapped(net, 'aot_eager', bucket_cap_mb=0.015, find_unused_parameters=True)""")
    page = show("profile", pair.ddp("train(model, 4)", "--profile"))
    bars, below = page.locator(".ddpx-chosen[data-link]"), page.locator(".ddpn-facts")
    page.locator("[data-link='split 2']").first.click()
    page.locator(".ddpx > details > summary").click()
    expect(page.locator(".ddpx-box.ddpx-chosen")).to_have_attribute("data-number", "2")
    page.locator("[data-link='bucket 0']").first.press("Enter")
    expect(page.locator(".ddpx-facts")).to_contain_text("Bucket 0")
    for kind in ("bucket", "split"):
        page.locator(f".ddpx-{kind}[data-number='1']").click()
        expect(bars).to_have_count(2)
        expect(bars.first).to_have_attribute("data-link", f"{kind} 1")
        modules = page.locator(".ddpx-facts > b").inner_text().partition(": ")[2]
        expect(below).to_contain_text(f"{kind} 1 ({modules})")
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / "profile-opened.png", full_page=True)

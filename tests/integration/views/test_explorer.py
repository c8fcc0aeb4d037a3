"""The split explorer, clicked through in real JupyterLab and as a saved page."""

import json
import re

import pytest
from browser import jupyter
from playwright.sync_api import expect

from ddp_notebook.records.graphs import Bucket, Graph, Input, ModelSplits, Node, Parameter, Split
from ddp_notebook.reports.splits import Splits


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    with jupyter(tmp_path_factory.mktemp("jupyter")) as opener:
        yield opener


DEFINE = """%%ddp
import ddp_notebook as dn
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(256), nn.Linear(256, 512), nn.Linear(512, 256)
    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())
class Net(nn.Module):
    def __init__(self, odd=False):
        super().__init__()
        self.odd, self.blocks = odd, nn.Sequential(*(Block() for _ in range(7)))
    def forward(self, x):
        if self.odd:
            x = self.get_submodule('<img src=x>')(x.sin() if rank else x)
            print(end='')
        return self.blocks(x)
def steps(model, rows=8):
    for _ in range(3): model(torch.randn(rows, 256)).sum().backward()"""
STOCK = """%%ddp
model = torch.compile(DDP(Net(), bucket_cap_mb=2), backend='aot_eager')
steps(model)"""
ODD = """%%ddp
net = Net(odd=True); net.add_module('<img src=x>', Block())
net.blocks[0].norm.requires_grad_(False); net.blocks[6].up.weight = net.blocks[1].up.weight
odd = dn.wrap(net, compile={'backend': 'aot_eager'}, bucket_cap_mb=2)
steps(odd); steps(odd, rows=5)"""
SAVE = "import ddp_notebook\nreport = ddp_notebook.current().splits('model')\n"
SAVE += "report.save('saved.html')\nreport.plot()"


def test_in_jupyterlab(notebook):
    cells = ["%load_ext ddp_notebook\n%ddp start -n 2 --device cpu", DEFINE, STOCK, ODD]
    with notebook("splits", [*cells, "%ddp splits odd", SAVE]) as nb:
        page, problems = nb.page, []
        page.on("pageerror", lambda error: problems.append(error))
        nb.run(0)
        nb.run(1)
        output = nb.run(2)
        view = output.locator(".ddpx")
        facts = view.locator(".ddpx-facts")
        expect(output.locator(".ddpn-fallback")).to_be_hidden()
        expect(view).to_have_text("model: 5 splits, 4 buckets (misaligned)")
        view.locator("summary").click()
        expect(view.locator(".ddpx-waits").first).to_contain_text("waits for split")
        expect(view.locator(".ddpx-overview")).to_contain_text("cap 2 MiB")
        expect(view.locator(".ddpx-overview")).to_contain_text("first cap 1 MiB")

        view.locator(".ddpx-split").nth(1).click()
        expect(facts).to_contain_text("Takes across the cut")
        view.get_by_role("treeitem").filter(has_text="linear").first.click()
        expect(facts).to_contain_text("return x + self.down(")
        expect(facts).to_contain_text("float32[8, ")
        expect(view.locator(".ddpx-bucket.ddpx-chosen").first).to_be_visible()
        nb.photograph("explorer", view)

        rows = view.get_by_role("treeitem").count()
        view.get_by_text("Collapse all").click()
        assert view.get_by_role("treeitem").count() < rows
        view.get_by_role("treeitem").first.focus()
        for key in ("ArrowDown", "ArrowDown", "ArrowRight", "+"):
            page.keyboard.press(key)
        expect(view.get_by_role("treeitem").nth(2)).to_be_focused()
        expect(view.get_by_role("treeitem").nth(2)).to_have_attribute("aria-expanded", "true")
        expect(view.locator(".ddpx-canvas")).to_have_css("zoom", "1.25")
        view.get_by_role("button", name="Code").click()
        expect(view.locator("pre")).to_contain_text("def forward")

        view.locator(".ddpx-bucket[data-number='0']").press("Enter")
        expect(facts).to_contain_text("Can be sent")
        expect(view.locator("table")).to_contain_text("blocks.6.down.weight")
        expect(view.locator("table")).not_to_contain_text("blocks.0")
        view.get_by_role("searchbox").fill("blocks.0.up.w")
        view.get_by_role("searchbox").press("Enter")
        expect(view.locator(".ddpx-split.ddpx-chosen")).to_have_attribute("data-number", "1")
        expect(view.locator("[aria-selected=true] .ddpx-chosen")).to_contain_text("weight")

        for _ in range(2):
            view.get_by_role("slider").press("ArrowLeft")
        expect(view.locator(".ddpx-preview")).to_contain_text(
            re.compile("Prediction, not compiled: [78] splits")
        )
        expect(view.locator(".ddpx-preview code")).to_have_text(
            "model = dn.wrap(model, bucket_cap_mb=1)"
        )
        nb.photograph("explorer-predicting", view)

        nb.run(3)
        view = nb.run(4).locator(".ddpx")
        expect(view.locator(".ddpx-overview")).to_contain_text("graph break")
        view.get_by_label("Rank").select_option("rank 1")
        view.locator(".ddpx-split").first.click()
        expect(view.get_by_role("tree")).to_contain_text("sin")
        view.get_by_label("Compile").select_option(index=0)
        expect(view.get_by_role("tree")).to_contain_text("float32[8, 256]")
        view.get_by_label("Graph", exact=True).select_option(index=1)
        nb.photograph("explorer-odd", view)
        view.get_by_role("button", name="Parameters", exact=True).click()
        for text in ("<img src=x>.up.weight", "frozen", "tied"):
            expect(view.locator("table")).to_contain_text(text)
        expect(nb.output(4).locator("img[src=x]")).to_have_count(0)

        expect(nb.run(5).locator("img")).to_be_visible()
        nb.photograph("explorer-plot", nb.output(5))
        nb.save()
        nb.reopen()
        view.locator(".ddpx-split").nth(1).click()
        expect(view.locator(".ddpx-facts")).to_contain_text("Split 1")
        nb.photograph("explorer-reopened", nb.output(4))

        offline = page.context.browser.new_context(offline=True).new_page()
        offline.goto((nb.path.parent / "saved.html").as_uri())
        offline.locator(".ddpx-split").nth(2).click()
        expect(offline.locator(".ddpx-facts")).to_contain_text("Split 2")
        assert problems == []


def large(operations):
    """A graph of one split and no modules, the worst case for drawing."""
    names = [f"layers.{i}.weight" for i in range(operations // 5)]
    nodes = [
        Node(
            f"value_{i}",
            "linear",
            "",
            f"float32[8, {i % 700}]",
            f"Cell In[2], line {i % 90}: x",
            (i - 1, i // 2)[: min(i, 2)],
            (i // 5,),
            (i // 5,),
            0,
            i == operations - 1,
        )
        for i in range(operations)
    ]
    code = "\n".join(
        f"value_{i} = linear(value_{i - 1}, {names[i // 5]})" for i in range(operations)
    )
    graph = Graph(
        (Split(tuple(names), 4096 * len(names), operations, code=code),),
        tuple(nodes),
        tuple(Input(name, "float32[32, 32]", 4096) for name in names),
    )
    parameters = tuple(Parameter(name, "float32[32, 32]", 4096, "reduced") for name in names)
    bucket = Bucket(tuple(names), 4096 * len(names))
    return Splits({0: ModelSplits("large", (graph,), (bucket,), parameters, (2**20,), forwards=2)})


def test_a_large_graph_stays_small():
    report = large(5000)
    assert len(json.dumps([report._repr_html_(), repr(report)])) < 1_000_000

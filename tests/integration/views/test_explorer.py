"""The split explorer, clicked through in real JupyterLab and as a saved page."""

import json
import re

import pytest
from browser import jupyter
from harness import until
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
        facts, detail = view.locator(".ddpx-facts"), view.locator(".ddpx-detail")
        expect(output.locator(".ddpn-fallback")).to_be_hidden()
        expect(view).to_have_text("model: 5 splits, 4 buckets (misaligned)")
        view.locator("summary").click()
        expect(view.locator(".ddpx-waits").first).to_contain_text("waits for split")
        expect(view.locator(".ddpx-overview")).to_contain_text("cap 2 MiB")
        expect(view.locator(".ddpx-overview")).to_contain_text("first cap 1 MiB")

        view.locator(".ddpx-split").nth(1).click()
        expect(detail).to_contain_text("Takes across the cut")
        expect(facts).to_contain_text(re.compile(r"Filled from the end; blocks\S+ took it to"))
        view.get_by_role("treeitem").filter(has_text="linear").first.click()
        expect(detail).to_contain_text("return x + self.down(")
        expect(detail).to_contain_text("float32[8, ")
        expect(view.locator(".ddpx-bucket.ddpx-related").first).to_be_visible()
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
        view.get_by_role("button", name="As torch wrote it").click()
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
            "model = dn.wrap(model, bucket_cap_mb=1, keep_settings=True)"
            "  # state_dict keys lose _orig_mod."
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


SHARED = """%%ddp
class Long(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(256, 256), nn.Linear(256, 10)
        self.layers = nn.Sequential(*(Block() for _ in range(24)))
    def forward(self, x):
        return self.head(self.layers(self.embed(x)))
model = dn.wrap(Long(), compile={'backend': 'aot_eager'}, bucket_cap_mb=8)
steps(model); steps(model, rows=5)"""


def test_shared_code_and_the_list_of_compiles(notebook):
    cells = ["%load_ext ddp_notebook\n%ddp start -n 2 --device cpu", DEFINE, SHARED, "%ddp splits"]
    with notebook("shared", cells) as nb:
        view = [nb.run(index) for index in range(4)][-1].locator(".ddpx")
        view.locator(".ddpx-split[data-number='3']").click()
        expect(view.locator(".ddpx-split[data-number='3']")).to_contain_text("code of split 1")
        expect(view.locator(".ddpx-facts")).to_contain_text("Splits 1-6 were compiled once")
        expect(view.locator(".ddpx-facts")).to_contain_text("The model repeats a block")
        view.get_by_role("button", name="Code", exact=True).click()
        view.get_by_role("button", name="As torch wrote it").click()
        expect(view.locator("pre")).to_contain_text("def forward")
        view.get_by_role("button", name="Compiles").click()
        expect(view.locator("table tr")).to_have_count(3)
        expect(view.locator("table")).to_contain_text("size mismatch")
        view.get_by_role("slider").press("ArrowRight")
        expect(view.locator(".ddpx-preview")).to_contain_text("8 splits at 12 MiB, in 3 buckets")
        nb.photograph("explorer-shared", view)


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


DEEP = """%%ddp
import ddp_notebook as dn, time
from torch import nn
class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.ReLU()) for _ in range(40))
    def forward(self, x):
        for block in self.h[:30]: x = block(x)
        print(end='')
        for block in self.h[30:]: x = block(x)
        return x
model = dn.wrap(Deep(), compile={'backend': 'aot_eager'}, bucket_cap_mb=0.015)
opt = torch.optim.SGD(model.parameters())
def train(steps):
    for step in range(steps):
        time.sleep(0.3 * (rank == 1 and step == 2))
        model(torch.randn(8, 64)).sum().backward(); opt.step()
train(2)"""
WIDE = """
from ddp_notebook.records.graphs import *
from ddp_notebook.reports.splits import Splits
names = [f'transformer.h.{i // 4}.mlp.{i % 4}.weight' for i in range(500)]
nodes = [Node('y', 'linear', n[:-7], 'float32[8]', '', (i - 1,)[:i], (i,), (i,), i, False)
         for i, n in enumerate(names)]
splits = [Split((n,), 4096, 1, cap=4096, filled_by=n, filled_to=4096) for n in names]
inputs = tuple(Input(n, 'float32[1024]', 4096) for n in names)
graph = Graph(tuple(splits), tuple(nodes), inputs, caps=(4096, 4096))
buckets = tuple(Bucket((n,), 4096) for n in reversed(names))
parameters = tuple(Parameter(n, 'float32[1024]', 4096, 'reduced') for n in names)
Splits({0: ModelSplits('wide', (graph,), buckets, parameters, (4096,), forwards=2)})"""
# A row's name stays in view over whatever scrolls under it, and covers that.
OVERPRINTED = """svg => {
  const boxes = [...svg.querySelectorAll('text:not(.ddpn-row)')]
    .map(t => [t.textContent, t.getBoundingClientRect()])
    .filter(([, b]) => b.width);
  const meet = (a, b) => a.left < b.right - 1 && b.left < a.right - 1
    && a.top < b.bottom - 3 && b.top < a.bottom - 3;
  return boxes.flatMap(([s, a], i) =>
    boxes.slice(0, i).filter(([, b]) => meet(a, b)).map(([t]) => [s, t]));
}"""


@pytest.mark.slow
def test_many_splits_in_a_narrow_page(notebook):
    long = "%%ddp\nfor i in range(9): dn.log(**{'a_very_long_name_' * 5: i / 7})"
    cells = ["%load_ext ddp_notebook\n%ddp start -n 2 --device cpu", DEEP, "%ddp splits"]
    with notebook("many", [*cells, WIDE, "%%ddp --profile\ntrain(6)", long]) as nb:
        outputs = [nb.run(index) for index in range(6)]
        deep, wide, profile = outputs[2:5]
        for output in (deep, wide):
            output.get_by_role("button", name="Unfold repeats").click()
        # One for each block, and in each of the two graphs one for what comes before the blocks.
        expect(deep.locator(".ddpx-split")).to_have_count(42)
        expect(wide.locator(".ddpx-split")).to_have_count(500)
        for width in (1200, 600):
            nb.page.set_viewport_size({"width": width, "height": 1500})
            for number, output in enumerate(outputs[2:], 2):
                nb.photograph(f"many-{number}-{width}", output)
            for output in (deep, wide, profile):
                pane = output.locator(".ddpn-zoomable").first
                until(lambda: pane.evaluate("p => p.scrollWidth <= p.clientWidth"), "it to fit")  # noqa: B023
                assert pane.locator("svg").evaluate(OVERPRINTED) == []

        deep.get_by_role("searchbox").fill("module._orig_mod.h.7.0.weight")
        deep.get_by_role("searchbox").press("Enter")
        expect(deep.locator(".ddpx-detail")).to_contain_text("x = block(x)")
        deep.locator(".ddpx-split[data-number='7']").click()
        expect(deep.locator(".ddpx-facts")).to_contain_text("The model repeats a block")
        for output, label, times in ((deep, "h.7", 3), (wide, "h.62", 7), (profile, "h.", 5)):
            if output is wide:
                wide.locator(".ddpx-split[data-number='250']").press("Enter")
            for _ in range(times):
                output.get_by_role("button", name="Show less, larger").first.click()
            expect(output.locator("svg g > text").filter(has_text=label).first).to_be_visible()
            assert output.locator(".ddpn-zoomable svg").first.evaluate(OVERPRINTED) == []
        profile.locator("[data-link='bucket 39']").first.click()
        expect(profile.locator(".ddpn-facts")).to_contain_text("h.0.0.weight")
        for number, output in enumerate(outputs[2:5], 2):
            nb.photograph(f"many-{number}-zoomed", output)


@pytest.mark.slow
def test_explorers_stay_after_many_others_and_after_reopening_in_the_same_page(notebook):
    many = (
        WIDE.replace("500", "3").replace("\nSplits(", "\nfor _ in range(33): display(Splits(") + ")"
    )
    with notebook("stay", [many]) as nb:
        explorers = nb.run(0).locator(".ddpx-overview:visible")
        expect(explorers).to_have_count(33)
        nb.save()
        nb.shut_down()
        nb.page.evaluate("jupyterapp.shell.currentWidget.dispose()")
        expect(explorers).to_have_count(0)
        nb.command("docmanager:open", path="stay.ipynb")
        expect(explorers).to_have_count(33)
        nb.wait_until_idle()

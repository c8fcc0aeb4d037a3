"""The chart of logged values in a browser, on a page that is given frames as a notebook is."""

import math

import pytest
from browser import chromium
from playwright.sync_api import expect

from ddp_notebook.coordinator.output.metric_store import MetricStore
from ddp_notebook.records.series import Event, Scalars
from ddp_notebook.views.chart import interactive, panels

ODD = "<img src=x> $a$"


def frame(steps):
    store = MetricStore()
    curves = {
        "good": lambda n: 10 * 0.95**n,
        ODD: lambda n: 4 + 2 * (n % 2),
        "bad": lambda n: 5 if n < 20 else 1e30 if n < 60 else math.nan,
    }
    for run, curve in curves.items():
        store.add(0, Scalars({"loss": ([*range(steps)], [*map(curve, range(steps))])}, run))
    store.mark(Event("save", f"Saved {ODD}"))
    return interactive.html(panels.of(store.read(), points=1000), "a picture", "key")


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def page(browser):
    opened, problems = browser.new_page(viewport={"width": 600, "height": 600}), []
    opened.on("pageerror", lambda error: problems.append(error))
    opened.set_content(f"<main>{frame(101)}</main>")
    expect(opened.locator(".ddpn-line")).to_have_count(3)
    yield opened
    opened.close()
    assert problems == []


def point_at(page, step):
    box = page.locator(".ddpn-x").get_by_text(step, exact=True).bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] - 80)


def test_values_marks_and_a_diverged_run(page):
    expect(page.locator(".ddpn-y")).to_have_text(["0", "2", "4", "6", "8", "10"])
    expect(page.locator(".ddpn-notes")).to_have_text("✕bad is NaN at step 60")
    point_at(page, "40")
    for text in ("Step 40", "good 1.2851", f"{ODD} 4", "bad 1e30"):
        expect(page.locator(".ddpn-tip")).to_contain_text(text)
    point_at(page, "100")
    expect(page.locator(".ddpn-tip")).to_contain_text(f"Saved {ODD}, after step 100")
    expect(page.locator("img")).to_have_count(0)
    page.get_by_role("button", name="Outliers").press("Enter")
    expect(page.locator(".ddpn-y").last).to_have_text("1e30")


@pytest.mark.parametrize(
    "how", ["main.innerHTML = html", "main.insertAdjacentHTML('beforeend', html)"]
)
def test_choices_last_through_a_frame(page, how):
    page.get_by_role("button", name="Log").click()
    page.get_by_role("button", name="bad").click()
    page.get_by_label("Smoothing").fill("4")
    point_at(page, "20")
    page.mouse.down()
    point_at(page, "80")
    page.mouse.up()
    ticks = page.locator(".ddpn-x, .ddpn-y").all_text_contents()
    assert {"0.2", "0.5", "1", "2", "5", "30", "70"} <= set(ticks)
    assert "100" not in ticks

    page.locator("main").evaluate(f"(main, html) => {{ {how} }}", frame(201))
    if "innerHTML" not in how:  # a front end may add the new output before it removes the old
        expect(page.locator(".ddpn-chart")).to_have_count(2)
        page.locator("main > div").first.evaluate("old => old.remove()")
    expect(page.locator(".ddpn-head")).to_contain_text("Reset zoom")
    expect(page.get_by_text("a picture")).to_be_hidden()
    expect(page.locator(".ddpn-x, .ddpn-y")).to_have_text(ticks)
    expect(page.locator(".ddpn-line")).to_have_count(2)
    point_at(page, "50")
    expect(page.locator(".ddpn-tip")).to_contain_text(f"{ODD} 4 smoothed 4.9")
    page.get_by_role("button", name="Reset zoom").click()
    expect(page.locator(".ddpn-x").last).to_have_text("200")

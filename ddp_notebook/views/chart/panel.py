"""Shows a chart as an output that fits the page's width and takes its theme."""

from html import escape

from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.drawing.svg import image, svg
from ddp_notebook.views.interactive import embedding

_VIEW = embedding.View("chart", ("../interactive/zoom.js", "panel.js"), ("panel.css",))


def html(chart: Chart, key: str) -> str:
    """The markup, with `key` under the chart."""
    name = chart.title or key
    data = {"picture": svg(chart, {"aria-label": name, "role": "group"}), "key": key}
    return embedding.html(_VIEW, data, f"{image(chart, name)}<p>{escape(key)}</p>")

"""Shows charts as one output that fits the page's width and takes its theme."""

from collections.abc import Mapping, Sequence
from html import escape

from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.drawing.svg import image, svg
from ddp_notebook.views.interactive import embedding

_VIEW = embedding.View("chart", ("../interactive/zoom.js", "panel.js"), ("panel.css",))


def html(
    charts: Sequence[Chart],
    key: str,
    model: str = "",
    details: Mapping[str, Sequence[str]] | None = None,
) -> str:
    """The markup, with `key` under the first chart.

    With a `model` that chart can zoom, and its marks with a `data-link` can be chosen. That lists
    the link's `details`.
    """
    pictures = [svg(chart, {"aria-label": chart.title or key, "role": "group"}) for chart in charts]
    data = {"pictures": pictures, "key": key, "model": model, "details": details or {}}
    first, *rest = (image(chart, chart.title or key) for chart in charts)
    return embedding.html(_VIEW, data, f"{first}<p>{escape(key)}</p>{''.join(rest)}")

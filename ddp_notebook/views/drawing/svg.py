"""Draws a `Chart` as inline SVG, which is quick, small, and takes the page's text colour."""

import base64
import json
import math
import uuid
from collections.abc import Mapping
from dataclasses import replace
from html import escape
from typing import Any

from ddp_notebook.views.drawing.labels import fitted
from ddp_notebook.views.drawing.marks import Chart, Mark

_LINE_PIXELS = 14
Pixel = tuple[float, float]


def svg(chart: Chart, attributes: Mapping[str, object]) -> str:
    """The markup, with these attributes on its root. Points that are not finite are left out."""
    (width, height), (left, top, right, bottom) = chart.size, chart.margins
    right, bottom = round(width) - right, round(height) - bottom

    def pixel(x: float, y: float) -> Pixel:
        return _scaled(x, *chart.x, left, right, digits), _scaled(y, *chart.y, top, bottom, 0)

    # Boxes may be stretched by a zoom, and lines are many.
    digits = 2 if any(mark.kind == "box" for mark in chart.marks) else 0
    parts = [_text(left, 14, chart.title, "start", {"font-size": 12, "font-weight": "bold"})]
    if chart.x_ticks:
        axes = {"points": f"{left} {top} {left} {bottom} {right} {bottom}", "fill": "none"}
        parts.append(_element("polyline", {**axes, "stroke": "currentColor", "opacity": 0.4}))
    for value in chart.y_ticks if chart.grid else ():
        y = pixel(chart.x[0], value)[1]
        line = {"points": f"{left} {y} {right} {y}", "stroke": "currentColor", "opacity": 0.12}
        parts.append(_element("polyline", line))
    for tick, shown in fitted(replace(chart, marks=_ticks(chart))):
        place = pixel(*tick.points[0])[0], bottom + _LINE_PIXELS
        parts.append(_text(*place, tick.text, tick.kind, _extras(tick, shown)))
    hatch = {mark.colour: uuid.uuid4().hex for mark in chart.marks if mark.kind == "hatched"}
    for colour, name in hatch.items():
        parts.append(
            f'<pattern id="hatch-{name}" width="7" height="7" patternUnits="userSpaceOnUse" '
            f'patternTransform="rotate(45)"><rect width="3" height="7" fill="{colour}"/></pattern>'
        )
    for mark, shown in fitted(chart):
        points = [pixel(x, y) for x, y in mark.points if math.isfinite(y)]
        if mark.kind == "rule":
            points = [(points[0][0], top), (points[0][0], bottom)]
        if points:
            parts.append(_shape(replace(mark, attributes=_extras(mark, shown)), points, hatch))
    for value, label in chart.y_ticks.items():
        y = pixel(chart.x[0], value)[1] + 4
        parts.append(_text(left - 4, y, label, "end", {"class": "ddpn-row ddpn-halo"}))
    root = {"viewBox": f"0 0 {width:.0f} {height:.0f}", "width": f"{width:.0f}", "role": "img"}
    root |= {"font-size": "11", "fill": "currentColor", "data-left": str(left)}
    return _element("svg", {**root, **attributes}, "".join(parts))


def image(chart: Chart, description: str) -> str:
    """The chart as an `img`, for where a sanitiser would leave only the words of inline SVG."""
    style = "background:#fff;color:#1f2328;font-family:sans-serif"
    halo = "<style>.ddpn-halo{paint-order:stroke;stroke:#fff;stroke-width:7px}</style>"
    still = [
        replace(mark, tooltip="", labels=(), priority=None)
        for mark, shown in fitted(chart)
        if shown
    ]
    root = {"xmlns": "http://www.w3.org/2000/svg", "style": style}
    drawing = svg(replace(chart, marks=still), root).replace("</svg>", f"{halo}</svg>")
    source = f"data:image/svg+xml;base64,{base64.b64encode(drawing.encode()).decode()}"
    return f'<img src="{source}" alt="{escape(description)}">'


def _ticks(chart: Chart) -> list[Mark]:
    """The labels of the x axis. Every second one gives way first, then every fourth, and so on."""
    found = []
    for n, (value, label) in enumerate(chart.x_ticks.items()):
        kind: Any = {chart.x[0]: "start", chart.x[1]: "end"}.get(value, "middle")
        rank = -(n & -n) if kind == "middle" else -len(chart.x_ticks)
        found.append(Mark(kind, [(value, chart.y[0])], text=label, priority=rank))
    return found


def _extras(mark: Mark, shown: bool) -> dict[str, object]:
    """A mark's attributes, with what `interactive/zoom.js` needs to label it again."""
    found = dict(mark.attributes)
    if mark.labels:
        found["data-labels"] = json.dumps(mark.labels, separators=(",", ":"))
    if mark.priority is not None:
        found |= {"data-priority": mark.priority, "display": "inline" if shown else "none"}
    return found


def _shape(mark: Mark, points: list[Pixel], hatch: Mapping[str, str]) -> str:
    colour, (x, y) = mark.colour or "currentColor", points[0]
    tooltip = f"<title>{escape(mark.tooltip)}</title>" if mark.tooltip else ""
    style: dict[str, object] = {"points": " ".join(f"{x} {y}" for x, y in points)}
    match mark.kind:
        case "box":
            width, height = max(round(points[1][0] - x, 2), 0.1), points[1][1] - y
            style = {"x": x, "y": y, "width": width, "height": height, "fill": colour}
            parts, lines = (
                [tooltip, _element("rect", {**style, "fill-opacity": mark.opacity})],
                mark.text,
            )
            top = y + (height - _LINE_PIXELS * lines.count("\n")) // 2 + 4
            for number, line in enumerate(lines.splitlines()):
                parts.append(_text(x + width // 2, top + _LINE_PIXELS * number, line, "middle", {}))
            return _element("g", mark.attributes, "".join(parts))
        case "area" | "hatched":
            style |= {"fill": colour, "fill-opacity": 0.25}
            style |= {"style": f"fill:url(#hatch-{hatch[colour]})"} if mark.kind != "area" else {}
            return _element("polygon", {**style, **mark.attributes}, tooltip)
        case "line":
            style |= {"fill": "none", "stroke": colour, "stroke-width": 1.5}
            return _element("polyline", {**style, "stroke-linejoin": "round", **mark.attributes})
        case "rule":
            style |= {"stroke": colour, "stroke-dasharray": "3 3"}
            return _element("polyline", {**style, **mark.attributes}, tooltip)
        case "symbol":
            return _text(x, y + 4, mark.text, "middle", {"fill": colour})
        case "dots":
            return "".join(f'<circle cx="{x}" cy="{y}" r="2" fill="{colour}"/>' for x, y in points)
    return _text(x, y + 4, mark.text, mark.kind, mark.attributes)


def _scaled(value: float, first: float, last: float, start: int, end: int, digits: int) -> float:
    span = last / 2 - first / 2  # in halves, or the difference of huge values would overflow
    exact = start + (end - start) * ((value / 2 - first / 2) / span if span else 0.5)
    return round(exact, digits or None)


def _text(x: float, y: float, words: str, anchor: str, attributes: Mapping[str, object]) -> str:
    place = {"x": x, "y": y, "text-anchor": anchor}
    return words and _element("text", {**place, **attributes}, escape(words))


def _element(tag: str, attributes: Mapping[str, object], inner: str = "") -> str:
    pairs = "".join(f' {name}="{escape(str(value))}"' for name, value in attributes.items())
    return f"<{tag}{pairs}>{inner}</{tag}>"

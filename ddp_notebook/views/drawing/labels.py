"""Chooses the labels that a chart has room for. `interactive/zoom.js` does the same as it zooms."""

from collections.abc import Iterator
from dataclasses import replace

from ddp_notebook.views.drawing.marks import Chart, Mark

_CHARACTER_PIXELS = 6.6
_LEAD = {"start": 0.0, "middle": 0.5, "end": 1.0}


def fitted(chart: Chart) -> Iterator[tuple[Mark, bool]]:
    """Each mark with the text that fits it, and whether it is shown."""
    left, top, right, bottom = chart.margins
    across = (chart.size[0] - left - right) / ((chart.x[1] - chart.x[0]) or 1)
    down = (chart.size[1] - top - bottom) / ((chart.y[1] - chart.y[0]) or 1)
    taken, hidden = list[tuple[float, float, float]](), set[int]()
    optional = (mark for mark in chart.marks if mark.priority is not None)
    for mark in sorted(optional, key=lambda each: each.priority or 0):
        [(x, y)], width = mark.points, len(mark.text) * _CHARACTER_PIXELS
        start, y = left + (x - chart.x[0]) * across - _LEAD[mark.kind] * width, y * down
        clear = (abs(y - row) > 11 or start > b + 6 or start + width < a - 6 for a, b, row in taken)
        if start > -4 and start + width < chart.size[0] + 4 and all(clear):
            taken.append((start, start + width, y))
        else:
            hidden.add(id(mark))
    for mark in chart.marks:
        if mark.labels:
            room = ((mark.points[1][0] - mark.points[0][0]) * across - 4) / _CHARACTER_PIXELS
            lines = (next((t for t in choices if len(t) <= room), "") for choices in mark.labels)
            yield replace(mark, text="\n".join(filter(None, lines))), True
        else:
            yield mark, id(mark) not in hidden

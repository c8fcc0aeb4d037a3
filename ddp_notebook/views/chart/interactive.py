"""The chart of logged values as an output with hover, zoom, smoothing and a log scale."""

import json
import math
from collections.abc import Iterable

from ddp_notebook.records.series import Series
from ddp_notebook.views.chart.panels import SYMBOLS, Panels
from ddp_notebook.views.interactive import embedding

_VIEW = embedding.View("chart", ("axes.js", "plot.js", "chart.js"), ("chart.css",))
POINTS, NAMES = 30_000, 64  # in a chart that stays


def html(whole: Panels, fallback: str, key: str = "") -> str:
    """The markup. Frames with the same `key` keep what the reader has chosen."""
    numbers = {run: number for number, run in enumerate(whole.runs)}
    panels = [
        {
            "name": panel.name,
            "ordinary": panel.ordinary and _plain(panel.ordinary),
            "lines": [
                {"run": numbers[line.run], "thinning": thinning, **_line(line)}
                for line, thinning in zip(panel.lines, panel.thinning, strict=True)
            ],
        }
        for panel in whole.panels
    ]
    runs = [{"label": label, "colour": colour} for label, colour in whole.runs.values()]
    data = {"panels": panels, "runs": runs, "note": whole.note, "symbols": SYMBOLS}
    return embedding.html(_VIEW, data, fallback, key)


def _line(line: Series) -> dict[str, object]:
    mean, low, high = _plain(line.mean), _plain(line.low), _plain(line.high)
    return {
        "gaps": [b - a for a, b in zip([0, *line.steps], line.steps, strict=False)],  # they repeat
        "mean": mean,
        "band": None if low == high else [low, high],
        "per": line.steps_per_point,
        "events": [vars(each) for each in line.events],
    }


def _plain(values: Iterable[float]) -> list[float | str]:
    """Rounded numbers. JSON has no NaN or infinity, so those are JavaScript's words for them."""
    return [float(f"{v:.6g}") if math.isfinite(v) else json.dumps(v) for v in values]

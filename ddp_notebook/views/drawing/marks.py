"""The description of a chart. Coordinates are in the data's own units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

BLUE, GREEN, ORANGE, GREY = "#2f81d6", "#10a372", "#e8830c", "#808080"  # for light and dark pages
RED = "#e5484d"
Point = tuple[float, float]


@dataclass(frozen=True)
class Mark:
    """A shape or a text. A box has two opposite corners, and a text has one point.

    A rule is a dashed line from the top of the chart to its bottom, at its point's x. A symbol
    is one character in the mark's colour.
    """

    kind: Literal[
        "box", "area", "hatched", "line", "dots", "rule", "symbol", "start", "middle", "end"
    ]
    points: Sequence[Point]
    colour: str = ""  # the default is that of the page's text
    text: str = ""  # inside a box, or for the last three kinds, aligned so at the point
    tooltip: str = ""
    attributes: Mapping[str, object] = field(default_factory=dict)  # in SVG, for CSS and scripts
    labels: Sequence[Sequence[str]] = ()  # for each line of a box's text, its forms, longest first
    priority: int | None = None  # a text that has one gives way to those with lower numbers
    opacity: float = 0.45  # of a box


@dataclass(frozen=True)
class Chart:
    """Marks on a pair of axes. One without `x_ticks` is a diagram, and shows no axes."""

    marks: Sequence[Mark]
    x: Point  # the values at the left and at the right
    y: Point  # at the top and at the bottom
    size: Point  # in pixels
    margins: tuple[int, int, int, int]  # left, top, right and bottom
    title: str = ""
    x_ticks: Mapping[float, str] = field(default_factory=dict)
    y_ticks: Mapping[float, str] = field(default_factory=dict)
    unit: str = ""  # of x, if y's ticks are the names of rows
    legend: Mapping[str, str] = field(default_factory=dict)  # colours by name, for an image
    grid: bool = False  # y's ticks are values, and have lines across the chart

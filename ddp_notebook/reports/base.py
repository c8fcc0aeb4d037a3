"""The base classes of the reports."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.views.controls.embedded import as_widget
from ddp_notebook.views.drawing.marks import Chart
from ddp_notebook.views.frontend import enable_figures
from ddp_notebook.views.tables import Part, as_html, as_page, as_text

if TYPE_CHECKING:
    from ipywidgets import Widget
    from matplotlib.figure import Figure


class Report(ABC):
    """A result that shows as text in a terminal, and as HTML in a notebook."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The report as plain data, as in `json.dumps(report.to_dict())`. NaN and inf are None."""

    def widget(self) -> "Widget":
        """The report for a layout of your own, as in `ipywidgets.Tab([report.widget()])`."""
        return as_widget({"text/plain": repr(self), "text/html": self._repr_html_()})

    @abstractmethod
    def _parts(self) -> list[Part]: ...

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._parts())


class ChartReport(Report):
    """A report with a picture."""

    @abstractmethod
    def _charts(self) -> tuple[Sequence[Chart], str, str]:
        """The picture's panels, its title and its caption."""

    def plot(self) -> "Figure":
        """The picture as a matplotlib figure, as in `report.plot().savefig("report.png")`."""
        from ddp_notebook.views.drawing.figures import figure  # late: matplotlib is slow to load

        enable_figures()
        return figure(*self._charts())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a page that needs no network to `path`, as in `report.save("report.html")`.

        It raises ValueError unless the name ends in .html.
        """
        if Path(path).suffix.lower() not in (".html", ".htm"):
            raise ArgumentError(
                f"save writes a page, so {os.fspath(path)!r} must end in .html. "
                "For an image, use .plot().savefig(path)."
            )
        Path(path).write_text(self._page(), encoding="utf-8")

    def _page(self) -> str:
        return as_page(type(self).__name__, self._repr_html_())

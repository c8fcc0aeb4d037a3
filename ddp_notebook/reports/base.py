"""What every report can do."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.views.tables import Part, as_html, as_text


class Report(ABC):
    """Has a text form, an HTML form and `to_dict()`."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The report as plain JSON data."""

    @abstractmethod
    def _parts(self) -> list[Part]: ...

    def __repr__(self) -> str:
        return as_text(self._parts())

    def _repr_html_(self) -> str:
        return as_html(self._parts())


def page_path(path: str | os.PathLike[str]) -> Path:
    """Where `save` may write a page."""
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise ArgumentError(
            f"save writes a page, so {os.fspath(path)!r} must end in .html. "
            "For an image, use .plot().savefig(path)."
        )
    return Path(path)

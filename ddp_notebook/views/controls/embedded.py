"""Puts a view into a widget."""

from typing import Any


def as_widget(bundle: dict[str, str]) -> Any:
    """An `ipywidgets.Output` that shows this. Unlike in `ipywidgets.HTML`, scripts run there."""
    import ipywidgets  # late: it is slow to load

    output = {"output_type": "display_data", "data": bundle, "metadata": {}}
    # A view takes the width that it is given, and an HBox would give it none.
    return ipywidgets.Output(outputs=(output,), layout={"width": "100%", "min_width": "0"})

"""The exception for a cell that failed on the ranks."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ddp_notebook.logs import contained
from ddp_notebook.records.verdicts import Verdict
from ddp_notebook.views.controls.embedded import as_widget
from ddp_notebook.views.frontend import prompt_number
from ddp_notebook.views.output.areas import OutputArea, RunningArea
from ddp_notebook.views.verdict import card
from ddp_notebook.views.verdict.text import verdict_text

if TYPE_CHECKING:
    from ipywidgets import Widget


class RankError(Exception):
    """The error when a cell fails on the ranks. Its text says where, why, and what was repaired.

    Attributes:
        kind: "raised", "deadlock", "died", "timeout" or "nonfinite".
        culprits: The ranks at fault, as a sorted list.
        results: After `Cluster.map`, its results, with an exception for each item that failed.

    Example:
        >>> try: cluster.run("1 / rank")
        ... except RankError as error: print(error.kind, error.culprits)
        raised [0]
    """

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict_text(verdict))
        self.kind = verdict.kind
        self.culprits = list(verdict.culprits)
        self.results: list[Any] = []
        self._verdict = verdict
        self._can_debug = False
        self._offer: Callable[[Verdict, OutputArea], None] | None = None  # adds its buttons
        self._shown: tuple[int | None, list[str]] | None = None  # at which prompt, and as what

    def widget(self) -> "Widget":
        """The error's card, for a layout of your own, as in `ipywidgets.Tab([error.widget()])`."""
        return as_widget(card.bundle(self._verdict, can_debug=self._can_debug))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._verdict,)

    def _render_traceback_(self) -> list[str]:
        """IPython calls this for an error that nothing has caught, and again for its history."""
        if not (self._shown and self._shown[0] == prompt_number()):
            self._shown = prompt_number(), self._show_in(RunningArea())
        return self._shown[1]

    def _show_in(self, area: OutputArea) -> list[str]:
        """Show the card where a person may see it. Returns what the error output must still say."""
        text = str(self)
        if area.is_notebook and not area.is_headless:
            with contained("draw the error's card"):
                bundle = card.bundle(self._verdict, can_debug=self._can_debug)
                area.publish(bundle, card.METADATA, None, update=False)
                text = self._verdict.headline
                if self._offer:
                    self._offer(self._verdict, area)
        return [f"\x1b[31mRankError\x1b[0m: {text}"]

"""Buttons, each with the line that it runs, above their output and a box for input."""

import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import ipywidgets as widgets

from ddp_notebook import logs
from ddp_notebook.records.errors import Refusal
from ddp_notebook.views.controls import slot
from ddp_notebook.views.output.areas import Bundle, HasCard, OutputArea, redirected
from ddp_notebook.views.output.screen import without_colour

_POLL_SECONDS = 0.5
_KEPT_CHARS = 32_000
_CODE = "font:13px/1.4 var(--jp-code-font-family,monospace);white-space:pre-wrap;margin:0;"
_CODE += "overflow-wrap:anywhere;background:none;color:inherit"


@dataclass(frozen=True)
class Action:
    """What a click does. `run` returns the text to show, and `line` is what a user would type."""

    line: str
    run: Callable[[], str]


@dataclass(frozen=True)
class Control:
    """A button. With several `actions`, a menu chooses one by its label."""

    name: str
    actions: Mapping[str, Action]
    chosen: int = 0


class Panel(OutputArea):
    """Controls in a slot. It is also the area for the output of what they run.

    An action runs on a thread, since the kernel must stay free to hear what is typed.
    """

    is_notebook = False

    def __init__(self, controls: Sequence[Control], place: slot.Slot) -> None:
        self._slot, self._line, self._text = place, "", ""  # the last line that ran, and its output
        self._busy = threading.Lock()
        self._typed = queue.SimpleQueue[str]()
        self._input_ended = threading.Event()
        self._buttons: list[Any] = []
        self._output = widgets.HTML(layout={"display": "none"})
        self._box = widgets.Text(
            placeholder="Type here and press Enter. In pdb: p x, up, down, q",
            continuous_update=False,
            layout={"display": "none", "width": "auto"},
        )
        self._box.observe(self._take_typed, "value")
        self._root = widgets.VBox([*map(self._row, controls), self._output, self._box])

    def show_while(self, is_current: Callable[[], bool]) -> None:
        """Show the controls until this is false, and then leave only their output."""

        def watch() -> None:
            while is_current():
                time.sleep(_POLL_SECONDS)
            self.end_input()
            self._busy.acquire()  # for good, so that a late click does nothing
            self._slot.leave(f"{self._line}\n{self._text}".strip())
            slot.close(self._root)

        self._slot.show(self._root)
        threading.Thread(target=watch, name="controls", daemon=True).start()

    def end_input(self) -> None:
        """Give the running action the end of its input, which closes a debugger."""
        self._input_ended.set()

    def publish(
        self, data: Bundle, metadata: Bundle, display_id: str | None, *, update: bool
    ) -> None:
        if not update:  # an update is of some cell's display
            self.say(data.get("text/plain", ""))

    def write(self, text: str, *, stderr: bool = False) -> None:
        self._text = (self._text + without_colour(text))[-_KEPT_CHARS:]
        # A reversed column stays scrolled to its end.
        style = "max-height:24em;overflow:auto;display:flex;flex-direction:column-reverse"
        self._output.value = f'<div style="{style}">{_code(self._text.rstrip())}</div>'
        self._output.layout.display = None

    def read(self, prompt: str, *, secret: bool) -> str:
        if secret:
            raise NotImplementedError
        self.write(prompt)
        self._box.layout.display = None
        while not self._input_ended.is_set():
            try:
                line = self._typed.get(timeout=0.1)
            except queue.Empty:
                continue
            self.say(line)
            return line
        self.say("")
        raise EOFError

    def _row(self, control: Control) -> Any:
        labels, line = list(control.actions), widgets.HTML(layout={"flex": "1 1 16em"})
        button = widgets.Button(description=control.name, layout={"width": "auto"})
        choice = widgets.Dropdown(options=labels, index=control.chosen, layout={"width": "auto"})
        if len(labels) == 1:
            choice.layout.display = "none"

        def show_choice(_: object = None) -> None:
            line.value = _code(control.actions[choice.value].line)

        show_choice()
        choice.observe(show_choice, "value")
        button.on_click(lambda _: self._start(control.actions[choice.value]))
        self._buttons.append(button)
        line.layout.margin = "2px 8px"
        row = {"flex_flow": "row wrap", "align_items": "center"}
        return widgets.HBox([button, choice, line], layout=row)

    def _take_typed(self, change: Any) -> None:
        if change.new:
            self._typed.put(change.new)
            self._box.value = ""

    def _start(self, action: Action) -> None:
        if self._busy.acquire(blocking=False):
            self._input_ended.clear()
            self._typed = queue.SimpleQueue()
            threading.Thread(target=self._run, args=[action], name="control", daemon=True).start()

    def _run(self, action: Action) -> None:
        redirected.set(self)
        try:
            self._disable(True)
            self._line, self._text = action.line, ""
            self.write("")
            self.say(action.run() or "Done.")
        except BaseException as error:  # the ranks' Interrupt is a KeyboardInterrupt
            if isinstance(error, Refusal):
                self.say(str(error))
            elif isinstance(error, KeyboardInterrupt | HasCard):
                self.show_error(error)
            else:
                self.say(logs.describe(error))
        finally:
            self._box.layout.display = "none"
            self._busy.release()
            self._disable(False)

    def _disable(self, disabled: bool) -> None:
        for button in self._buttons:
            button.disabled = disabled


def _code(text: str) -> str:
    return f'<pre class="tex2jax_ignore mathjax_ignore" style="{_CODE}">{escape(text)}</pre>'

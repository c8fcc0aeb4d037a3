"""Shows the ranks' output while it grows, in a notebook, a headless run or a terminal."""

import itertools
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping

from ddp_notebook.logs import contained
from ddp_notebook.views.output.areas import OutputArea
from ddp_notebook.views.output.merge import blocks, merge
from ddp_notebook.views.output.screen import Item, Line, Piece, Rich, Screen, left_out

STATUS_CHARS = "ddp_notebook_status_chars"  # in a text's metadata: how much of its end is a status
_FRAME_SECONDS = 0.1
_LIVE_CHARS = 32_000  # of text in one frame, over all ranks
_FINAL_CHARS = 800_000
_BURST_BYTES = 500_000  # what a cell may send at the full frame rate
_BYTES_PER_SECOND = 10_000  # and after that
_MESSAGE_BYTES = 300  # what a message costs besides its content
_LONGEST_PAUSE_SECONDS = 30
_PIPED_STATUS_SECONDS = 30
_HOLD_SECONDS = 1.0  # how long a line waits for the other ranks to print it too
_REDRAWN_LINES = 64  # how far up a program may move the cursor


def presenter_for(screens: Mapping[int, Screen], area: OutputArea) -> "Presenter":
    if screens and area.is_notebook and area.is_headless:
        return HeadlessPresenter(screens, area)
    return (NotebookPresenter if area.is_notebook else TerminalPresenter)(screens, area)


class Presenter(ABC):
    """A drawer of the ranks' output and of a passing status, at a bounded frame rate."""

    def __init__(self, screens: Mapping[int, Screen], area: OutputArea) -> None:
        self.screens, self._area = screens, area
        self.stale = False
        self._status = ""
        self._partial = False
        self._waiting_since: float | None = None
        # A quick cell is drawn once, at its end.
        self._next_frame = time.monotonic() + (_FRAME_SECONDS if screens else 0)

    def refresh(self, status: str = "") -> None:
        """Draw a frame, if there is something new and it is time for one."""
        is_due = time.monotonic() >= self._next_frame and not self._area.is_behind
        if (self.stale or status != self._status) and is_due:
            self.stale, self._status, self._partial = False, status, True
            self._next_frame = time.monotonic() + _FRAME_SECONDS
            with contained("draw the output", "%ddp logs has it."):
                self._draw(final=False)

    def draw_now(self, status: str) -> None:
        self._next_frame = 0
        self.refresh(status)

    def finish(self, last_word: str = "") -> None:
        """Draw the final frame, with `last_word` where the status was."""
        if self.stale or self._partial or last_word:
            self.stale, self._status, self._partial = False, last_word, False
            with contained("draw the output", "%ddp logs has it."):
                self._draw(final=True)

    @abstractmethod
    def _draw(self, *, final: bool) -> None: ...

    def _settled(self, ready: Mapping[int, list[Item]]) -> bool:
        """Whether all ranks have printed as many lines, or have had the time to."""
        if not any(ready.values()):
            return False
        self._waiting_since = self._waiting_since or time.monotonic()
        if min(map(len, ready.values())) == max(map(len, ready.values())):
            return True
        self.stale = True  # look again even if nothing more arrives
        return time.monotonic() - self._waiting_since > _HOLD_SECONDS

    def _blocks(self, outputs: Mapping[int, list[Piece]]) -> list[Piece]:
        return blocks(merge(outputs), len(outputs)) if outputs else []


class NotebookPresenter(Presenter):
    """The presenter for a notebook. It keeps a display for each block, and updates it.

    Text goes out as ``text/plain``, so no front end reads it as HTML.
    """

    def __init__(self, screens: Mapping[int, Screen], area: OutputArea) -> None:
        super().__init__(screens, area)
        self._slots: list[tuple[str, str | bytes]] = []  # display id, and what it holds
        self._allowance = float(_BURST_BYTES)
        self._last_frame = time.monotonic()
        self._ended = False

    def _draw(self, *, final: bool) -> None:
        now = time.monotonic()
        earned = (now - self._last_frame) * _BYTES_PER_SECOND
        self._allowance, self._last_frame = min(_BURST_BYTES, self._allowance + earned), now

        self._ended |= final  # a later cell may still update one of our displays
        share = (_FINAL_CHARS if self._ended else _LIVE_CHARS) // (len(self.screens) or 1)
        head = share // (2 if self._ended else 4)
        pieces = self._blocks({r: s.excerpt(head, share - head) for r, s in self.screens.items()})
        if self._status:
            last = [pieces.pop()] if pieces and isinstance(pieces[-1], str) else []
            pieces.append("\n\n".join(map(str, [*last, self._status])))
        for index in range(max(len(pieces), len(self._slots))):
            has_status = bool(self._status) and not final and index == len(pieces) - 1
            self._fill(index, pieces[index] if index < len(pieces) else "", has_status=has_status)
        if self._allowance < 0:
            pause = min(-self._allowance / _BYTES_PER_SECOND, _LONGEST_PAUSE_SECONDS)
            self._allowance = -pause * _BYTES_PER_SECOND
            self._next_frame = now + pause

    def _fill(self, index: int, piece: Piece, *, has_status: bool) -> None:
        content = piece if isinstance(piece, str) else piece.key
        update = index < len(self._slots)
        if update and self._slots[index][1] == content:
            return
        display_id = self._slots[index][0] if update else uuid.uuid4().hex
        self._slots[index : index + 1] = [(display_id, content)]
        if isinstance(piece, str):
            data, metadata = (
                {"text/plain": piece},
                {STATUS_CHARS: len(self._status)} if has_status else {},
            )
            self._allowance -= len(piece.encode(errors="replace"))
        else:
            data, metadata = piece.data, piece.metadata
            self._allowance -= piece.size if piece.shown else 0
            piece.shown = True
        self._allowance -= _MESSAGE_BYTES
        self._area.publish(data, metadata, display_id, update=update)


class HeadlessPresenter(NotebookPresenter):
    """The presenter for a runner such as papermill, which logs new outputs and no updates.

    Each whole line is written once, as a stream. Displays, bars and the status are updated.
    """

    def __init__(self, screens: Mapping[int, Screen], area: OutputArea) -> None:
        super().__init__(screens, area)
        self._backlogs = {rank: screen.follow() for rank, screen in screens.items()}
        self._passing = NotebookPresenter({}, area)
        self._closed_bars: dict[Item, str] = {}  # as the last frame saw them
        self._written = {rank: deque[tuple[Line, str]](maxlen=_REDRAWN_LINES) for rank in screens}

    def _draw(self, *, final: bool) -> None:
        waiting = {rank: list(each.items) for rank, each in self._backlogs.items()}
        ready = waiting if final else self._ready(waiting)
        if final or self._settled(ready):
            self._write(ready, final=final)
        for index, piece in enumerate(self._displays()):
            self._fill(index, piece, has_status=False)
        if final:
            self._passing.finish(self._status)
        else:
            bars = {r: _pieces([i for i in own if _is_open_bar(i)]) for r, own in waiting.items()}
            passing = [*map(str, self._blocks(bars)), self._status]
            self._passing.draw_now("\n\n".join(filter(None, passing)))

    def _ready(self, waiting: Mapping[int, list[Item]]) -> dict[int, list[Item]]:
        """The displays and whole lines. A bar waits a frame, since an inner bar closes it too."""
        lines = (item for items in waiting.values() for item in items if isinstance(item, Line))
        bars: dict[Item, str] = {line: line.text for line in lines if line.redrawn and line.closed}
        new = {line for line, text in bars.items() if self._closed_bars.get(line) != text}
        self._closed_bars = bars
        self.stale |= bool(new)
        return {
            rank: [
                item
                for item in itertools.takewhile(lambda each: each not in new, items)
                if isinstance(item, Rich) or item.closed
            ]
            for rank, items in waiting.items()
        }

    def _write(self, ready: Mapping[int, list[Item]], *, final: bool) -> None:
        """Write these items' text, with the displays in their places between it."""
        self._waiting_since = None
        outputs = {rank: self._remove(rank, items, final=final) for rank, items in ready.items()}
        displays = self._displays()
        places = {each.key: n for n, each in enumerate(displays) if isinstance(each, Rich)}
        for is_text, rows in itertools.groupby(merge(outputs), lambda r: isinstance(r.piece, str)):
            if is_text:
                self._area.say(str(blocks(list(rows), len(outputs))[0]))
                continue
            last = max(places.get(row.piece.key, -1) for row in rows)  # type: ignore[union-attr]
            for index in range(last + 1):
                self._fill(index, displays[index], has_status=False)

    def _remove(self, rank: int, items: list[Item], *, final: bool) -> list[Piece]:
        """Take items out of a rank's backlog. At the end, add the lines that were redrawn since."""
        backlog, written, taken = self._backlogs[rank], self._written[rank], set(items)
        pieces: list[Piece] = [left_out(backlog.missed)] if backlog.missed else []
        backlog.items = deque((i for i in backlog.items if i not in taken), backlog.items.maxlen)
        backlog.missed = 0
        if final:
            pieces += _pieces([line for line, text in written if line.text != text])
            written.clear()
        written.extend((item, item.text) for item in items if isinstance(item, Line))
        for item in items:
            pieces += [item] if isinstance(item, Rich) and _is_display(item) else item.pieces()
        return pieces

    def _displays(self) -> list[Piece]:
        """What each slot should hold: the displays that have left the backlog, and their labels."""
        outputs: dict[int, list[Piece]] = {}
        for rank, screen in self.screens.items():
            waiting = set(self._backlogs[rank].items)
            outputs[rank] = [d for d in screen.displays() if _is_display(d) and d not in waiting]
        pieces = self._blocks(outputs)
        return pieces + [""] * (len(self._slots) - len(pieces))


class TerminalPresenter(Presenter):
    """The presenter for a terminal. It prints settled lines, and on a tty redraws the rest."""

    def __init__(self, screens: Mapping[int, Screen], area: OutputArea) -> None:
        super().__init__(screens, area)
        self._passing_lines = 0
        self._status_printed = -math.inf
        self._printed = dict.fromkeys(screens, 0)
        for item in (item for screen in screens.values() for item in screen.items()):
            item.shown = False  # `wait` prints them again

    def _draw(self, *, final: bool) -> None:
        fresh = {r: [i for i in s.items() if not i.shown] for r, s in self.screens.items()}
        ready = {r: [i for i in items if final or _whole(i)] for r, items in fresh.items()}
        text = self._erase() + (self._take(ready) if final or self._settled(ready) else "")
        if final:
            text += f"{self._status}\n" if self._status else ""
        elif self._area.rows:
            rest = {r: [i for i in items if not i.shown] for r, items in fresh.items()}
            text += self._passing(self._text({r: _pieces(items) for r, items in rest.items()}))
        elif self._status_is_due():
            text += f"{self._status}\n"
        if text:
            self._area.write(text)

    def _status_is_due(self) -> bool:
        """Whether to print the status. A file or a pipe keeps each one, so it gets few."""
        due = bool(self._status) and time.monotonic() - self._status_printed > _PIPED_STATUS_SECONDS
        self._status_printed = time.monotonic() if due else self._status_printed
        return due

    def _take(self, ready: Mapping[int, list[Item]]) -> str:
        self._waiting_since = None
        outputs = {}
        for rank, items in ready.items():
            screen = self.screens[rank]
            outputs[rank] = _pieces(items)
            for item in items:
                item.shown = True
            self._printed[rank] += len(items)
            # Lines that came and went between two frames.
            missed = screen.dropped + sum(i.shown for i in screen.items()) - self._printed[rank]
            if missed > 0:
                self._printed[rank] += missed
                position = max(0, len(outputs[rank]) - screen.tail_length)
                outputs[rank].insert(position, left_out(missed))
        return self._text(outputs)

    def _text(self, outputs: Mapping[int, list[Piece]]) -> str:
        return "".join(
            f"{block if isinstance(block, str) else block.data.get('text/plain', '<display>')}\n"
            for block in self._blocks(outputs)
        )

    def _erase(self) -> str:
        lines, self._passing_lines = self._passing_lines, 0
        return f"\x1b[{lines}F\x1b[J" if lines else ""

    def _passing(self, text: str) -> str:
        lines = (text + self._status).splitlines()[2 - self._area.rows :]
        self._passing_lines = len(lines)
        # With wrapping off each line takes one row, so that it can be erased again.
        return "\x1b[?7l" + "".join(f"{line}\n" for line in lines) + "\x1b[?7h" if lines else ""


def _whole(item: Item) -> bool:
    return item.display_id is None if isinstance(item, Rich) else item.closed


def _pieces(items: list[Item]) -> list[Piece]:
    return [piece for item in items for piece in item.pieces()]


def _is_open_bar(item: Item) -> bool:
    return isinstance(item, Line) and item.redrawn and not item.closed


def _is_display(rich: Rich) -> bool:
    """Whether it is more than text, or may be updated."""
    return bool(rich.display_id or set(rich.data) - {"text/plain"})

"""Keeps one rank's output as a terminal would show it, in bounded memory."""

import hashlib
import json
import re
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook.records.messages import STDERR_BEGIN, STDERR_END, Clear, Display, Output, Text
from ddp_notebook.views.words import count

KEPT_LINES = 1000  # at the head, and again at the tail
LINE_CHARS = 20_000
_BACKLOG_LINES = 100_000
_DISPLAY_WEIGHT = 10  # a rich display counts as this many lines

_ESCAPE = r"\x1b\[[0-9;?]*[A-Za-z]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)"
_CONTROL = re.compile(rf"([\r\n\x08{STDERR_BEGIN}{STDERR_END}]|{_ESCAPE})")
_UNFINISHED_ESCAPE = re.compile(r"\x1b(\[[0-9;?]{0,30})?\Z")
_NOT_COLOUR = re.compile(rf"(?!\x1b\[[0-9;]*m)(?:{_ESCAPE})")


@dataclass(slots=True, eq=False)
class Line:
    """A line of text. Progress bars go on changing theirs."""

    text: str = ""
    cut: int = 0  # characters taken out of the middle
    closed: bool = False
    redrawn: bool = False
    shown: bool = False

    def pieces(self) -> list[str]:
        """The line, unless it is what a cleared bar left behind."""
        if self.redrawn and not self.text.strip():
            return []
        text = self.text.rstrip(" ") if self.redrawn else self.text
        if self.cut:
            half = LINE_CHARS // 2
            text = f"{text[:half]} … {count(self.cut, 'character')} left out … {text[half:]}"
        return [f"{text}\x1b[0m" if "\x1b" in text else text]


@dataclass(slots=True, eq=False)
class Rich:
    """A rich output, such as an image. Those with the same content have the same key."""

    data: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    display_id: str | None = None
    key: bytes = b""
    size: int = 0
    shown: bool = False

    def fill(self, display: Display) -> None:
        self.data, self.metadata = display.data, display.metadata
        content = repr((self.data, self.metadata)).encode(errors="replace")
        self.key, self.size = hashlib.sha1(content).digest(), len(content)

    def pieces(self) -> list["Piece"]:
        """Itself, or lines if it is only text, so that it merges and is cut like text."""
        if set(self.data) - {"text/plain"}:
            return [self]
        lines = str(self.data.get("text/plain", "")).splitlines()
        return [piece for text in lines for piece in _line_of(text).pieces()]


Item = Line | Rich
Piece = str | Rich


def _line_of(text: str) -> Line:
    line = Line()
    _extend(line, text)
    return line


def _extend(line: Line, text: str) -> None:
    line.text += text
    if (extra := len(line.text) - LINE_CHARS) > 0:
        line.cut += extra
        line.text = line.text[: LINE_CHARS // 2] + line.text[-LINE_CHARS // 2 :]


@dataclass
class _Cursor:
    """A stream's place on a screen. Each has its own, so a print never lands inside a bar."""

    rows: deque[Line | None] = field(default_factory=lambda: deque([None], maxlen=64))
    up: int = 0
    at_start: bool = False


@dataclass(eq=False)
class Backlog:
    """A screen's items that one reader has yet to take, even those that the screen has dropped."""

    items: deque[Item]
    missed: int = 0  # of the oldest, once it was full

    def add(self, item: Item) -> None:
        self.missed += len(self.items) == self.items.maxlen
        self.items.append(item)


class Screen:
    """The head and the tail of what one rank has shown in one cell."""

    def __init__(self) -> None:
        self._carry = ""
        self._on_stderr = False
        self._backlogs = weakref.WeakSet[Backlog]()
        self._cursors = (_Cursor(), _Cursor())
        self._clear()

    def _clear(self) -> None:
        self._close_lines()
        self._head: list[Item] = []
        self._tail: deque[Item] = deque()
        self._head_weight = self._tail_weight = 0
        self.dropped = 0
        self.clears_next = False

    def _close_lines(self) -> None:
        for cursor in self._cursors:
            for line in filter(None, cursor.rows):
                line.closed = True
        self._cursors = (_Cursor(), _Cursor())

    def follow(self) -> Backlog:
        """A backlog that has the items so far, and gets each later one."""
        gap = [Line(left_out(self.dropped), closed=True)] if self.dropped else []
        backlog = Backlog(deque([*self._head, *gap, *self._tail], _BACKLOG_LINES))
        self._backlogs.add(backlog)
        return backlog

    def items(self) -> list[Item]:
        return [*self._head, *self._tail]

    @property
    def tail_length(self) -> int:
        """How many of the items come after the dropped ones."""
        return len(self._tail)

    def displays(self) -> list[Rich]:
        return [item for item in self.items() if isinstance(item, Rich)]

    def write(self, output: Output) -> None:
        if isinstance(output, Clear):
            self.clears_next = True
            if not output.wait:
                self._clear()
            return
        if self.clears_next:
            self._clear()
        if isinstance(output, Text):
            self._write_text(output.text)
            return
        rich = Rich(display_id=output.display_id)
        rich.fill(output)
        self._append(rich)
        if (line := self._cursors[0].rows[-1]) and not line.redrawn:
            self._newline(self._cursors[0])  # later text belongs below the display

    def add_line(self, text: str) -> None:
        """Add a whole line of our own. What the rank writes later begins below it."""
        self._close_lines()
        self._carry, self._on_stderr = "", False
        self._append(Line(text, closed=True))

    def update(self, display: Display) -> bool:
        """Replace the content of the displays with this id. Returns whether there were any."""
        targets = [rich for rich in self.displays() if rich.display_id == display.display_id]
        for rich in targets:
            rich.fill(display)
        return bool(targets)

    def excerpt(self, head_chars: int, tail_chars: int) -> list[Piece]:
        """As much of the head and the tail as fits, with a line that says what is left out."""
        head = [piece for item in self._head for piece in item.pieces()]
        tail = [piece for item in self._tail for piece in item.pieces()]
        if self.dropped:
            first, last = _fitting(head, head_chars), _fitting(reversed(tail), tail_chars)
        else:
            first = _fitting(head + tail, head_chars)
            last = _fitting(reversed((head + tail)[len(first) :]), tail_chars)
        missing = self.dropped + len(head) + len(tail) - len(first) - len(last)
        return [*first, *([left_out(missing)] if missing else []), *reversed(last)]

    def _append(self, item: Item) -> None:
        for backlog in self._backlogs:
            backlog.add(item)
        weight = _weight(item)
        if self._head_weight < KEPT_LINES:
            self._head.append(item)
            self._head_weight += weight
            return
        self._tail.append(item)
        self._tail_weight += weight
        while self._tail_weight > KEPT_LINES:
            self._tail_weight -= _weight(self._tail.popleft())
            self.dropped += 1

    def _write_text(self, text: str) -> None:
        text, self._carry = self._carry + text, ""
        if unfinished := _UNFINISHED_ESCAPE.search(text[-40:]):
            self._carry = unfinished.group()
            text = text[: -len(self._carry)]
        for token in _CONTROL.split(text):
            cursor = self._cursors[self._on_stderr]
            if token == "\n":
                self._newline(cursor)
            elif token == "\r":
                cursor.at_start = True
            elif token in (STDERR_BEGIN, STDERR_END):
                self._on_stderr = token == STDERR_BEGIN
            elif token == "\x08":
                line = self._line(cursor)
                line.text = line.text[:-1]
            elif token.startswith("\x1b") and _NOT_COLOUR.fullmatch(token):
                self._move(cursor, token)
            elif token:
                self._put(cursor, token)

    def _line(self, cursor: _Cursor) -> Line:
        line = cursor.rows[-1 - cursor.up]
        if line is None:
            line = cursor.rows[-1 - cursor.up] = Line()
            self._append(line)
        return line

    def _put(self, cursor: _Cursor, text: str) -> None:
        line = self._line(cursor)
        if cursor.at_start:
            line.text, line.cut, line.redrawn, line.shown = "", 0, True, False
            cursor.at_start = False
        _extend(line, text)

    def _newline(self, cursor: _Cursor) -> None:
        self._line(cursor).closed = True
        cursor.at_start = cursor.up > 0
        if cursor.up:
            cursor.up -= 1
        else:
            cursor.rows.append(None)

    def _move(self, cursor: _Cursor, escape: str) -> None:
        argument, command = escape[2:-1], escape[-1]
        if command == "A":
            steps = int(argument[:4]) if argument.isdecimal() else 1
            cursor.up = min(cursor.up + steps, len(cursor.rows) - 1)
            cursor.at_start = True
            self._line(cursor).closed = False  # an outer bar, which will be drawn again
        elif command == "K" and (cursor.at_start or argument == "2"):
            cursor.at_start = True
            self._put(cursor, "")


def left_out(lines: int) -> str:
    return f"… {count(lines, 'line')} left out; %ddp logs has them …"


def settled_text(text: str) -> str:
    """Text with each redrawn line in its last state, and no cursor movements."""
    lines = _NOT_COLOUR.sub("", text).split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def without_colour(text: str) -> str:
    return re.sub(_ESCAPE, "", text)


def _weight(item: Item) -> int:
    return _DISPLAY_WEIGHT if isinstance(item, Rich) and set(item.data) != {"text/plain"} else 1


def _fitting(pieces: Iterable[Piece], budget: int) -> list[Piece]:
    kept: list[Piece] = []
    for piece in pieces:
        # Count what the front end receives: JSON, with a label before each line.
        cost = len(json.dumps(piece)) + 12 if isinstance(piece, str) else 0
        budget -= cost
        if budget < 0 and (kept or cost > 2 * LINE_CHARS):
            break
        kept.append(piece)
    return kept

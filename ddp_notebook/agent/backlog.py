"""A kept rank's messages, which its nanny stores until a notebook has saved them."""

import contextlib
import sqlite3

from ddp_notebook import channel
from ddp_notebook.records.messages import Display, Numbered, Received, Text, WidgetMessage

OUTPUT_BYTES = 64 << 20  # of text and displays; beyond that, the oldest are dropped
_LEFT_OUT = "\n… output from while no notebook was attached is left out …\n"


class Backlog:
    """A queue in a temporary file. Replies and logged values are never dropped from it.

    The notebook takes messages only in order, and says once a second how far it is. If it does not
    move on, or is a new notebook, the sending starts again from there.
    """

    def __init__(self) -> None:
        self._table = sqlite3.connect("", isolation_level=None)
        self._table.execute("PRAGMA journal_mode = OFF")
        self._table.execute("CREATE TABLE m (number INTEGER PRIMARY KEY, weight, pickled)")
        self._count = self._sent = self._stalls = self._output_bytes = 0
        self._received = Received(0, 0)

    def append(self, pickled: bytes) -> None:
        kinds = (Text, Display, WidgetMessage)
        is_output = not channel.is_reply(pickled) and isinstance(channel.decode([pickled]), kinds)
        weight = len(pickled) * is_output
        if self._output_bytes + weight > OUTPUT_BYTES:
            self._drop_output()
        self._count += 1
        row = self._count, weight, pickled
        try:
            self._table.execute("INSERT INTO m VALUES (?, ?, ?)", row)
        except sqlite3.OperationalError:  # the disk is full, and what is dropped makes room
            with contextlib.suppress(sqlite3.OperationalError):
                self._drop_output()
                self._table.execute("INSERT INTO m VALUES (?, ?, ?)", row)
        self._output_bytes += weight

    def peek(self) -> Numbered | None:
        """The next message to send. Call `note_sent` once it is."""
        query = "SELECT number, pickled FROM m WHERE number > ? ORDER BY number LIMIT 1"
        row = self._table.execute(query, [self._sent]).fetchone()
        return Numbered(row[0], self._sent, row[1]) if row else None

    def note_sent(self, message: Numbered) -> None:
        self._sent = message.number

    def acknowledge(self, received: Received) -> None:
        is_new = received.notebook != self._received.notebook
        stalled = received.number == self._received.number < self._sent and not is_new
        self._stalls = self._stalls + 1 if stalled else 0
        # Less and less often, since a slow link may still be carrying a large message.
        is_due = self._stalls > 1 and self._stalls.bit_count() == 1
        if is_new or is_due or received.number > self._sent:
            self._sent = received.number
        self._received = received
        self._delete("number <= ?", received.saved)

    def _drop_output(self) -> None:
        """Replace the older half of the output with a line that says so."""
        last, dropped = 0, 0
        for last, weight in self._table.execute("SELECT number, weight FROM m WHERE weight"):  # noqa: B007
            if (dropped := dropped + weight) >= self._output_bytes / 2:
                break
        self._delete("weight AND number <= ?", last)
        if last:
            line = channel.dumps(Text(_LEFT_OUT))
            self._table.execute("INSERT INTO m VALUES (?, ?, ?)", (last, len(line), line))
            self._output_bytes += len(line)

    def _delete(self, condition: str, number: int) -> None:
        query = f"SELECT total(weight) FROM m WHERE {condition}"
        self._output_bytes -= int(self._table.execute(query, [number]).fetchone()[0])
        self._table.execute(f"DELETE FROM m WHERE {condition}", [number])

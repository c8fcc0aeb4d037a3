"""Hands a journal on to the next kernel, as JSON parts of which only the changed ones are sent."""

import secrets
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

from ddp_notebook.protocol import codec
from ddp_notebook.records.journal import Entry, Journal, LocalCell, Step

_Record = TypeVar("_Record", Step, Entry)
_OWN = ("_clock", "_cell_id", "_source", "_pushes")


class JournalParts:
    """The parts that the coordinator has. Steps share their kernel's history, which has a key."""

    def __init__(self) -> None:
        self._sent: dict[str, Any] = {}
        self._histories: dict[int, tuple[str, object]] = {}  # by id: its key, and itself

    def tell_again(self) -> None:
        self._sent = dict.fromkeys(self._sent)

    def changes(self, journal: Journal) -> dict[str, str | None]:
        """The parts that are new or have changed since the last call. None removes one."""
        before, self._sent = self._sent, self._parts(journal)
        changed = {k: codec.dumps(part) for k, part in self._sent.items() if before.get(k) != part}
        return dict.fromkeys(before.keys() - self._sent.keys()) | changed

    def restore(self, texts: Mapping[str, str]) -> Journal:
        """The journal that an earlier kernel has left."""
        journal, parts = Journal(), {key: codec.loads(text) for key, text in texts.items()}
        self._sent = dict(parts)
        histories: dict[str, list[LocalCell]] = defaultdict(list)
        for key in sorted(key for key in parts if key.startswith("local ")):
            histories[key.split()[1]].append(parts[key])
        self._histories |= {id(cells): (key, cells) for key, cells in histories.items()}
        steps = {
            int(key.split()[1]): _made(Step, part | {"history": histories.get(part["history"], ())})
            for key, part in parts.items()
            if key.startswith("step ")
        }
        entries = {
            key: _made(Entry, part | {"steps": [steps[number] for number in part["steps"]]})
            for key, part in parts.items()
            if key.startswith("entry")
        }
        if own := parts.get("journal"):
            vars(journal).update(
                {name: own[name] for name in _OWN}, _earlier=entries.pop("entry", None)
            )
            vars(journal)["_entries"] = {k.removeprefix("entry "): e for k, e in entries.items()}
            journal.pushed, journal.running = own["pushed"], steps.get(0)
            journal.runs = [steps[number] for number in own["runs"]]
        return journal

    def _parts(self, journal: Journal) -> dict[str, Any]:
        private = vars(journal)
        entries = {f"entry {key}": entry for key, entry in private["_entries"].items()}
        entries |= {"entry": private["_earlier"]} if private["_earlier"] else {}
        own = {"pushed": dict(journal.pushed), "runs": [step.number for step in journal.runs]}
        parts: dict[str, Any] = {"journal": own | {name: private[name] for name in _OWN}}
        steps = [*journal.runs, *filter(None, [journal.running])]  # the latter has the number 0
        for key, entry in entries.items():
            parts[key] = vars(entry) | {"steps": [step.number for step in entry.steps]}
            steps += entry.steps
        for history in {id(step.history): step.history for step in steps if step.history}.values():
            key, _ = self._histories.setdefault(id(history), (secrets.token_hex(4), history))
            parts |= {f"local {key} {position:09}": cell for position, cell in enumerate(history)}
        for step in steps:
            key = self._histories[id(step.history)][0] if step.history else ""
            parts[f"step {step.number}"] = vars(step) | {"history": key}
        return parts


def _made(kind: type[_Record], values: Mapping[str, Any]) -> _Record:
    return kind(**{each.name: values[each.name] for each in fields(kind) if each.name in values})

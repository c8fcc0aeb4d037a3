"""Makes a script repeat all the training that is in the notebook's weights, or else stop.

The ranks tell which runs' training each run has built on, and which is in the variables at the end.
A run that the script lacks is added if it can be repeated exactly. Otherwise the script stops.
So are the runs between two trainings of the same weights, since the second may depend on them.
"""

import contextlib
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ddp_notebook.export import python
from ddp_notebook.export.selection import Selection, names
from ddp_notebook.records.effects import RunId
from ddp_notebook.records.journal import Entry, Step

_AFRESH = (
    "Build the model again in the notebook, run the cells that train it, and export again. Or "
    "accept other weights"
)
_ADDED = (
    "the weights have this run's training, so it is kept{}. For a script without it, delete this "
    "part."
)
_BETWEEN = "it ran between two trainings of the same weights, so it is kept here."


def complete(chosen: Selection, runs: Sequence[Step]) -> list[str]:
    """Add the runs that the chosen cells lack. Returns why the script must stop, if it must."""
    by_id = {run: step for step in runs if step.effects for run in step.effects.trained_as}
    needed, built_on = _needed(chosen.entries, runs, by_id)
    _spread(chosen.entries, runs)
    written, stops = set(_places(chosen.entries)), []
    trainings = {by_id[run].number: by_id[run] for run in needed if run in by_id}
    constant = _constant_cells(chosen.entries, runs) if trainings else set()
    between = [s for s in _between(trainings, by_id, runs) if s.cell in chosen.cells - constant]
    kept = written | trainings.keys() | {step.number for step in between}
    lost = [step for step in runs if step.number not in kept and step.ending == "finished"]
    for run in sorted(needed):
        step = by_id.get(run)
        if step is None:
            stops.append(f"{run.label} trained in a run that is no cell's, such as Cluster.run")
        elif step.number in written:
            if step.ending == "interrupted" and run in built_on:
                stops.append(f"{step.label} was interrupted as it trained, and training went on")
        elif why := _add(chosen, step, constant, lost):
            stops.append(f"{step.label} {why}")
        else:
            written.add(step.number)
    numbers = sorted(trainings)
    for step in between:
        after = bisect(numbers, step.number)
        _add_between(chosen.entries, step, numbers[after - 1], numbers[after])
    lack = "so this script would not compute the notebook's weights"
    return [f"{why}, {lack}. {_AFRESH}" for why in dict.fromkeys(stops)]


def _places(entries: Sequence[Entry]) -> dict[int, int]:
    """The position of each run that the script has, or has an edited text of, by its number."""
    return {
        step.number or entry.last_run: n
        for n, entry in enumerate(entries)
        for step in entry.steps
        if step.ending != "raised" or not step.number
    }


def _spread(entries: list[Entry], runs: Sequence[Step]) -> None:
    """Without ids, cells with one text have one entry. Give each of its places one of its runs."""
    finished, seen = defaultdict[str, list[Step]](list), set[int]()
    for step in runs:
        if step.ending == "finished":
            finished[step.cell].append(step)
    for n, entry in reversed(list(enumerate(entries))):
        own = entry.steps[0]
        spare = [step for step in finished[own.cell] if step.number not in seen]
        if own.number in seen and spare:
            own = spare[-1]
            entries[n] = replace(entry, steps=[own], last_run=own.number)
        seen.add(own.number)


def _constant_cells(entries: Sequence[Entry], runs: Sequence[Step]) -> set[str]:
    """The cells that have only ever made the same imports and definitions."""
    codes, binders = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    steps = [*runs, *(step for entry in entries for step in entry.steps)]
    for step in {(s.cell, s.code, *s.pushed): s for s in steps if s.ending != "raised"}.values():
        codes[step.cell].add("push()" if step.pushed or step.wrapped else step.code)
        for name in names(Entry([step], 0, 0))[0]:
            binders[name].add(step.cell)
    found = set()
    for cell, (code, *others) in codes.items():
        with contextlib.suppress(SyntaxError):
            own = None if others else python.constant_names(python.translate(code).code)
            if code and own is not None and all(binders[name] == {cell} for name in own):
                found.add(cell)
    return found


def _between(
    trainings: dict[int, Step], by_id: dict[RunId, Step], runs: Sequence[Step]
) -> Iterator[Step]:
    """The runs that trained nothing, after one of these trainings and before one that went on."""
    until, end = dict[int, int](), 0
    for number, step in sorted(trainings.items()):
        earlier = step.effects.builds_on if step.effects else ()
        until |= {by_id[run].number: number for run in earlier if run in by_id}
    for step in runs:
        end = max(end, until.get(step.number, 0))
        other = step.paused_for or step.replaced_only or (step.effects and step.effects.trained_as)
        if step.number < end and step.ending == "finished" and not other:
            yield step


def _add_between(entries: list[Entry], step: Step, before: int, after: int) -> None:
    """Put a run between the trainings with these numbers, unless the script has it there."""
    places = _places(entries)
    first, last = places.get(before, len(entries)), places.get(after, -1)
    if first >= last or first <= places.get(step.number, -1) <= last:
        return
    inside = range(first + 1, last)
    for n in inside:
        own = entries[n].steps
        if [(s.cell, s.code) for s in own] == [(step.cell, step.code)] and own[0].number > after:
            entries[n] = replace(entries[n], steps=[step], last_run=step.number)
            return  # the notebook has it here, and it has run again since
    for n, entry in enumerate(entries):
        if entry.steps[0].cell == step.cell and entry.runs > 1 and step.number not in places:
            entries[n] = replace(entry, runs=entry.runs - 1)
    place = next((n for n in inside if entries[n].last_run > step.number), last)
    entries.insert(place, Entry([replace(step)], step.number, step.number, notes=(_BETWEEN,)))


def _needed(
    entries: Sequence[Entry], runs: Sequence[Step], by_id: dict[RunId, Step]
) -> tuple[set[RunId], set[RunId]]:
    """The runs whose training the script's results depend on, and of those the ones continued."""
    queue, latest = list(_held(entries, runs)), -1
    for entry in entries:
        if entry.last_run > latest:  # else a cell above it has run since, and may have started over
            latest = entry.last_run
            queue += (run for s in entry.steps if s.effects for run in s.effects.trained_as)
    needed, built_on = set[RunId](), set[RunId]()
    for run in queue:  # it grows
        if run not in needed and (step := by_id.get(run)) and step.effects:
            built_on |= step.effects.builds_on
            queue += step.effects.builds_on
        needed.add(run)
    return needed, built_on


def _held(entries: Sequence[Entry], runs: Sequence[Step]) -> Iterator[RunId]:
    """The runs that last trained the weights in the variables that the script has."""
    rebuilt = set[str]()
    for step in reversed([step for step in runs if not step.paused_for]):
        if step.effects:
            if held := [(name, run) for name, run in step.effects.held if name not in rebuilt]:
                used = {name for entry in entries for each in names(entry) for name in each}
                yield from (run for name, run in held if name in used)
            return
        if step.ending == "finished":  # it is still running, so only its text tells
            binds, needs = names(Entry([step], 0, 0))
            rebuilt |= binds - needs


def _add(chosen: Selection, step: Step, constant: set[str], lost: Sequence[Step]) -> str:
    """Put a run among the cells, where it ran. Returns why not, if it cannot be.

    The `constant` cells may be anywhere before it. The script will not have the `lost` runs.
    """
    code, part = step.code, ""
    if step.ending != "finished":
        finished = step.effects and step.effects.statements
        if not (code := python.first_statements(code, finished) if finished else ""):
            ending = "raised" if step.ending == "raised" else "was interrupted"
            return f"{ending} as it trained"
        part = ", up to the statement at which it stopped"
    if step.cell not in chosen.cells:
        return "trained, and is no longer among the cells"
    entries = chosen.entries
    ran = [n for n, entry in enumerate(entries) if entry.last_run > 0]
    own = max((n for n in ran if entries[n].steps[0].cell == step.cell), default=None)
    later = [n for n in ran if entries[n].last_run > step.number]
    later = [n for n in later if entries[n].steps[0].cell not in constant]
    place = later[0] if later else max(ran, default=-1) + 1
    lacking = {each.cell for each in lost if each.number < step.number}
    for entry in entries[place:own]:
        first = entry.steps[0]
        is_there = first.cell in constant or (
            first.code and first.cell not in lacking and entry.last_run > step.number
        )
        if 0 < entry.first_run < step.number and first.cell != step.cell and not is_there:
            return f"trained before another cell ran again as {entry.label}"
    if own is not None and step.ending == "finished":
        entries[own] = replace(entries[own], runs=entries[own].runs - 1)
    kept = replace(step, code=code, ending="finished")
    entries.insert(place, Entry([kept], step.number, step.number, notes=(_ADDED.format(part),)))
    if step.label in (raised := chosen.left_out.get("they raised", [])):
        raised.remove(step.label)
    return ""

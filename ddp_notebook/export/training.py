"""Makes a script repeat all the training that is in the notebook's weights, or else stop.

The ranks tell which runs' training each run has built on, and which is in the variables at the end.
A run that the script lacks is added if it can be repeated exactly. Otherwise the script stops.
"""

from collections import Counter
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


def complete(chosen: Selection, runs: Sequence[Step]) -> list[str]:
    """Add the runs that the chosen cells lack. Returns why the script must stop, if it must."""
    by_id = {run: step for step in runs if step.effects for run in step.effects.trained_as}
    written = _written(chosen.entries, runs)
    needed, built_on = _needed(chosen.entries, runs, by_id)
    stops = []
    for run in sorted(needed):
        step = by_id.get(run)
        if step is None:
            stops.append(f"{run.label} trained in a run that is no cell's, such as Cluster.run")
        elif step.number in written:
            if step.ending == "interrupted" and run in built_on:
                stops.append(f"{step.label} was interrupted as it trained, and training went on")
        elif why := _add(chosen, step):
            stops.append(f"{step.label} {why}")
        else:
            written.add(step.number)
    lack = "so this script would not compute the notebook's weights"
    return [f"{why}, {lack}. {_AFRESH}" for why in dict.fromkeys(stops)]


def _written(entries: Sequence[Entry], runs: Sequence[Step]) -> set[int]:
    """The numbers of the runs that the script has, or has an edited text of."""
    steps = [step for entry in entries for step in entry.steps if step.ending != "raised"]
    edited = {entry.last_run for entry in entries if not entry.steps[0].number}
    numbers = {step.number for step in steps} | edited
    # Without ids, cells with one text have one entry. Each place stands for one of its runs.
    spare = Counter(step.cell for step in steps)
    spare.subtract({step.number: step.cell for step in steps}.values())
    for step in reversed(runs):
        if spare[step.cell] and step.number not in numbers and step.ending == "finished":
            spare[step.cell] -= 1
            numbers.add(step.number)
    return numbers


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


def _add(chosen: Selection, step: Step) -> str:
    """Put a run among the cells, where it ran. Returns why not, if it cannot be."""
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
    place = next((n for n in ran if entries[n].last_run > step.number), max(ran, default=-1) + 1)
    for entry in entries[place:own]:
        if 0 < entry.first_run < step.number and entry.steps[0].cell != step.cell:
            return f"trained before another cell ran again as {entry.label}"
    if own is not None and step.ending == "finished":
        entries[own] = replace(entries[own], runs=entries[own].runs - 1)
    kept = replace(step, code=code, ending="finished")
    entries.insert(place, Entry([kept], step.number, step.number, notes=(_ADDED.format(part),)))
    if step.label in (raised := chosen.left_out.get("they raised", [])):
        raised.remove(step.label)
    return ""

"""The wording of `sync`'s summary. Each note names some things, says why, and says what to do."""

import re
from collections.abc import Collection, Iterable, Mapping

from ddp_notebook.diagnosis import repair_plan
from ddp_notebook.diagnosis.repair_plan import Ranks
from ddp_notebook.diagnosis.sync_plan import Inventory
from ddp_notebook.records.replicas import WIDGET, ErrorLocal, NotSent, ObjectSummary
from ddp_notebook.views.words import alike, listed, ranks_text, spans

_MOST_NAMES = 40
_MOST_COPIED = 20  # these seldom need any action
_PLAIN_REASONS = {
    r"pickle '_thread\.": "a lock or a thread",
    r"pickle files|pickle '_io\.|pickle '\w*(TextIO|Buffered)": "an open file",
    r"pickle 'generator'": "a generator",
    r"pickle 'socket'|Connection": "a connection",
    r"DataLoaderIter": "a loader's iterator",
}


def summary(copied: list[str], notes: list[str]) -> list[str]:
    """The lines on what was copied, and then each note after an empty line."""
    paragraphs = ["\n".join(copied), *notes]
    return ["\n\n".join(filter(None, paragraphs)) or "There was nothing to copy."]


def synced(names: Collection[str], source: int) -> list[str]:
    return [f"Synced {listed(names, _MOST_NAMES)} from rank {source}."] if names else []


def new_ranks(fresh: Ranks, source: int, others: Iterable[str], offered: Inventory) -> list[str]:
    """What new processes got besides the training state."""
    data = [name for name in others if offered[name].kind != "definition"]
    new = "is a new process" if len(fresh) == 1 else "are new processes"
    return [
        f"{ranks_text(fresh).capitalize()} {new}, with new random seeds. Copied there:",
        *([f"  rank {source}'s values of {listed(data, _MOST_COPIED)}"] if data else []),
        f"  rank {source}'s imports, functions and classes, and its models' buffers",
    ]


def in_part(name: str, paths: Iterable[str]) -> str:
    return f"Of {name}, only this was copied: {listed(paths)}. Each rank keeps the rest of its own."


def per_rank_values(names: Iterable[str], fresh: Ranks, source: int) -> str:
    return _note(
        f"Check on {ranks_text(fresh)}: {listed(names, _MOST_NAMES)}",
        f"These seem to depend on the rank, but now have rank {source}'s values.",
        f"Set the per-rank values again, {_in_cell(fresh)}",
        "Do not make a model or an optimizer again: that would lose its training.",
    )


def refused(not_sent: NotSent, offered: Inventory, fresh: Ranks, source: int) -> list[str]:
    """A note for each kind of variable that could not be sent."""
    who, reasons = ranks_text(fresh), not_sent.refused
    sent = {key for n, each in offered.items() if n not in reasons for key in each.parts.values()}

    def advice(name: str, why: str) -> tuple[str, ...]:
        variable = offered[name]
        is_trained = variable.kind in ("holder", "model") and not sent >= {*variable.parts.values()}
        if why == WIDGET and not is_trained:
            return (
                f"Rank {source}'s widgets still work. Any that {who} had shown no longer do.",
                f"If you need them there, make and display them again, {_in_cell(fresh)}",
            )
        if why.startswith("each rank has its own"):
            return (
                f"The part that {who} had is lost.",
                "Make these again on every rank, and load their values from a checkpoint.",
            )
        if why.startswith("a tensor or a layer"):
            return ("To send it with the rest, track that again without per_rank, and sync again.",)
        if is_trained:
            return (
                "Do not make it again: that would lose its training.",
                f"Assign its model and its optimizer to variables, {_in_cell([source])}",
                "Then sync those by name.",
            )
        return (f"If you need them on {who}, make only these again, {_in_cell(fresh)}",)

    groups = alike({name: advice(name, why) for name, why in reasons.items()})
    return [
        _note("Not copied: " + ", ".join(f"{n} ({_plain(reasons[n])})" for n in names), *lines)
        for lines, names in groups.items()
    ]


def placeholders(paths: Iterable[str], ranks: Ranks) -> str:
    return _note(
        f"Not copied: {listed(paths, _MOST_NAMES)}",
        f"These could not be sent with the rest, so using them on {ranks_text(ranks)} is an error.",
        f"Assign only these again, {_in_cell(ranks)}",
    )


def elsewhere(holders: Mapping[str, int], source: int) -> list[str]:
    """Notes on the variables that the source lacks. Each comes with a rank that has it."""
    return [
        _note(
            f"Not copied: {listed(names, _MOST_NAMES)}",
            f"Rank {rank} has these, and rank {source} does not. To copy one to every rank, run "
            f"%ddp sync NAME --from {rank}",
        )
        for rank, names in alike(holders).items()
    ]


def about_to_be_lost(local: Iterable[ErrorLocal], source: int) -> str:
    """The note on training state that only the last error's frames hold."""
    places = {each.variable: each for each in local}.values()
    names = listed((f"{each.name} in {each.function}()" for each in places), _MOST_NAMES)
    return _note(
        f"About to be lost: {names}",
        "These are local to the function that failed, so the next %%ddp cell frees them.",
        "To keep their training, first make them global variables on every rank:",
        f"  {repair_plan.sync_command((each.variable for each in places), source)}",
        "To avoid this next time, make the model and the optimizer outside the function.",
    )


def unnamed(name: str, lacking: Ranks, source: int) -> str:
    """The note on a model that lives on, though no variable leads to it."""
    if not lacking:
        return f"No variable holds {name}. It is equal on its ranks, until Python frees it."
    return _note(
        f"Not copied: {name}",
        f"No variable holds it on rank {source}. If a class or a module does, you can keep it.",
        f"Assign it and its optimizer to variables, {_in_cell([source])}",
        "Then sync those by name.",
    )


def without_wrapper(name: str) -> str:
    return _note(
        f"Not copied: the DDP wrapper of {name}",
        f"No variable holds it. The weights were copied, so wrap {name} again, on every rank.",
    )


def no_counterpart(name: str, ranks: Ranks, source: int) -> str:
    variable = root(name)
    return _note(
        f"Not synced: {name}",
        f"Nothing on {ranks_text(ranks)} matches it. To replace all of {variable} there, run "
        f"`del {variable}` {_in_cell(ranks)}",
        "Then run:",
        f"  {repair_plan.sync_command([variable], source)}",
    )


def unequal_numbers(values: Iterable[str]) -> str:
    return _note(
        f"Not synced, and unequal: {listed(values)}",
        "A plain number is copied only if you name it, as in %ddp sync NAME --from RANK",
    )


def unequal_copies(parts: Collection[ObjectSummary], source: int) -> str:
    return _note(
        f"Not synced, and unequal: {listed(part.name for part in parts)}",
        "These look like copies of a model's weights. Leave out what differs on purpose, and run:",
        f"  {repair_plan.sync_line(parts, source)}",
        repair_plan.TRACK_ADVICE,
    )


def other_group(name: str, member: int, source: int) -> str:
    return _note(
        f"Not synced: {name}",
        f"Rank {source} is not in its process group. To sync it, run:",
        f"  %ddp sync --from {member}",
    )


def still_missing(names: Iterable[str], ranks: Ranks, source: int) -> str:
    return _note(
        f"Still missing on {ranks_text(ranks)}: {listed(names, _MOST_NAMES)}",
        "To send those too, run:",
        f"  %ddp sync --from {source}",
    )


def root(path: str) -> str:
    """The variable with which a path begins."""
    return path.replace("[", ".").partition(".")[0]


def _note(heading: str, *lines: str) -> str:
    return "\n  ".join([heading, *lines])


def _in_cell(ranks: Iterable[int]) -> str:
    return f"in a cell that begins: %%ddp --ranks {spans(ranks)}"


def _plain(reason: str) -> str:
    """What an error of pickle's is about, in everyday words if it is a usual one."""
    return next((words for key, words in _PLAIN_REASONS.items() if re.search(key, reason)), reason)

"""`%ddp export`: chooses where the cells come from, writes the file and says what is in it."""

import math
import os
import re
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook.cluster.environment_changes import is_followed
from ddp_notebook.config.environment import HASH_SEED
from ddp_notebook.config.placement import CPU_RANKS, VISIBILITY
from ddp_notebook.config.settings import checked
from ddp_notebook.export import script, selection, torchrun, training
from ddp_notebook.export.selection import Selection
from ddp_notebook.export.torchrun import Host
from ddp_notebook.magics import own_notebook
from ddp_notebook.magics.saved_notebook import SavedNotebook
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.journal import Journal
from ddp_notebook.records.launch import Placement, Settings
from ddp_notebook.views.words import count

if TYPE_CHECKING:
    from ddp_notebook.config.planning import Plan

_SETS_VARIABLE = re.compile(r"""(?m)^\s*(?:%env +(\w+)[ =]|os\.environ\[["'](\w+)["']\] *=)""")
_FROM_RUNS = (
    "The cells and their order are from the latest runs, since {why}. A cell that was moved or "
    "removed since may be wrong. To follow the notebook, save it and add --notebook FILE.ipynb."
)


def export(
    shell: InteractiveShell,
    journal: Journal,
    plan: "Plan | None",
    file: str,
    notebook: str | None,
    variables: Sequence[str] = (),
    *,
    force: bool,
    args: Sequence[str] = (),
) -> None:
    """Write the script. `plan` is that of the journal's ranks, or None if none have started.

    `variables` are those of the environment that the ranks have taken from the notebook since.
    The variables in `args` become the script's flags.
    """
    path = Path(os.path.expanduser(file))
    if path.suffix != ".py":
        raise ArgumentError(f"{file!r} must end in .py, as in %ddp export train.py")
    command = ["%ddp", "export", file]
    if args:
        command += ["--args", ",".join(args)]
    if force:
        command.append("--force")
    chosen, saved, origin = _choose(shell, journal, notebook, shlex.join(command))
    stops = training.complete(chosen, journal.runs)
    if not chosen.entries and saved:
        raise ArgumentError(f"{saved.path} has no %%ddp cell that could run. Save it first.")
    if not chosen.entries:
        raise ArgumentError("No %%ddp cell has succeeded since the ranks started. Run them first.")
    if plan:
        settings, placement = plan.settings, plan.placement
        hosts, address = _hosts_of(plan), plan.store_host
    else:
        settings = checked(**(saved.start_flags if saved else {}))
        placement = Placement((settings.device or "cpu",), settings.backend or "", "")
        hosts = _hosts_asked_for(settings)
        address = hosts[0].name.rpartition("@")[2]
    commands = torchrun.commands(str(path), hosts, address, has_flags=bool(args))
    typed = _SETS_VARIABLE.findall("\n".join(cell.source for cell in journal.history))
    inherited = [n for n in map("".join, typed) if n in os.environ and not settings.launcher]
    variables = list(dict.fromkeys([*settings.env, *variables, *filter(is_followed, inherited)]))
    variables = [name for name in variables if name not in HASH_SEED]  # the script sets it
    seed = (plan.nodes[0].env if plan else settings.env).get("PYTHONHASHSEED", "")
    made = script.write(
        chosen.entries,
        commands,
        settings,
        placement,
        variables,
        os.environ,
        hash_seed=seed if seed.isdecimal() else HASH_SEED["PYTHONHASHSEED"],
        runs=journal.runs,
        stops=stops,
        args=args,
    )
    _write(path, made.text, force=force)
    lines = f" {commands[0]}" if len(commands) == 1 else "\n  ".join(["", *commands])
    print(f"Wrote {count(len(chosen.entries), 'cell')} to {file}. Run it with:{lines}")
    if args:
        words = ", ".join(f"--{name}" for name in args)
        print(f"It takes {words} after its name. The defaults are the notebook's values.")
    if variables:  # their values may be secrets
        print(f"Set {', '.join(variables)} for that command too, as for the ranks.")
    print(origin)
    for reason, labels in chosen.left_out.items():
        if labels:
            print(f"Left out, since {reason}: {', '.join(labels)}.")
    if made.flags:
        print("Marked CHECK in the file:", *made.flags, sep="\n  ")
    if made.stops:
        print("The script stops at its start:", *made.stops, sep="\n  ")


def _choose(
    shell: InteractiveShell, journal: Journal, notebook: str | None, command: str
) -> tuple[Selection, SavedNotebook | None, str]:
    """The cells, the notebook if they are from one, and the sentence that says which."""
    entries = journal.entries()
    if notebook is not None:
        saved = SavedNotebook(Path(os.path.expanduser(notebook)), journal.pushed)
        # The user has asked for this file, so no run counts as newer than it.
        return selection.from_notebook(saved.cells, entries, math.inf), saved, _from_file(saved)
    if isinstance(found := own_notebook.find(shell, entries, command), Path):
        try:
            saved = SavedNotebook(found, journal.pushed)
        except ArgumentError:
            found = f"{found.name} cannot be read"
        else:
            chosen = selection.from_notebook(saved.cells, entries, saved.saved_at)
            return chosen, saved, _from_file(saved)
    return selection.from_runs(entries), None, _FROM_RUNS.format(why=found)


def _from_file(saved: SavedNotebook) -> str:
    seconds = max(0, round(time.time() - saved.saved_at))
    age = count(seconds, "second") if seconds < 120 else count(seconds // 60, "minute")
    return (
        f"The cells and their order are from {saved.path.name}, as saved {age} ago. "
        "If you have moved or removed cells since, save it and export again."
    )


def _hosts_of(plan: "Plan") -> list[Host]:
    names = VISIBILITY.get(plan.placement.devices[0].partition(":")[0], ())
    return [
        Host(
            node.name if plan.settings.launcher else "",
            len(node.ranks),
            {name: node.env[name] for name in names if plan.settings.gpus and name in node.env},
        )
        for node in plan.nodes
    ]


def _hosts_asked_for(settings: Settings) -> list[Host]:
    gpus, hosts = settings.gpus or (), settings.hosts or (("", None),)
    variable = VISIBILITY.get(settings.device or "cuda", ("",))[-1]
    visible = {variable: ",".join(map(str, gpus))} if gpus else {}
    default = CPU_RANKS if settings.device == "cpu" and not settings.hosts else "auto"
    each = (settings.n or 0) // len(hosts) or len(gpus) or default
    return [Host(name, n or each, visible) for name, n in hosts]


def _write(path: Path, text: str, *, force: bool) -> None:
    try:
        with path.open("w" if force else "x", encoding="utf-8") as output:
            output.write(text)
    except FileExistsError:
        raise ArgumentError(f"{path} exists. Add --force to overwrite it.") from None
    except OSError as error:
        raise ArgumentError(
            f"Cannot write {path}: {error.strerror}. Choose another path."
        ) from None

"""Writes the chosen cells as a script for torchrun."""

import ast
import builtins
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

from ddp_notebook.export import pauses, python
from ddp_notebook.export.arguments import Arguments
from ddp_notebook.export.pushes import PushWriter
from ddp_notebook.export.redaction import Redactor
from ddp_notebook.export.secret_values import REMOVED
from ddp_notebook.records.journal import Entry, Step
from ddp_notebook.records.launch import DEVICE_VARIABLE, Placement, Settings

_RANK = "torch.distributed.get_rank()"  # cells may have other uses for `rank` and `dist`
_GIVEN = ("rank", "local_rank", "world_size", "device", "torch", "dist", "os", "sys")
_STOPS = python.comment("this script would not compute what the notebook did, so it stops here.")
_BARRIER = "torch.distributed.barrier()"
_ON_CPU = 'os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # or its ranks train alone'
_HASH_SEED = """\
# The notebook's ranks had this hash seed, which orders sets. Python reads it only as it starts.
is_script = __name__ == "__main__" and "IPython" not in sys.modules
if is_script and os.environ.get("PYTHONHASHSEED") != "{0}":
    os.environ["PYTHONHASHSEED"] = "{0}"
    os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
"""
_IN_ORDER = """\
# As on the notebook's ranks, torch.compile(DDP(...)) runs its splits in the program's order.
torch.fx.passes.split_module.split_module = functools.partial(
    torch.fx.passes.split_module.split_module, keep_original_order=True
)
"""
_TRAINER_WITH_DDP = """
# As on the notebook's ranks, a Trainer that has evaluated still trains with DDP.
import ddp_notebook.integrations"""


@dataclass
class Script:
    """An exported script's text, the warnings that are marked in it, and why it stops at once."""

    text: str
    flags: list[str]
    stops: list[str]


@dataclass(eq=False)
class _Section:
    label: str
    code: str = ""
    futures: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    binds: set[str] = field(default_factory=set)
    reads: set[str] = field(default_factory=set)


@dataclass
class _ScriptState:
    """The state that a script has reached by the step that is being written."""

    pushes: PushWriter
    arguments: Arguments
    bound: set[str] = field(default_factory=set)
    epochs: dict[str, int | None] = field(default_factory=dict)  # each loader's next


def write(
    entries: Sequence[Entry],
    commands: Sequence[str],
    settings: Settings,
    placement: Placement,
    variables: Sequence[str] = (),
    environ: Mapping[str, str] = MappingProxyType({}),
    hash_seed: str = "0",
    runs: Sequence[Step] = (),
    stops: Sequence[str] = (),
    args: Sequence[str] = (),
) -> Script:
    """The script of these cells, in this order.

    Its heading has the `commands` that start it, and the names of the `variables` to set. No
    secret of the notebook's `environ` is written. It stops at its start for each of `stops`, and
    for each use of --now among the journal's `runs` that changed what it computes. The variables
    in `args` become its flags, and ArgumentError says why one cannot.
    """
    arguments = Arguments(args, entries, runs, Redactor(environ))
    entries = arguments.entries
    steps = [step for entry in entries for step in entry.steps if step.ending != "raised"]
    past = _ScriptState(PushWriter(set(_GIVEN), steps, arguments), arguments)
    redactor = Redactor(environ)
    sections = [_section(entry, past) for entry in entries]
    stops = [*stops, *pauses.stops(entries, [section.code for section in sections], runs)]
    for section in sections:
        section.code, secrets = redactor.code(section.code)
        section.flags += [
            f"a likely secret is left out. Set {n} to it for the script." for n in secrets
        ]
        section.flags += [
            f"{name} is written as it is. If it is a secret, remove it before you share this."
            for name in redactor.doubts(section.code)
        ]
    for section in sections:
        if (code := redactor.rest(section.code)) != section.code:
            section.flags.append(f"{REMOVED} stands for a likely secret.")
        if python.differ(code, section.code):
            advice = f"Put an expression that reads the secret in place of {REMOVED}"
            code = f"{python.stop(f'{section.label} has a secret in a string. {advice}')}\n{code}"
        section.code, section.flags = code, list(map(redactor.text, section.flags))
    for section in sections[:-1]:
        if not python.only_defines(section.code):
            section.code += f"\n{_BARRIER}  # the next cell waited for every rank"
    opening = _opening(settings, placement, sections, hash_seed, arguments.opening())
    opening += past.pushes.helpers()
    _flag_missing_names(sections, python.names(opening)[0])
    also = f" The ranks also had {', '.join(variables)} set." if variables else ""
    heading = "\n    ".join([f"Exported from a notebook.{also} Run it with:\n", *commands])
    parts = [
        "\n".join(f"# {line}".rstrip() for line in heading.splitlines()),
        "\n".join(dict.fromkeys(line for section in sections for line in section.futures)),
        "\n".join([_STOPS, *map(python.stop, stops)]) if stops else "",
        opening,
        *(
            "\n".join([f"# ---- {s.label} ----", *map(python.comment, s.flags), s.code]).rstrip()
            for s in sections
        ),
        "if torch.distributed.is_initialized():\n    torch.distributed.destroy_process_group()",
    ]
    return Script(
        text="\n\n".join(filter(None, parts)) + "\n",
        flags=[f"{section.label}: {flag}" for section in sections for flag in section.flags],
        stops=[python.stop_message(why) for why in stops],
    )


def _section(entry: Entry, past: _ScriptState) -> _Section:
    section = _Section(entry.label, flags=list(entry.notes))
    if entry.runs > 1:
        section.flags.append(f"it ran {entry.runs} times, and here its last version runs once.")
    steps = [step for step in entry.steps if step.ending != "raised"]
    if len(steps) < len(entry.steps):
        section.flags.append("a part of it raised, and is left out.")
    section.code = "\n".join(filter(None, (_code(step, section, past) for step in steps)))
    try:
        section.binds, section.reads = python.names(section.code)
    except SyntaxError:  # it has been flagged
        section.binds = {"*"}
    section.binds |= {name for step in steps for name in step.pushed}
    return section


def _code(step: Step, section: _Section, past: _ScriptState) -> str:
    if step.ending == "interrupted":
        section.flags.append("it was interrupted, and here it runs to its end.")
    if step.command:
        section.flags.append(f"{step.command} has no equal in a script, and is left out.")
    pushed = past.pushes.of(step)
    section.futures += pushed.futures
    section.flags += pushed.flags
    lines = [*pushed.assignments, *(f"{n} = ddp_notebook.wrap({n})" for n in step.wrapped)]
    try:
        cell = python.translate(step.code)
    except SyntaxError as error:  # an interrupted cell may never have been compiled
        section.flags.append(f"it is not valid Python ({error.msg}), and is left out.")
        return ""
    cell.code = past.arguments.rewrite(cell.code)
    section.futures += cell.futures
    section.flags += cell.flags
    binds = _binds(cell.code) | {name for name, literal in step.pushed.items() if literal}
    before = [pushed.cells, *_epochs(step, binds, past)]
    after = past.pushes.ranks_bind(binds | set(step.wrapped), step)
    past.bound |= binds | step.pushed.keys()
    if not step.rank0_first:
        own = [_on(step.ranks, "\n".join([*lines, cell.code]).strip("\n"))]
    else:
        wait = f"if {_RANK} != 0:\n    {_BARRIER}  # until rank 0 has run this part"
        turns = [wait, _on(step.ranks, cell.code), f"if {_RANK} == 0:\n    {_BARRIER}"]
        own = [_on(step.ranks, "\n".join(lines)), *turns]
    return "\n".join(filter(None, [*before, *own, _on(step.ranks, after)]))


def _binds(code: str) -> set[str]:
    try:
        return python.names(code)[0]
    except SyntaxError:  # it has been flagged
        return set()


def _epochs(step: Step, binds: set[str], past: _ScriptState) -> list[str]:
    """Lines that give a step's loaders the epochs they had, if the script has made other passes."""
    lines = []
    for name, (before, _) in step.epochs.items():
        known = before is not None and name in past.bound and name not in binds
        if known and past.epochs.get(name, 0) != before:
            lines.append(
                f"{name}.set_epoch({before})  # as in the notebook, which made other passes"
            )
    past.epochs = {name: epoch for name, epoch in past.epochs.items() if name not in binds}
    past.epochs |= {name: after for name, (_, after) in step.epochs.items()}
    return lines


def _on(ranks: tuple[int, ...] | None, code: str) -> str:
    if ranks is None or not ast.parse(code).body:
        return code
    test = f"== {ranks[0]}" if len(ranks) == 1 else f"in {ranks}"
    return f"if {_RANK} {test}:\n{python.indent(code)}"


def _flag_missing_names(sections: Sequence[_Section], given: set[str]) -> None:
    if any("*" in section.binds or "import *" in section.code for section in sections):
        return
    known = given.union(vars(builtins), *(section.binds for section in sections))
    known -= {"get_ipython"}
    for section in sections:
        if missing := sorted(section.reads - known):
            section.flags.append(f"nothing in the script defines {', '.join(missing)}.")
            known.update(missing)


def _opening(
    settings: Settings,
    placement: Placement,
    sections: Sequence[_Section],
    hash_seed: str,
    reading_flags: str,
) -> str:
    """The script's first lines, which define what every rank of the notebook starts with."""
    reads = set().union(*(section.reads for section in sections))
    imports = ["import torch", "import torch.distributed as dist"]
    imports += ["import torch.fx.passes.split_module"]
    imports += ["import ddp_notebook"] * ("ddp_notebook" in reads)
    imports += ["from IPython.display import display"] * any(
        "display" in section.reads | section.binds for section in sections
    )
    kind = placement.devices[0].partition(":")[0]
    if settings.device == "cpu":
        device = f'device = torch.device("cpu")\nos.environ["{DEVICE_VARIABLE}"] = "cpu"'
        device += f"  # for wrap\n{_ON_CPU}"
    else:
        kind = "cuda" if kind == "cpu" else kind
        device = (
            f"if torch.{kind}.is_available():\n"
            f'    device = torch.device("{kind}", local_rank % torch.{kind}.device_count())\n'
            f"    torch.{kind}.set_device(device)\n"
            f'else:\n    device = torch.device("cpu")\n    {_ON_CPU}'
        )
    shared = placement.devices[0] != "cpu" and len(set(placement.devices)) < len(placement.devices)
    chosen = settings.backend or shared
    backend = repr(placement.backend) if chosen else "dist.get_default_backend_for_device(device)"
    numbers = (
        f'{n} = int(os.environ["{n.upper()}"])' for n in ("rank", "local_rank", "world_size")
    )
    forming = f"dist.init_process_group({backend})"
    return "\n".join(
        [
            "import functools\nimport os\nimport sys\n",
            _HASH_SEED.format(hash_seed),
            *filter(None, [reading_flags]),
            *imports,
            "",
            _IN_ORDER,
            *numbers,
            device,
            forming,
            *[_TRAINER_WITH_DDP] * _evaluates_a_trainer("\n".join(each.code for each in sections)),
        ]
    )


def _evaluates_a_trainer(code: str) -> bool:
    imports = re.search(r"\b(import|from) (transformers|sentence_transformers|trl)\b", code)
    return bool(imports and "Trainer" in code and re.search(r"\.(evaluate|predict)\(", code))

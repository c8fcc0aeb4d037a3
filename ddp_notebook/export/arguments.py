"""Turns the variables of `%ddp export --args` into a script's flags, or says why one cannot be.

A flag takes the place of the one plain value that the cells assign. A pushed value that the
notebook made from it is made again with the notebook's cells, even if it has a literal.
"""

import ast
import inspect
import keyword
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from ddp_notebook.export import command_line, file_flow, plain_values, python
from ddp_notebook.export.history import History
from ddp_notebook.export.local_cells import Part, parts
from ddp_notebook.export.plain_values import Assignment, bound
from ddp_notebook.export.redaction import Redactor
from ddp_notebook.export.runtime import sampled_checksum
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.records.journal import Entry, Step
from ddp_notebook.views.words import listed

_ONCE = "Assign it one plain value in one place, give any other value its own name, and run again."
_ANY_VARIABLE = re.compile(r"(?<![\w.])(?:(globals|locals|vars)\(\)|(eval|exec)\()")


@dataclass(frozen=True)
class _Source:
    """A cell that binds a flag's name."""

    label: str
    code: str
    on_ranks: bool


class Arguments:
    """A script's flags. `entries` are its cells, with the pushes that follow a flag made again.

    Raises ArgumentError if a name cannot be a flag.
    """

    def __init__(
        self,
        names: Sequence[str],
        entries: Sequence[Entry],
        runs: Sequence[Step],
        redactor: Redactor,
    ) -> None:
        self.defaults: dict[str, Any] = {}
        self.following: set[str] = set()  # the pushed names that depend on a flag
        self.entries, self._variable = entries, "script_flags"
        if not names:
            return
        steps = {id(s): s for entry in entries for s in entry.steps if s.ending != "raised"}
        self._sources: dict[str, list[_Source]] = {name: [] for name in names}
        for name in names:
            _refuse_unfit(name, [*runs, *steps.values()])
        for step in steps.values():
            for name in bound(code := _translated(step.code)) & self._sources.keys():
                self._sources[name].append(_Source(step.label, code, on_ranks=True))
        remade = {key: self._with_pushes_remade(step) for key, step in steps.items()}
        self.entries = [replace(e, steps=[remade.get(id(s), s) for s in e.steps]) for e in entries]
        for name in names:
            self.defaults[name] = self._default(name, list(steps.values()), redactor)
        _refuse_file_flow(names, list(steps.values()))
        histories = {id(step.history): step.history for step in steps.values()}.values()
        texts = [*(s.code for s in steps.values()), *(c.source for h in histories for c in h)]
        while any(self._variable in text for text in texts):
            self._variable += "_"

    @property
    def unchanged(self) -> str:
        """The script's test of whether all flags have the notebook's values."""
        return f"{self._variable}.are_defaults"

    def opening(self) -> str:
        """The code that reads the flags."""
        if not self.defaults:
            return ""
        defaults = "".join(f"    {name}={value!r},\n" for name, value in self.defaults.items())
        reading = f"{self._variable} = read_script_flags(\n{defaults})\n"
        return (
            f"import typing\n\n\n{inspect.getsource(command_line.read_script_flags)}\n\n{reading}"
        )

    def rewrite(self, code: str) -> str:
        """The code with a flag in place of each plain value that it assigns to a flag's name."""
        changes = []
        for name, default in self.defaults.items():
            flag = f"{self._variable}.values[{name!r}]"
            flag += "[:]" if isinstance(default, list) else ""  # a cell may change it in place
            found = plain_values.assignments(code, name)
            changes += [(each.node, flag) for each in found if each.node]
        return python.with_replacements(code, changes) if changes else code

    def _with_pushes_remade(self, step: Step) -> Step:
        """The step without the literals that follow a flag. It notes the cells that bind one."""
        remade = replace(step, pushed=dict(step.pushed), checksums=dict(step.checksums))
        for name, literal in step.pushed.items():
            alone = replace(step, pushed={name: None})
            history = History(step.history, [alone])
            origin = history.pushes[id(alone)].origins.get(name)
            why = history.pushes[id(alone)].unknown.get(name)
            if name in self._sources:
                if not origin or name not in bound(origin.code):
                    _refuse(name, f"it is computed, since {why or 'a function assigns it'}")
                self._note(name, origin)
            if name not in self._sources and (hidden := _hidden_flow(name, origin, step)):
                raise ArgumentError(
                    f"--args: {name} was pushed, and may depend on a flag, since {hidden}. Compute "
                    "it from the variables by name, in a plain assignment. Nothing was written."
                )
            if literal and (name in self._sources or _is_written(name, literal, origin)):
                continue
            if literal and why:
                raise ArgumentError(
                    f"--args: {name} was pushed, and may depend on a flag. The script cannot "
                    f"compute it again, since {why}. Assign it a plain value, or compute it in "
                    "a %%ddp cell. Nothing was written."
                )
            for flag in self._sources:
                for part in history.binders(flag):
                    self._note(flag, part)
                    self.following.add(name)
                    remade.pushed[name] = None
            if literal and remade.pushed[name] is None:
                remade.checksums[name] = sampled_checksum(ast.literal_eval(literal))
        return remade

    def _note(self, name: str, part: Part) -> None:
        source = _Source(part.label, part.code, on_ranks=False)
        # A cell with --local is among the ranks' cells already.
        is_known = part.on_ranks and any(each.code == part.code for each in self._sources[name])
        if not is_known and source not in self._sources[name]:
            self._sources[name].append(source)

    def _default(self, name: str, steps: list[Step], redactor: Redactor) -> Any:
        sources = self._sources[name]
        if not sources:
            known = listed(_candidates(steps), 12)
            advice = f"These have plain values: {known}." if known else "Push it, or assign it."
            _refuse(name, "no cell of the script assigns it, and no push needs it", advice)
        values = {repr(value): value for value in (_value(name, source) for source in sources)}
        # The notebook's own cell may have run again, and has another label each time.
        if len(values) > 1 or (len(sources) > 1 and any(each.on_ranks for each in sources)):
            _refuse(name, f"it is assigned more than once, in {listed(s.label for s in sources)}")
        [(text, value)] = values.items()
        line = f"{name} = {text}"
        if redactor.code(line)[1] or redactor.doubts(line) or redactor.rest(line) != line:
            advice = "Leave it out of --args, and read it from an environment variable."
            _refuse(name, "it looks like a secret, which --help and ps would show", advice)
        for step in steps:
            if step.pushed.get(name) not in (None, text):
                why = f"{step.label} pushed another value than {sources[0].label} assigns"
                _refuse(name, why)
        return value


def _value(name: str, source: _Source) -> Any:
    found = plain_values.assignments(source.code, name) or [Assignment("is assigned by a function")]
    if unfit := next((each.unfit for each in found if each.unfit), ""):
        _refuse(name, f"in {source.label} it {unfit}")
    if len(found) > 1:
        _refuse(name, f"it is assigned more than once, in {source.label}")
    return found[0].value


def _refuse_unfit(name: str, steps: Sequence[Step]) -> None:
    if not name.isidentifier() or keyword.iskeyword(name) or name == "help":
        _refuse(name, "a flag cannot have that name", "Name a variable, as in --args lr,epochs.")
    for step in steps:
        if not (paused := step.paused_for):
            continue
        changes = step.effects and step.effects.changes
        changed = changes.rebound | changes.in_place if changes else bound(_translated(paused.code))
        if name in changed or name in paused.pushed:
            advice = "Run the notebook again without that, or leave it out of --args."
            _refuse(name, f"{step.label} changed it with --now", advice)


def _refuse_file_flow(flags: Sequence[str], steps: Sequence[Step]) -> None:
    """Refuse a flag that reaches the script through a file which the script does not write."""

    def makers(step: Step, names: Iterable[str]) -> list[file_flow.Code]:
        alone = replace(step, pushed=dict.fromkeys(names))
        history = History(step.history, [alone])
        return [file_flow.Code((p := history.parts[n]).label, p.code) for n in history.taken]

    pushes = [step for step in steps if step.pushed]
    cells = max((step.history for step in pushes), key=len, default=())
    local = [file_flow.Code(part.label, part.code) for cell in cells for part in parts(cell)]
    on_ranks = [file_flow.Code(step.label, _translated(step.code)) for step in steps]
    remade = [code for step in pushes for code in makers(step, step.pushed)]
    fixed = [code for s in pushes for code in makers(s, filter(s.pushed.get, s.pushed))]
    found = file_flow.find(flags, local, remade + on_ranks)
    if found := found or file_flow.find(flags, on_ranks, fixed):
        raise ArgumentError(
            f"--args: {found}, so the script would read the notebook's value there. Pass the "
            "value in a variable, and not in a file. Nothing was written."
        )


def _refuse(name: str, why: str, advice: str = _ONCE) -> NoReturn:
    raise ArgumentError(f"--args {name}: {why}. {advice} Nothing was written.")


def _is_written(name: str, literal: str, origin: Part | None) -> bool:
    """Whether a pushed value stands in its cell as it is, and so depends on nothing."""
    found = plain_values.assignments(origin.code, name) if origin else []
    is_fixed = len(found) == 1 and not found[0].unfit and not isinstance(found[0].value, list)
    return is_fixed and repr(found[0].value) == literal


def _hidden_flow(name: str, origin: Part | None, step: Step) -> str:
    """How a pushed value may depend on variables that its cell does not name, or nothing."""
    if origin and (call := _ANY_VARIABLE.search(origin.code)):
        return f"{origin.label} calls {call[1] or call[2]}"
    declaration = re.compile(rf"\bglobal [\w, ]*\b{re.escape(name)}\b")
    cells = (cell.label for cell in step.history if declaration.search(cell.source))
    return next((f"a function in {label} assigns it" for label in cells), "")


def _candidates(steps: list[Step]) -> Iterator[str]:
    for step in steps:
        yield from (name for name, literal in step.pushed.items() if literal)
        for name in sorted(bound(code := _translated(step.code))):
            if not any(each.unfit for each in plain_values.assignments(code, name)):
                yield name


def _translated(cell: str) -> str:
    try:
        return python.translate(cell).code
    except SyntaxError:  # the script marks it
        return ""

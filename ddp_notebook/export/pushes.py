"""Writes what stands for a push in a script: a literal, or the cells that made the value."""

import ast
import inspect
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ddp_notebook.export import python, runtime
from ddp_notebook.export.arguments import Arguments
from ddp_notebook.export.history import History, Push
from ddp_notebook.export.local_cells import Part
from ddp_notebook.records.journal import Step

_HEADING = """\
# These make the values that the notebook pushed.
import contextlib
import typing
"""


@dataclass
class PushCode:
    """The script's code for one step's pushes, with its warnings for the reader."""

    cells: str = ""  # for every rank to run
    assignments: list[str] = field(default_factory=list)  # for the step's ranks
    futures: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)


class _Process:
    """One notebook process, whose cells the script runs once each, in the order that they ran."""

    def __init__(self, name: str, steps: Sequence[Step]) -> None:
        self.name = name  # of the script's `NotebookProcess`
        self.history = History(steps[0].history, steps)
        self.steps = deque(sorted(steps, key=lambda step: step.place))  # that it has yet to reach
        self.position = 0  # of the next part


class PushWriter:
    """The writer of a script's code for pushes. It knows which cells the script has already run."""

    def __init__(self, given: set[str], steps: Sequence[Step], arguments: Arguments) -> None:
        """`steps` are all those that `of` will be asked about, and may repeat."""
        self._ranks_own, self._arguments = set(given), arguments
        self._steps = {id(step): step for step in steps if None in step.pushed.values()}
        self._numbers = {key: number for number, key in enumerate(self._steps, 1)}
        self._uses_left = defaultdict[int, int](int)
        sharing = defaultdict[int, list[Step]](list)
        for step in steps:
            self._uses_left[id(step)] += 1
        for step in self._steps.values():
            sharing[id(step.history)].append(step)
        self._processes = {
            key: _Process(f"the_notebook_{n}".removesuffix("_1"), own)
            for n, (key, own) in enumerate(sharing.items(), 1)
        }
        self._used: dict[str, _Process] = {}
        # The globals that pushed functions took from the notebook, with each pushed name's check.
        self._captured = defaultdict[str, dict[str, str]](dict)
        self._captures: dict[str, list[str]] = {}

    def helpers(self) -> str:
        """The definitions that the code so far needs."""
        if not self._used:
            return ""
        sources = (
            inspect.getsource(runtime.sampled_checksum),
            inspect.getsource(runtime.NotebookProcess),
        )
        made = []
        for name, process in self._used.items():
            seeds = ", ".join(f"{k}={seed}" for k, seed in process.history.seeds.items())
            made.append(f"{name} = NotebookProcess({seeds})")
        return "\n\n" + "\n\n".join([_HEADING, *sources, "\n".join(made)])

    def ranks_bind(self, names: set[str], step: Step) -> str:
        """Note that a step's own code binds these names. Returns the checks to put after it."""
        self._ranks_own |= names
        self._release(names - step.pushed.keys())
        return "\n".join(self._checks(names))

    def of(self, step: Step) -> PushCode:
        code, touched = PushCode(), set[str]()
        self._release(set(step.pushed))
        for name, literal in step.pushed.items():
            if literal:
                code.assignments.append(self._arguments.rewrite(f"{name} = {literal}"))
            if literal and name not in self._arguments.defaults:
                code.flags.append(f"{name} was pushed from the notebook, with this value.")
        if id(step) in self._steps:
            process = self._processes[id(step.history)]
            touched = self._advance(process, step, code)
            self._receive(process, step, code)
            touched |= self._capture(process, step)
        self._ranks_own |= step.pushed.keys()
        code.assignments += self._checks(touched | step.pushed.keys())
        return code

    def _advance(self, process: _Process, step: Step, code: PushCode) -> set[str]:
        """Write the notebook's cells up to this step's push. Returns the names that they use."""
        history, lines, binds, reads = process.history, list[str](), set[str](), set[str]()
        labels: dict[str, None] = {}
        while process.steps and process.steps[0].place <= step.place:
            reached = process.steps.popleft()
            push = history.pushes[id(reached)]
            for n in range(process.position, push.position):
                part = history.parts[n]
                if n in history.omitted:
                    code.flags.append(
                        f"{part.label} may have changed a pushed value. What a script cannot run "
                        "of it is left out."
                    )
                whole = n in history.taken
                own = self._code(part) if whole else ""
                imports = (line for line in history.imports.get(n, ()) if line not in own)
                if text := "\n".join([*imports, own]).strip("\n"):
                    lines.append(f"# From {part.label}, which ran in the notebook.\n{text}")
                    binds |= part.binds if whole else python.names(text)[0]
                    code.futures += part.futures
                if whole:
                    reads |= part.reads
                    labels[part.label] = None
                    code.flags += [f"in {part.label}, {flag}" for flag in part.flags]
            process.position = push.position
            lines += self._send(process, reached, push)
        if labels:
            code.flags.append(f"every rank runs the notebook's {', '.join(labels)} here.")
        if lines:
            self._used[process.name] = process
            shared = ", ".join(map(repr, sorted(binds & self._ranks_own)))
            code.cells = f"with {process.name}.cells({shared}):\n" + python.indent("\n".join(lines))
        return binds | reads

    def _code(self, part: Part) -> str:
        """A part's code. A class that the ranks have from the same cell is not defined twice."""
        classes = (node for node in ast.parse(part.code).body if isinstance(node, ast.ClassDef))
        own = [(node, "") for node in classes if part.on_ranks and node.name in self._ranks_own]
        return self._arguments.rewrite(python.with_replacements(part.code, own)).strip("\n")

    def _send(self, process: _Process, step: Step, push: Push) -> Iterator[str]:
        for name in (name for name in push.names if name in step.checksums):
            yield self._guarded(name, f"{process.name}.check({name!r}, {step.checksums[name]})")
        if push.names:
            values = ", ".join(push.names)
            values = f"{process.name}.copy(({values}))" if push.shared else values
            yield f"{process.name}.pushed[{self._numbers[id(step)]}] = {values}"

    def _guarded(self, name: str, check: str) -> str:
        """A check of a pushed value. One that follows a flag is known only for the defaults."""
        follows = name in self._arguments.following
        return f"if {self._arguments.unchanged}:\n    {check}" if follows else check

    def _receive(self, process: _Process, step: Step, code: PushCode) -> None:
        push, number = process.history.pushes[id(step)], self._numbers[id(step)]
        self._uses_left[id(step)] -= 1
        if push.names:
            values = f"{process.name}.pushed.pop({number})"
            if self._uses_left[id(step)]:
                values = f"{process.name}.copy({process.name}.pushed[{number}])"
            code.assignments.append(f"{', '.join(push.names)} = {values}")
        for name in push.names:
            how = "and checks it" if name in step.checksums else "and cannot check it"
            if unread := step.unread.get(name):
                how = f"and cannot check what its {', '.join(sorted(unread))} holds"
            code.flags.append(
                f"{name} was pushed from the notebook. Here every rank makes it with the "
                f"notebook's cells, {how}."
            )
        for name, why in push.unknown.items():
            advice = f"{name} was pushed from the notebook. Define it here, since {why}"
            code.flags.append(f"{advice}. Until then the script stops here.")
            code.assignments.append(python.stop(advice))

    def _capture(self, process: _Process, step: Step) -> set[str]:
        """Note the globals of which pushed functions had copies. A script has only one of each."""
        found = set[str]()
        for name in process.history.pushes[id(step)].names:
            for each in step.definitions.get(name, ()):
                theirs = each.name in self._ranks_own and each.name not in step.pushed
                if theirs or each.state & (self._ranks_own | step.pushed.keys()):
                    continue
                for read, checksum in each.reads.items():
                    check = f"{process.name}.check({read!r}, {checksum}, read_by={each.name!r})"
                    self._captured[read][name] = self._guarded(name, check)
                    self._captures.setdefault(name, []).append(read)
                    found.add(read)
        return found

    def _release(self, names: set[str]) -> None:
        for name in names:
            for read in self._captures.pop(name, ()):
                self._captured[read].pop(name, None)

    def _checks(self, names: set[str]) -> list[str]:
        captured = sorted(names & self._captured.keys())
        return list(dict.fromkeys(c for name in captured for c in self._captured[name].values()))

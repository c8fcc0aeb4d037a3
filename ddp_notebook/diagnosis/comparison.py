"""Compares the samples that the ranks send of their models while a cell trains."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from ddp_notebook.diagnosis.divergence import UNKNOWN_CAUSE, opening
from ddp_notebook.diagnosis.mistakes import trainer_without_ddp
from ddp_notebook.records.messages import ReplicaSample
from ddp_notebook.views.words import alike, count, ranks_text

_LISTED = 3
_WAITING = 4096  # moments that some rank has yet to reach, and after join() never will


@dataclass
class _Divergence:
    parameter: str
    ranks: list[int]
    first: int  # the rank that those differ from
    when: str
    advice: str

    def text(self, name: str) -> str:
        start = opening(name, self.parameter, self.ranks, self.first)
        return f"{start} {self.when} {self.advice}"


class ReplicaComparison:
    """The comparison of one cell's samples. It keeps the first difference of each model."""

    def __init__(self) -> None:
        self._waiting: dict[tuple[str, Hashable], dict[int, ReplicaSample]] = {}
        self._equal_at: dict[str, int] = {}
        self._names: dict[str, tuple[int, str]] = {}  # each with the step at which it was given
        self._found: dict[str, _Divergence] = {}
        self._without_ddp: dict[str, set[int]] = {}  # the ranks, by framework

    def add(self, rank: int, sample: ReplicaSample) -> None:
        key = sample.key
        if sample.without_ddp:
            self._without_ddp.setdefault(key, set()).add(rank)
            return
        # A model that a function returns gets its name only then.
        if rank == min(sample.members) and sample.step >= self._names.get(key, (0, ""))[0]:
            self._names[key] = sample.step, sample.name
        if key in self._found:
            return
        by_rank = self._waiting.setdefault((key, sample.moment), {})
        by_rank[rank] = sample
        if by_rank.keys() >= set(sample.members):
            del self._waiting[key, sample.moment]
            if found := _compare(dict(sorted(by_rank.items())), self._equal_at.get(key, 0)):
                self._found[key] = found
            elif sample.sums:
                self._equal_at[key] = sample.step
        elif len(self._waiting) > _WAITING:
            del self._waiting[next(iter(self._waiting))]

    @property
    def lines(self) -> list[str]:
        """What to show while the cell runs."""
        return self.with_notes([])

    def with_notes(self, notes: Sequence[str]) -> list[str]:
        """The notes of the comparison after the cell, and a line for each model that they lack."""
        merged, others, free = list(notes), list[str](), list(range(len(notes)))
        for key, found in reversed(list(self._found.items())):  # a name is its latest model's
            name = self._names[key][1]
            start = re.compile(rf"The replicas of {re.escape(name)}( #\d+)? have .*?\. ")
            for position in free:
                if match := start.match(notes[position]):
                    rest = notes[position][match.end() :].replace(UNKNOWN_CAUSE, found.advice)
                    merged[position] = f"{match[0]}{found.when} {rest}"
                    free.remove(position)
                    break
            else:
                others.insert(0, found.text(name))
        shown = list(dict.fromkeys(others))[:_LISTED]
        if more := len(others) - len(shown):
            shown.append(f"The same happened to {count(more, 'more model')}.")
        alone = [trainer_without_ddp(k, r) for k, r in self._without_ddp.items() if len(r) > 1]
        return alone + shown + merged


def _compare(samples: Mapping[int, ReplicaSample], equal_at: int) -> _Divergence | None:
    first, own = next(iter(samples.items()))
    for parameter, checksum in own.sums.items():
        if ranks := [r for r, s in samples.items() if s.sums.get(parameter, checksum) != checksum]:
            break
    else:
        return None
    step = max(each.step for each in samples.values())
    when = f"That was first seen after step {step:,}"
    when += f", and not after step {equal_at:,}." if 0 < equal_at < step else "."
    advice = UNKNOWN_CAUSE
    if setting := _unequal_setting(samples):
        when += f" In that step {setting}."
        advice = (
            "Give every rank the same value. If it follows a loss, as under ReduceLROnPlateau, "
            "average that loss with dist.all_reduce first."
        )
    return _Divergence(parameter, ranks, first, when, advice)


def _unequal_setting(samples: Mapping[int, ReplicaSample]) -> str:
    own = samples[min(samples)].settings
    for group, name in own:
        values = {rank: each.settings.get((group, name)) for rank, each in samples.items()}
        ranks = {value: ranks for value, ranks in alike(values).items() if value is not None}
        if len(ranks) > 1:
            what = "the learning rate" if name == "lr" else name
            what += f" of the group with {group}" if len({each for each, _ in own}) > 1 else ""
            each = [f"{value} on {ranks_text(r)}" for value, r in ranks.items()]
            return f"{what} was {' and '.join(each[:_LISTED])}"
    return ""

"""The timeline of one step, with a row for each rank, and the chart of every step's length."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from ddp_notebook.records.profiles import Overlap, Span, StepTrace
from ddp_notebook.views.drawing.marks import BLUE, GREEN, ORANGE, RED, Chart, Mark
from ddp_notebook.views.drawing.svg import image, svg
from ddp_notebook.views.explorer.labels import module_labels
from ddp_notebook.views.interactive import embedding

_COLOURS = {"forward": "#8b95a5", "backward": "#7aa7f0", "split": "#3b82f6"}
_COLOURS |= {"all_reduce": GREEN, "collective": "#b59b3c", "optimizer": "#9b6fd6"}
_KEY = "Above: compute. Below: communication, underlined in orange where no backward hides it. "
_ONE_STEP = "One typical step. The figures above are means. "
_SHARDED_KEY = "Above: compute. Below: communication, underlined in orange where nothing hides it."
_VIEW = embedding.View(
    "timeline",
    ("../interactive/zoom.js", "../interactive/selection.js", "timeline.js"),
    ("../chart/panel.css", "timeline.css"),
)
_LEFT, _WIDTH, _TRACK, _ROW = 56, 940, 17, 64  # pixels
_FEWEST_TICKS = 16


def label(span: Span) -> str:
    if span.name:
        return span.name
    if span.number is None:
        return {"all_reduce": "all-reduce", "split": "compiled backward"}.get(span.kind, span.kind)
    return f"{'split' if span.kind == 'split' else 'bucket'} {span.number}"


def tracks(step: StepTrace) -> list[tuple[Span, int]]:
    """Each span with its track: 0 for compute, and 1 or 2 for collectives, which may overlap."""
    sent, busy_until = {}, {1: step.start, 2: step.start}
    for span in sorted(step.of("all_reduce", "collective"), key=lambda each: each.start):
        track = sent[id(span)] = min(busy_until, key=busy_until.__getitem__)
        busy_until[track] = max(busy_until[track], span.end)
    return [(span, sent.get(id(span), 0)) for span in step.spans]


def chart(
    steps: Mapping[int, StepTrace], offsets: Mapping[int, float], names: Mapping[str, Sequence[str]]
) -> Chart:
    """These steps by rank, with each rank's offset subtracted from its times.

    `names` has the parameters of "bucket 0", "split 0" and so on.
    """
    total = max(step.end - offsets[rank] for rank, step in steps.items()) or 1
    marks, rows, legend = [], dict[float, str](), {}
    for row, (rank, step) in enumerate(steps.items()):
        top, shift = row * _ROW, offsets[rank]
        rows[top + _TRACK / 2] = f"rank {rank}"
        for span, track in tracks(step):
            y = top + track * _TRACK
            corners = [(span.start - shift, y), (span.end - shift, y + _TRACK - 1)]
            legend["FSDP" if span.name else span.kind.replace("_", "-")] = _COLOURS[span.kind]
            covered = span.kind == "backward" and bool(step.of("split"))
            marks.append(_bar(span, corners, names.get(label(span), ()), labelled=not covered))
        for start, end in _exposed(step):
            corners = [(start - shift, top + 3 * _TRACK), (end - shift, top + 3 * _TRACK + 4)]
            marks.append(Mark("box", corners, ORANGE, "", "", {"class": "exposed"}))
    unit = 10.0 ** math.floor(math.log10(total / _FEWEST_TICKS))
    ticks = {unit * n: f"{unit * n:g} ms" for n in range(int(total / unit) + 1)}
    height, legend["exposed"] = len(steps) * _ROW, ORANGE
    frame = (0, total), (0, height), (_WIDTH, height + 18), (_LEFT, 0, 0, 18)
    return Chart(marks, *frame, "", ticks, rows, "ms", legend)


def html(overlap: Overlap, picture: Chart) -> str:
    key = _ONE_STEP + (_SHARDED_KEY if overlap.sharded else _KEY)
    lengths = _lengths(overlap)
    data = {
        "timeline": svg(picture, {"aria-label": key, "role": "group"}),
        "lengths": svg(lengths, {"aria-label": lengths.title}),
        "legend": dict(picture.legend),
        "key": key,
        "layout": overlap.layout,
        "parameters": overlap.parameters,
    }
    fallback = f"{image(picture, key)}<p>{escape(key)}</p>{image(lengths, lengths.title)}"
    return embedding.html(_VIEW, data, fallback)


def _bar(
    span: Span, corners: Sequence[tuple[float, float]], names: Sequence[str], *, labelled: bool
) -> Mark:
    name, modules = label(span), module_labels(names)
    choices = [*(f"{name}: {each}" for each in modules), name]
    choices += [] if span.number is None else [str(span.number)]
    tooltip = f"{name}{f' ({modules[0]})' if modules else ''}: {span.length:.3g} ms"
    link = {} if span.number is None else {"data-link": name}
    labels = [sorted(choices, key=len, reverse=True)] * labelled
    return Mark("box", corners, _COLOURS[span.kind], "", tooltip, link, labels)


def _exposed(step: StepTrace) -> list[tuple[float, float]]:
    """For each backward, from its end to the end of the all-reduces that it began."""
    if sharding := [span for span in step.of("all_reduce") if span.name]:
        working = step.of("forward", "backward")
        ends = ((s, [w.end for w in working if w.start < s.end]) for s in sharding)
        return [(max([s.start, *e]), s.end) for s, e in ends if max(e, default=0) < s.end]
    found = []
    for backward in step.of("backward"):
        later = min((s.start for s in step.of("forward") if s.start > backward.start), default=None)
        own = (s for s in step.of("all_reduce") if later is None or s.start < later)
        if (end := max((s.end for s in own), default=0)) > backward.end:
            found.append((backward.end, end))
    return found


def _lengths(overlap: Overlap) -> Chart:
    """A bar for each step's length: on the first rank, or on one that stalled in it."""
    stalled = {position: s.rank for s in overlap.stalls for position in s.positions}
    marks, lengths = [], []
    for position, own in enumerate(zip(*overlap.steps.values(), strict=True)):
        length, colour, note = own[0].length, BLUE, ""
        if position in stalled:
            length = overlap.steps[stalled[position]][position].length
            colour, note = RED, f", stalled on rank {stalled[position]}"
        lengths.append(length)
        corners = [(position + 0.1, length), (position + 0.9, 0.0)]
        marks.append(Mark("box", corners, colour, "", f"{length:.4g} ms{note}"))
    title = "Each measured step" + ". Red: a rank stalled" * bool(stalled)
    top = max(lengths)
    frame = (0, max(len(lengths), 12)), (top, 0), (_WIDTH, 76), (_LEFT, 22, 0, 4)
    return Chart(marks, *frame, title, {}, {top: f"{top:.4g} ms", 0: "0"})

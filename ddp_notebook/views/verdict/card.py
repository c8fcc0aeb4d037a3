"""Shows a verdict as one card: what happened and where, what was kept, and the next step."""

import re
from collections.abc import Iterable
from html import escape

from ddp_notebook.records.verdicts import RankVerdict, Verdict
from ddp_notebook.views.interactive import embedding
from ddp_notebook.views.output.screen import without_colour
from ddp_notebook.views.tables import table_html
from ddp_notebook.views.verdict import advice
from ddp_notebook.views.verdict.operations import lined_up
from ddp_notebook.views.verdict.text import verdict_text
from ddp_notebook.views.words import alike, ranks_text

METADATA = {"ddp_notebook_card": True}
_VIEW = embedding.View("verdict", ("card.js",), ("card.css",))
_COMMAND = re.compile(r"(?m)(^    +\S.*$|%ddp [^%\n]*?[^.:\s]$)")
_OF_LOSSES = re.compile("variables|died|[Rr]etr|[Aa]ttempt")
_NOT_RUN = "What you have just asked for was not run"
_ROWS, _MESSAGE_LINES, _MESSAGE_CHARS = 4, 5, 600


def bundle(verdict: Verdict, *, can_debug: bool = False) -> dict[str, str]:
    """The card by MIME type. Where scripts do not run, it is the whole text."""
    ranks = [
        {
            "label": f"Rank {part.rank}: {part.state}",
            "role": _role(verdict, part),
            "panel": _panel(verdict, part),
        }
        for part in verdict.ranks
    ]
    chosen = next((n for n, part in enumerate(verdict.ranks) if part.rank in verdict.culprits), 0)
    data = {"summary": _summary(verdict, can_debug), "chosen": chosen, "ranks": ranks}
    text = f"RankError: {verdict_text(verdict)}"
    whole = f'<pre style="white-space:pre-wrap">{escape(without_colour(text))}</pre>'
    return {"text/plain": text, "text/html": embedding.html(_VIEW, data, whole)}


def _summary(verdict: Verdict, can_debug: bool) -> str:
    title = f"<h3>{escape(verdict.headline[:1].upper() + verdict.headline[1:])}</h3>"
    if not verdict.ranks:  # a map's, whose notes are its items' reports and then the results' place
        reports, last = verdict.repairs[:-1], verdict.repairs[-1:]
        return f"{title}<dl>{_row('Failed', map(_item, reports))}{_row('Kept', _notes(last))}</dl>"
    kept, steps = advice.kept_and_steps(verdict)
    skipped = [note for note in (*kept, *steps) if _NOT_RUN in note]
    kept, steps = (tuple(n for n in notes if n not in skipped) for notes in (kept, steps))
    if verdict.kind != "died" and not steps and not any(map(_OF_LOSSES.search, kept)):
        kept = ("This failure cost no variables.", *kept)
    hints = verdict.hints
    if not steps:
        steps, hints = hints, ()
    elif verdict.kind == "raised":  # the repair's steps leave the error itself
        steps = (*steps, _usual_step(verdict, can_debug))
    if not steps:
        steps = (_usual_step(verdict, can_debug),)
    rest = _row("Kept", _notes(kept)) + _row("Hint", _notes(hints))
    first = _row("Not run", _notes(skipped), "next") + _places(verdict)
    return f"{title}<dl>{first}{rest}{_row('Next', _notes(steps), 'next')}</dl>"


def _item(report: str) -> str:
    """A report on a map's item, with its traceback's frames a click away."""
    lines = without_colour(report).splitlines()
    said = [line for line in lines if line[:1].strip() and not line.startswith("Traceback (")]
    short = f"<p>{escape(' '.join(said)[:_MESSAGE_CHARS])}</p>"
    return f"{short}<details><summary>Details</summary>{_pre(report)}</details>"


def _usual_step(verdict: Verdict, can_debug: bool) -> str:
    """The next step where no hint or repair gives one."""
    fix = {
        "deadlock": "Have every rank make the same collective calls, in the same order.",
        "timeout": "If the cell was only slow, run it again with a longer --timeout.",
        "died": "Run your cells again.",
    }.get(verdict.kind, "Fix the cause, and run the cell again.")
    if can_debug and (ranks := advice.debuggable(verdict)):
        return f"{fix} To see the variables at that line first: {advice.debug_line(ranks[0])}"
    return fix


def _places(verdict: Verdict) -> str:
    """A row for each set of ranks that fared alike, with the culprits first."""
    parts = sorted(verdict.ranks, key=lambda part: _role(verdict, part) != "culprit")
    groups = list(
        alike({part.rank: (_role(verdict, part), _place(part)) for part in parts}).items()
    )
    rows = [
        _row(ranks_text(own).capitalize(), [body], role) for (role, body), own in groups[:_ROWS]
    ]
    if others := [rank for _, own in groups[_ROWS:] for rank in own]:
        rows.append(_row("Others", [f"For {ranks_text(sorted(others))}, see the details."]))
    return "".join(rows)


def _place(part: RankVerdict) -> str:
    what, _, place = part.summary.partition("\n")
    if part.state == "raised":
        error = f"{what.removeprefix('raised ')}: {part.message}".strip().removesuffix(":")
        short = "\n".join(error.splitlines()[:_MESSAGE_LINES])[:_MESSAGE_CHARS]
        said = (
            f'<p class="ddpn-message">{escape(without_colour(short))}{" …" * (short != error)}</p>'
        )
        return said + _pre(place)
    last_words = "\n".join(part.output.splitlines()[-3:]) if part.state == "died" else ""
    return f"<p>{escape(what)}</p>{_pre(place or last_words)}"


def _row(title: str, parts: Iterable[str], role: str = "note") -> str:
    body = "".join(parts)
    return body and f'<div class="ddpn-{role}"><dt>{title}</dt><dd>{body}</dd></div>'


def _notes(notes: Iterable[str]) -> list[str]:
    """A paragraph for each note. A line to paste is marked as code."""

    def marked(note: str) -> str:
        pieces = _COMMAND.split(re.sub(r"(?m)^  (?=\S)", "", without_colour(note)))
        return "".join(
            f"<code>{escape(piece.strip())}</code>" if n % 2 else escape(piece)
            for n, piece in enumerate(pieces)
        )

    return [f"<p>{marked(note)}</p>" for note in notes]


def _role(verdict: Verdict, part: RankVerdict) -> str:
    if part.rank in verdict.culprits or part.state == "raised":
        return "culprit"
    return {"waiting": "waiter", "finished": "fine"}.get(part.state, "other")


def _panel(verdict: Verdict, part: RankVerdict) -> str:
    rank = part.rank
    shown = part.state, part.summary, part.detail
    same = [each.rank for each in verdict.ranks if (each.state, each.summary, each.detail) == shown]
    also = f" (the same on {ranks_text(same)})" if len(same) > 1 else ""
    rows = lined_up({each.rank: each.operations for each in verdict.ranks}, rank)
    sections = [
        ("Traceback" if part.state == "raised" else "Stack", _pre(part.detail), True),
        ("With every frame", _pre(part.unfolded), False),
        ("Last output", _pre(part.output), part.state == "died"),
        ("Last collectives", table_html(rows) if rows else "", verdict.kind == "deadlock"),
        ("The error that freed it, a consequence", _pre(part.consequence), False),
    ]
    summary, _, place = part.summary.partition("\n")
    where = "" if part.state == "raised" else _pre(place)
    return f"<div><b>Rank {rank}</b> {escape(summary)}{also}</div>{where}" + "".join(
        f"<details{' open' * opened}><summary>{title}</summary>{body}</details>"
        for title, body, opened in sections
        if body
    )


def _pre(text: str) -> str:
    return f'<pre tabindex="0">{escape(without_colour(text))}</pre>' if text else ""

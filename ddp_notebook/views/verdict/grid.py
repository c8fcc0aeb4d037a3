"""Shows a verdict as a grid of ranks, with a panel for the one that is chosen."""

from html import escape

from ddp_notebook.records.verdicts import RankVerdict, Verdict
from ddp_notebook.views.interactive import embedding
from ddp_notebook.views.output.screen import without_colour
from ddp_notebook.views.tables import table_html
from ddp_notebook.views.verdict.operations import lined_up
from ddp_notebook.views.words import alike, ranks_text

_VIEW = embedding.View("verdict", ("grid.js",), ("grid.css",))


def bundle(verdict: Verdict) -> dict[str, str]:
    """The grid by MIME type, with the first culprit chosen.

    Where scripts do not run it is one line, since the error below it has the details.
    """
    ranks = [
        {"label": f"{p.rank} {p.state}", "role": _role(verdict, p), "panel": _panel(verdict, p)}
        for p in verdict.ranks
    ]
    chosen = [part.rank for part in verdict.ranks].index(verdict.culprits[0])
    data = {"headline": verdict.headline, "chosen": chosen, "ranks": ranks}
    states = alike({part.rank: part.state for part in verdict.ranks})
    line = " ".join(f"{ranks_text(own).capitalize()}: {state}." for state, own in states.items())
    return {"text/plain": line, "text/html": embedding.html(_VIEW, data, f"<p>{escape(line)}</p>")}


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

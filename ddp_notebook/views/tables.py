"""Formats paragraphs and tables as text and as HTML."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from ddp_notebook.views.words import table


@dataclass(frozen=True)
class Table:
    """A caption and rows. The first row is the heading."""

    caption: str
    rows: Sequence[Sequence[object]]


class Verbatim(str):
    """A paragraph whose spaces and lines matter, such as code."""


@dataclass(frozen=True)
class Names:
    """A table's cell with a list of names. A long one is shortened, and in HTML can be opened."""

    names: Sequence[str]

    def __str__(self) -> str:
        names, n = self.names, len(self.names)
        return ", ".join(names) if n <= 4 else f"{names[0]} … {names[-1]} ({n} in all)"

    def html(self) -> str:
        short, whole = escape(str(self)), escape(", ".join(self.names))
        summary = f'<summary style="display:list-item">{short}</summary>'
        return short if short == whole else f"<details>{summary}{whole}</details>"


Part = str | Table


def as_text(parts: Sequence[Part]) -> str:
    return "\n\n".join(
        part if isinstance(part, str) else f"{part.caption}\n{table(part.rows)}" for part in parts
    )


def table_html(rows: Sequence[Sequence[object]]) -> str:
    """A table whose first row is the heading. Every cell is escaped."""

    def row(cells: Sequence[object], tag: str) -> str:
        texts = (c.html() if isinstance(c, Names) else escape(str(c)) for c in cells)
        inner = "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in texts)
        return f"<tr>{inner}</tr>"

    body = "".join(row(cells, "td") for cells in rows[1:])
    return f"<table><thead>{row(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def as_html(parts: Sequence[Part]) -> str:
    """Plain markup that takes the front end's own theme."""

    def one(part: Part) -> str:
        if isinstance(part, Table):
            return f"<p><b>{escape(part.caption)}</b></p>{table_html(part.rows)}"
        tag = "pre" if isinstance(part, Verbatim) else "p"
        return f'<{tag} style="white-space:pre-wrap">{escape(part)}</{tag}>'

    html = "".join(map(one, parts))
    # Keeps MathJax from reading dollar signs in names as formulas.
    return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'


def as_page(title: str, body: str) -> str:
    """A stand-alone page round some markup, in the reader's light or dark scheme."""
    style = ":root{color-scheme:light dark;font:14px system-ui,sans-serif}td,th{padding:2px 8px}"
    style += "body{max-width:1100px;margin:20px auto;padding:0 8px}"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{escape(title)}</title>'
        '<meta name="viewport" content="width=device-width">'
        f"<style>{style}</style>{body}</html>"
    )

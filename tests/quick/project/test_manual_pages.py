"""The manual's length, its links, and that its reference is complete."""

import inspect
import re
from pathlib import Path

import pytest

import ddp_notebook as dn

ROOT = Path(__file__).parents[3]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
MOST_WORDS = 18_668  # as `wc -w docs/*.md` counts them


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def links(page):
    """The file and the anchor of each link within the repository."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) <= MOST_WORDS


@pytest.mark.parametrize("page", MANUAL + sorted(ROOT.glob("*.md")), ids=lambda page: page.name)
def test_links_lead_to_a_page_and_a_heading(page):
    assert [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ] == []


def test_the_readme_leads_to_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert [page.name for page in MANUAL if page.resolve() not in linked] == []


def test_the_reference_has_every_public_name_and_parameter():
    code = re.findall(r"`([^`\n]+)`", prose(ROOT / "docs/reference.md"))
    public = {name: getattr(dn, name) for name in dn.__all__}
    public |= {name: each for name, each in vars(dn.Cluster).items() if name[0] != "_"}
    missing = []
    for name, each in public.items():
        words = {name}
        if inspect.isfunction(each) and name != "restart":  # which takes those of `start`
            words |= set(inspect.signature(each).parameters) - {"self"}
        if not any(words <= set(re.findall(r"\w+", span)) for span in code):
            missing.append(name)
    assert missing == []

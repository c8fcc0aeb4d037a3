"""What a failure's card puts first, and which lines its buttons may run."""

import base64
import gzip
import json
import pickle
import re
from types import SimpleNamespace

import ipywidgets
import pytest

from ddp_notebook.records.verdicts import RankVerdict, Verdict
from ddp_notebook.reports.rank_error import RankError
from ddp_notebook.views.verdict import advice, card

RAISED = RankVerdict(1, "raised", "raised KeyError\nline 2: x<y", "frames", "", "", (), "", "<b>")
WAITED = RankVerdict(0, "waiting", "waited", "stack", "freed", "", ())


def verdict(hints=(), repairs=(), ranks=(WAITED, RAISED)):
    return Verdict("raised", (1,), "rank 1 raised KeyError", ranks, hints, repairs)


def summary(shown, **how):
    packed = re.search('data-packed="(.*?)"', card.bundle(shown, **how)["text/html"])[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))["summary"]


def test_the_card_and_the_text_have_one_order():
    shown = verdict(["Use less."], ["All variables stay.", "Run:\n    %ddp sync --from 0", "Then."])
    for text in (summary(shown), str(RankError(shown))):
        places = [text.index(each) for each in ("waited", "stay", "less", "%ddp sync", "Then")]
        assert places == sorted(places)


def test_the_users_text_stays_text():
    html = summary(verdict(["<i>"], ["<u> %ddp sync <s>"]))
    assert "KeyError: &lt;b&gt;" in html
    assert re.findall("<[bius]>|x<y", html) == []


def test_only_a_line_to_paste_is_marked_as_code():
    hint = "Memory ran out.\n  Use less.\n  %ddp memory shows more."
    html = summary(verdict([hint, "Send it with %ddp push x"], ["Run:\n    %ddp sync --from 0"]))
    assert re.findall("<code>(.*?)</code>", html) == ["%ddp push x", "%ddp sync --from 0"]


def test_a_maps_card_has_each_error_before_its_frames():
    item = "fit(0):\nOn rank 1:\nTraceback (most recent call last):\n  a frame\nKeyError: 3\n"
    shown, _, details = summary(verdict(repairs=[item, "Results."], ranks=())).partition(
        "<details>"
    )
    assert ("fit(0): On rank 1: KeyError: 3" in shown, "a frame" in shown) == (True, False)
    assert "a frame" in details


def test_debug_is_the_next_step_only_where_it_can_open():
    assert "%ddp debug --rank 1" in summary(verdict(), can_debug=True)
    assert "%ddp debug" not in summary(verdict())
    typo = RankVerdict(1, "raised", "raised SyntaxError", "", "", "", ())
    assert "%ddp debug" not in summary(verdict(ranks=[typo]), can_debug=True)


@pytest.mark.parametrize(
    ("notes", "line"),
    [
        (["Kept.", "Run:\n    %ddp sync a b --from 2"], "%ddp sync a b --from 2"),
        (["Run %ddp sync --from 0 or %ddp sync --from 1"], ""),
        (["%ddp sync from there would copy suspect values.", "Run: %ddp sync --from 0"], ""),
        (["Kept."], ""),
    ],
)
def test_sync_is_offered_only_as_the_one_next_step(notes, line):
    assert advice.sync_line(verdict(repairs=notes)) == line


def test_an_error_has_a_widget_and_is_pickled_without_its_buttons():
    error = RankError(verdict())
    error._offer = lambda *_: None
    widget = pickle.loads(pickle.dumps(error)).widget()
    assert isinstance(widget, ipywidgets.Widget)
    assert widget.outputs[0]["data"]["text/plain"] == f"RankError: {error}"


def test_a_card_that_cannot_be_drawn_leaves_the_whole_text(monkeypatch, capsys):
    monkeypatch.setattr(card, "bundle", lambda *_, **__: {}["planted"])
    error, area = RankError(verdict()), SimpleNamespace(is_notebook=True, is_headless=False)
    assert error._show_in(area)[0].endswith(str(error))
    assert "could not draw the error's card" in capsys.readouterr().err


def test_what_was_not_run_comes_first_and_a_repairs_step_does_not_hide_the_cause():
    skipped = "That was In[3]. What you have just asked for was not run: run it again."
    html = summary(verdict(repairs=["Run:\n    %ddp sync i --from 0", skipped]))
    places = [html.index(each) for each in ("was not run", "waited", "sync i", "Fix the cause")]
    assert places == sorted(places)

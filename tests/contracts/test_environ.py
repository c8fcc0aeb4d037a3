"""The dict in which `os.environ` keeps its encoded variables."""

import os

from ddp_notebook._compat import environ


def test_a_snapshot_is_made_again_only_after_a_change(monkeypatch):
    monkeypatch.setenv("SAMPLE", "1")
    first = environ.snapshot()
    assert environ.snapshot() is first
    monkeypatch.setenv("SAMPLE", "2")
    assert (first["SAMPLE"], environ.snapshot()) == ("1", dict(os.environ))
    monkeypatch.delenv("SAMPLE")
    assert "SAMPLE" not in environ.snapshot()
    monkeypatch.setattr(os, "environ", {"ONLY": "this"})
    assert environ.snapshot() == {"ONLY": "this"}

"""How much a cell sends to the front end."""

from unittest import mock

from ddp_notebook.records.messages import Display
from ddp_notebook.views.output import presenters
from ddp_notebook.views.output.screen import Screen


def test_a_minute_of_small_displays_sends_a_bounded_number_of_messages(monkeypatch):
    clock, area, screen = mock.Mock(), mock.Mock(is_behind=False), Screen()
    monkeypatch.setattr(presenters, "time", clock)
    clock.monotonic.return_value = 0
    presenter = presenters.NotebookPresenter({0: screen}, area)
    for number in range(600):
        screen.write(Display({"text/html": f"<p>{number}</p>"}))
        clock.monotonic.return_value, presenter.stale = number / 9, True
        presenter.refresh()
    presenter.finish()
    sent = [call.args[0] for call in area.publish.call_args_list]
    assert {"text/html": "<p>599</p>"} in sent
    assert len(sent) < 5000

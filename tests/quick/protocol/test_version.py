"""Holds the protocol to its version, so that an upgrade cannot lock users out of kept ranks."""

import dataclasses
import inspect
import json
import typing
from pathlib import Path

from ddp_notebook import protocol
from ddp_notebook.protocol import calls, events
from ddp_notebook.protocol.report import RunReport
from ddp_notebook.records.journal import Entry
from ddp_notebook.records.messages import Answer

SAMPLES = Path(__file__).parents[2] / "compatibility/samples"


def outline():
    """Each call's parameters, and each record's fields. A "?" marks one that has a default."""
    declared = {}
    request = lambda _: lambda function: declared.setdefault(function.__name__, function)  # noqa: E731
    source = inspect.getsource(calls).replace("@request(", "@_request(")
    exec(source, vars(calls) | {"_request": request})
    found = {name: list(inspect.signature(each).parameters) for name, each in declared.items()}
    kinds = [Entry, Answer, *filter(dataclasses.is_dataclass, vars(events).values())]
    kinds += [hint for each in declared.values() for hint in each.__annotations__.values()]
    for kind in kinds:  # it grows
        kinds += typing.get_args(kind)
        is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
        if is_record and (name := f"{kind.__module__}.{kind.__name__}") not in found:
            fields = inspect.signature(kind).parameters.values()
            found[name] = [each.name + "?" * (each.default is not each.empty) for each in fields]
            kinds += typing.get_type_hints(kind).values()
    return found


def test_all_that_this_version_began_with_is_still_understood():
    """If this fails, undo the change, or raise VERSION and store `outline()` as its sample."""
    first = json.loads((SAMPLES / f"protocol_{protocol.VERSION}.json").read_text())
    now = outline()
    for name, fields in first.items():
        required = [each for each in now[name] if not each.endswith("?")]
        assert required == [each for each in fields if not each.endswith("?")], name
        assert set(fields) <= set(now[name]), name


def test_a_report_in_format_1_opens():
    report = RunReport.read(SAMPLES / "report_1.json")
    assert report.ending == "In[4] failed"
    assert [(each.name, each.mean) for each in report.metrics] == [("loss", [2.0, 1.5])]
    assert "ZeroDivisionError" in report.sections()[-1]

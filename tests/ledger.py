"""Records which cases a pytest session ran, and checks that CI's sessions together ran them all.

`pytest --ledger FOLDER` adds a file to that folder. `python tests/ledger.py FOLDER` then collects
every case, and fails unless the files have each one. It excuses those marked `release`, and those
for a machine with exactly one GPU. A case that skipped itself for want of a tool was not run.
"""

import json
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import pytest

LACKS_A_TOOL = re.compile(r"no chromium|could not import|needs (datasets|a GPU|every contract)")


class Recorder:
    """A pytest plugin that writes a line for each phase of each case."""

    def __init__(self, folder):
        os.makedirs(folder, exist_ok=True)
        self._file = os.fdopen(tempfile.mkstemp(".jsonl", dir=folder)[0], "w", buffering=1)

    def pytest_runtest_logreport(self, report):
        is_skip = isinstance(report.longrepr, tuple)
        entry = {
            "case": report.nodeid,
            "seconds": report.duration,
            "ran": report.failed or (report.when == "call" and not is_skip),
            "skipped": report.longrepr[2].removeprefix("Skipped: ") if is_skip else None,
            "error": _error(report) if report.failed else None,
        }
        print(json.dumps(entry), file=self._file)

    def pytest_unconfigure(self):
        self._file.close()


def _error(report):
    """The end of what a failed case has raised, and of what it wrote to stderr."""
    raised = [line for line in report.longreprtext.splitlines() if line.startswith("E ")]
    lines = raised[:3] + raised[3:][-5:] + report.capstderr.splitlines()[-8:]
    return "\n".join(f"    {line[:200]}" for line in lines)


class Collector:
    """A pytest plugin that lists the cases that CI must run, before any is deselected."""

    def __init__(self):
        self.cases = []

    def pytest_itemcollected(self, item):
        marks = {mark.name for mark in item.iter_markers()}
        needs_exactly_one_gpu = "gpu" in marks and "nccl" not in marks
        if "release" not in marks and not needs_exactly_one_gpu:
            self.cases.append(item.nodeid)


def read(folder):
    files = Path(folder).rglob("*.jsonl")
    return [json.loads(line) for path in files for line in path.read_text().splitlines()]


def not_run(cases, entries):
    """The cases that no session ran, each with its reason for skipping, or with None."""
    ran = {each["case"] for each in entries if each["ran"]}
    reasons = {each["case"]: each["skipped"] for each in entries if each["skipped"]}
    return {case: reasons.get(case) for case in cases if case not in ran}


def left_out(reasons):
    """Those of `not_run` that are an error."""
    return [case for case, why in reasons.items() if why is None or LACKS_A_TOOL.search(why)]


def main(folder):
    collector = Collector()
    if pytest.main(["--collect-only", "-qqq", "--no-summary"], [collector]):
        return "The tests could not be collected."
    entries, seconds = read(folder), defaultdict(float)
    for each in entries:
        seconds[each["case"].partition("::")[0]] += each["seconds"]
    for name, total in Counter(seconds).most_common(20):
        print(f"{total:6.0f} s  {name}")
    reasons = not_run(collector.cases, entries)
    print(f"{len(collector.cases) - len(reasons)} of {len(collector.cases)} cases ran.")
    for why, count in Counter(filter(None, reasons.values())).items():
        print(f"{count} skipped: {why}")
    for each in entries:  # again here, since a viewer may show only the end of a long log
        if each["error"] is not None:
            print(f"FAILED {each['case']}\n{each['error']}")
    missing = left_out(reasons)
    return "\n  ".join(["These were left out:", *missing]) if missing else None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

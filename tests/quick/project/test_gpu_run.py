"""The runner of `make test-gpu`: its order, its budget and its report."""

import os
import sys

import gpu_run
import psutil
import pytest
from gpu_run import Job, Part
from harness import alive, until

# It leaves a child in another session, as a kernel is, and never ends.
HANGS = """
import signal, subprocess, sys
child = [sys.executable, '-c', 'import signal; signal.pause()']
print(subprocess.Popen(child, start_new_session=True).pid, flush=True)
signal.pause()
"""


def entry(case, ran=True, skipped=None, error=None):
    return {"case": case, "ran": ran, "skipped": skipped, "error": error}


def script(name, code):
    return Part(name, [sys.executable, "-c", code], is_test=False)


def test_a_part_that_must_be_alone_shares_the_gpu_with_none():
    parts = {part.name: part for part in gpu_run.all_parts(simulated=False)}
    fills, one, other = parts["gpu"], parts["verdicts"], parts["repair"]
    assert gpu_run.may_start(fills, [], 5)
    assert gpu_run.may_start(one, [other], 5)
    assert not gpu_run.may_start(one, [other], 1)
    assert not gpu_run.may_start(fills, [one], 5)
    assert not gpu_run.may_start(one, [fills], 5)


def test_the_tests_that_parts_name_exist():
    arguments = [each for part in gpu_run.all_parts(simulated=True) for each in part.arguments]
    named = [each.removeprefix("--deselect=").split("::") for each in arguments if "::" in each]
    assert named
    for path, test in named:
        assert f"def {test.partition('[')[0]}" in (gpu_run.ROOT / path).read_text()


@pytest.mark.parametrize(
    ("status", "entries", "result", "exit_status"),
    [
        (0, [entry("a")], "passed", 0),
        (0, [entry("a", ran=False, skipped="needs two")], "skipped", 0),
        (None, [entry("a")], "cut off", 2),
        (None, [entry("a", error="E no")], "FAILED, and cut off", 1),
        (1, [entry("a"), entry("a", error="E in its teardown")], "FAILED", 1),
        (1, [entry("a")], "FAILED", 1),  # it left a process behind
        (2, [], "FAILED", 1),  # it could not be collected
    ],
)
def test_only_a_whole_part_passes(status, entries, result, exit_status):
    part = Part("some", [])
    gpu_run.judge_tests(part, status, entries, "the log")
    assert (part.result, gpu_run.exit_status([part])) == (result, exit_status)


def test_a_failed_drill_fails_the_doctor_unless_it_is_excused():
    part, text = Part("doctor", []), "ok      all-reduce: 1 ms\nFAILED  profiler: no kernel"
    progress = "Running for 3 s.\n  rank 0  compiling\n"
    gpu_run.judge_output(part, 0, progress + text, excused=["profiler"])
    assert (part.result, part.output) == ("passed", text)
    gpu_run.judge_output(part, 0, text)
    assert (part.result, part.failures) == ("FAILED", ["FAILED  profiler: no kernel"])


def test_the_budget_ends_a_part_with_its_children_and_the_report_says_what_is_left(tmp_path):
    parts = [script("first", HANGS), script("second", ""), script("third", "")]
    children, reports = [], []

    def start(part):
        job, log = Job(part, part.arguments, tmp_path), tmp_path / f"{part.name}.log"
        children.append(psutil.Process(int(until(log.read_text, "the child's id"))))
        return job

    def finished(_):
        reports.append(gpu_run.report(parts, "", ["-k", "a or b"]))

    gpu_run.run(parts[:1], start, 0.2, 1, finished)
    until(lambda: not alive(children), "the child to end", 30)
    assert [part.result for part in parts] == ["cut off", "left out", "left out"]
    assert "| first | cut off |" in reports[0]
    assert "Left out: second, third." in reports[0]
    assert "make test-gpu GPU_PARTS='first second third' TESTS=" in reports[0]


def test_a_hang_leaves_time_for_the_next_part(tmp_path):
    parts = [script("hangs", "import signal; signal.pause()"), script("next", "")]

    def start(part):
        job = Job(part, part.arguments, tmp_path)
        job.began -= 3600  # as if it had run for half of the budget
        return job

    gpu_run.run(parts, start, 7200, 1, lambda _: None)
    assert [part.result for part in parts] == ["cut off", "passed"]


def test_two_parts_run_side_by_side(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")  # neither end opens without the other
    parts = [script(mode, f"open({str(pipe)!r}, {mode!r})") for mode in "rw"]
    gpu_run.run(parts, lambda part: Job(part, part.arguments, tmp_path), 60, 2, lambda _: None)
    assert [part.result for part in parts] == ["passed", "passed"]


def test_a_report_names_no_home_host_or_secret():
    text = "/home/ann/code/a.py /home/ann/.cache /home/anna on box7.lab.test, box7, not box77: "
    text += "hf_12345678 https://ann:word@proxy.test /tmp/pytest-of-ann/0"
    environ = {"HF_TOKEN": "hf_12345678", "SHORT_KEY": "a", "PWD": "/home/ann/code"}
    folders = {"/home/ann": "~", "/home/ann/code": ".", "/": "<python>"}
    assert gpu_run.redact(text, environ, "box7.lab.test", folders) == (
        "./a.py ~/.cache /home/anna on <host>, <host>, not box77: "
        "<HF_TOKEN> https://<user>@proxy.test /tmp/pytest-of-<user>/0"
    )

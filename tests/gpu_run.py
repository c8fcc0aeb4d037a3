"""What `make test-gpu` runs: the parts in order of value, within a time budget, with a report.

python tests/gpu_run.py [--minutes N] [--parts NAME...] [--folder PATH] [pytest's options]

The exit status is 1 if a part failed or there is no GPU, and 2 if the budget left something undone.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import ledger
import psutil

from ddp_notebook import limits

ROOT = Path(__file__).resolve().parents[1]
CORES_PER_PART, MOST_AT_ONCE = 3, 6
FAILURES_SHOWN, LINES_SHOWN = 3, 8
UNFINISHED = ("left out", "cut off")

# A process of its own asks, so that the runner holds no CUDA context.
PROBE = """
import json, torch
gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
names = [f"{each.name} ({each.total_memory / 2**30:.0f} GiB)" for each in gpus]
print(json.dumps({"torch": torch.__version__, "CUDA": torch.version.cuda, "devices": names}))
"""


@dataclass
class Part:
    """One process to run, and what came of it."""

    name: str
    arguments: list[str]  # pytest's if `is_test`, else Python's
    alone: bool = False  # it fills the GPU's memory, or times something
    is_test: bool = True
    result: str = "left out"
    seconds: float | None = None
    counts: str = ""
    output: str = ""
    failures: list[str] = field(default_factory=list)


def all_parts(simulated):
    def path(name):
        [found] = ROOT.glob(f"tests/integration/*/test_{name}.py")
        return str(found.relative_to(ROOT))

    def files(names, alone=False):
        return [Part(name, ["-m", "gpu", path(name)], alone) for name in names.split()]

    def measurement(name):
        return Part(name, ["benchmarks/gpu.py", name], alone=True, is_test=False)

    graphs = f"{path('gpu')}::test_shared_splits_under_cuda_graphs"
    unfit = ["test_recovery[gloo]", "test_inductor_with_donated_buffers"]  # always on the CPU
    if simulated:
        unfit += ["test_check_tune_and_profile", "test_a_custom_operator"]  # CUPTI and Triton
    splits = path("shared_splits")
    return [
        *files("quickstart"),
        Part("shared_splits", [splits, *(f"--deselect={splits}::{name}" for name in unfit)]),
        Part("cuda_graphs", [graphs]),
        Part("doctor", ["-m", "ddp_notebook", "doctor"], alone=True, is_test=False),
        Part("gpu", [path("gpu"), f"--deselect={graphs}"], alone=True),
        *files("nccl_weights nccl_driver", alone=True),
        *files("nccl_verdicts verdicts repair deaths training_state changed_models sharded"),
        *files("collectives like_one_process functions retries"),
        *files("checkpoints memory nans background steering hints advice mistakes loaders"),
        *files("nccl_modes"),
        *map(measurement, ("steps", "waits", "launches", "module_loading")),
        *files("divergence track loop_state shapes data_agreement loader_checkpoints"),
    ]


def may_start(part, running, at_once):
    return not running or (len(running) < at_once and not any(p.alone for p in [part, *running]))


def judge_tests(part, status, entries, log):
    """Fill in a pytest part's result. `status` is its exit status, or None if it was cut off."""
    errors = {each["case"]: each["error"] for each in entries[::-1] if each["error"] is not None}
    passed = {each["case"] for each in entries if each["ran"]} - errors.keys()
    skipped = {each["case"] for each in entries if each["skipped"]}
    counts = {"passed": passed, "failed": errors, "skipped": skipped}
    part.counts = ", ".join(f"{len(cases)} {word}" for word, cases in counts.items() if cases)
    part.failures = [f"{case}\n{text}" for case, text in reversed(errors.items())]
    if status not in (None, 0, 5) and not errors:  # 5 means that no test was chosen
        part.failures = [last_lines(log, status)]
    part.result = outcome(part, status, "passed" if passed else "skipped")


def judge_output(part, status, log, excused=()):
    """Fill in the result of the doctor or a measurement. `excused` drills are expected to fail."""
    without_progress = re.sub(r"(?m)^(Running for|Failed, and waiting) .*\n(  .*\n)*", "", log)
    part.output = "" if status else without_progress.strip()
    failed = re.findall(r"(?m)^(FAILED +([^:]+):.*)", log)
    part.failures = [line for line, drill in failed if drill not in excused]
    if status:
        part.failures.append(last_lines(log, status))
    part.result = outcome(part, status, "passed")


def outcome(part, status, otherwise):
    if status is None:
        return "FAILED, and cut off" if part.failures else "cut off"
    return "FAILED" if part.failures else otherwise


def last_lines(log, status):
    lines = [line for line in log.splitlines() if line.strip()]
    return "\n".join([f"It ended with status {status}.", *lines[1 - LINES_SHOWN :]])


def unfinished(parts):
    return [part.name for part in parts if part.result.endswith(UNFINISHED)]


def exit_status(parts):
    if any(part.failures for part in parts):
        return 1
    return 2 if unfinished(parts) else 0


def report(parts, heading, options):
    """The Markdown. `options` are pytest's, for the command that runs the rest."""
    results = [part.result for part in parts]
    summary = ", ".join(f"{results.count(each)} {each}" for each in dict.fromkeys(results))
    rows = ["| Part | Result | Seconds | Tests |", "|---|---|---|---|"]
    for part in parts:
        if part.seconds is not None:
            rows.append(f"| {part.name} | {part.result} | {part.seconds:.0f} | {part.counts} |")
    blocks = [heading, f"Parts: {summary}.", "\n".join(rows)]
    if left_out := [part.name for part in parts if part.result == "left out"]:
        blocks.append(f"Left out: {', '.join(left_out)}.")
    if rest := unfinished(parts):
        command = f"make test-gpu GPU_PARTS={shlex.quote(' '.join(rest))}"
        if options:
            command += f" TESTS={shlex.quote(shlex.join(options))}"
        blocks += ["To run what is unfinished:", fenced(command)]
    for part in parts:
        if part.output or part.failures:
            blocks.append(f"## {part.name}")
        if part.output:
            blocks.append(fenced(part.output))
        for failure in part.failures[:FAILURES_SHOWN]:
            blocks.append(fenced("\n".join(failure.splitlines()[:LINES_SHOWN])))
        if part.failures[FAILURES_SHOWN:]:
            blocks.append(f"{part.name}.log has {len(part.failures) - FAILURES_SHOWN} more.")
    return "\n\n".join(blocks) + "\n"


def fenced(text):
    plain = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    return f"```text\n{plain}\n```"


def redact(text, environ, host, folders):
    """Take out secret variables' values, the host's name, and `folders`, given with their marks."""
    for name, value in environ.items():
        if len(value) >= 8 and re.search("TOKEN|SECRET|PASSW|KEY|CREDENTIAL", name.upper()):
            text = text.replace(value, f"<{name}>")
    for folder in sorted(folders.keys() - {"/"}, key=len, reverse=True):
        text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?![\w-])", folders[folder], text)
    for name in filter(None, (host, host.partition(".")[0])):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "<host>", text)
    text = re.sub(r"://[^/\s@]+@", "://<user>@", text)
    return re.sub(r"pytest-of-[^/\s]+", "pytest-of-<user>", text)


def end(process):
    """Kill a part's process and its descendants, which have sessions of their own."""
    with contextlib.suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        parent.suspend()  # so that it starts no more
        for each in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class Job:
    """A part that is running. Its output goes to a log in `folder`."""

    def __init__(self, part, command, folder, excused=()):
        self.part, self._excused, self._log = part, excused, folder / f"{part.name}.log"
        self._ledger = tempfile.TemporaryDirectory()
        if part.is_test:
            command = [*command, f"--ledger={self._ledger.name}"]
        self.began = time.monotonic()
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def finish(self):
        """Cut it off if it still runs, and fill in the part's result."""
        if (status := self.process.poll()) is None:
            end(self.process)
        self.part.seconds = time.monotonic() - self.began
        log = self._log.read_text(errors="replace")
        if self.part.is_test:
            judge_tests(self.part, status, ledger.read(self._ledger.name), log)
        else:
            judge_output(self.part, status, log, self._excused)
        self._ledger.cleanup()


def run(parts, start, seconds, at_once, finished):
    """Run the parts in order. `start(part)` gives its job, and `finished(part)` follows each.

    While others wait, a part gets at most half of the time, so that one hang does not take it all.
    """
    deadline, waiting, jobs = time.monotonic() + seconds, list(parts), []
    try:
        while (waiting or jobs) and time.monotonic() < deadline:
            while waiting and may_start(waiting[0], [job.part for job in jobs], at_once):
                jobs.append(start(waiting.pop(0)))
            time.sleep(0.05)
            for job in jobs[:]:
                too_long = waiting and time.monotonic() - job.began > seconds / 2
                if too_long or job.process.poll() is not None:
                    job.finish()
                    jobs.remove(job)
                    finished(job.part)
    finally:
        for job in jobs:
            job.finish()
            finished(job.part)


def describe(found, asked, at_once):
    """The report's first paragraphs."""
    blocks, devices = ["# make test-gpu"], ", ".join(found["devices"])
    if asked.cpu_for_gpu:
        blocks.append("**The CPU stood in for the GPU. This says nothing about a GPU.**")
        devices = "CPU"
    elif asked.simulated_gpus:
        blocks.append(
            "**This ran on the simulator, and not on a GPU.** `aot_eager` stood in for Inductor, "
            "the doctor's Inductor and profiler drills are expected to fail, and the times say "
            "nothing about a GPU."
        )
        devices = f"{len(found['devices'])} simulated"
    elif shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
        driver = subprocess.run(query, capture_output=True, text=True).stdout.strip()
        devices += f", driver {driver}"
    blocks.append(
        f"- Python {platform.python_version()}, torch {found['torch']}, CUDA {found['CUDA']}\n"
        f"- Devices: {devices}\n"
        f"- Cores: {limits.cores()}, parts at once: {at_once}, budget: {asked.minutes:g} minutes"
    )
    return "\n\n".join(blocks)


def parse():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--parts", nargs="*", default=[])
    parser.add_argument("--folder", type=Path, default=ROOT / "build" / "gpu")
    own, options = parser.parse_known_args()
    names = [part.name for part in all_parts(simulated=False)]
    if unknown := [name for name in own.parts if name not in names]:
        sys.exit(f"There is no part {', '.join(unknown)}. Choose from {', '.join(names)}.")
    # These two stay among pytest's options.
    stand_ins = argparse.ArgumentParser(allow_abbrev=False)
    stand_ins.add_argument("--cpu-for-gpu", action="store_true")
    stand_ins.add_argument("--simulated-gpus")
    return stand_ins.parse_known_args(options, own)[0], options


def main():
    began, (asked, options) = time.monotonic(), parse()
    python, pytest = [sys.executable], [sys.executable, "-m", "pytest", "--require-gpu", *options]
    if asked.simulated_gpus:
        python = [sys.executable, "-m", "tests.simulator", asked.simulated_gpus, *python]
    elif "SIMULATED_MACHINE" in os.environ:
        sys.exit("To use the simulator, run make test-gpu TESTS='--simulated-gpus 1'.")
    if asked.cpu_for_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["PYTHONUNBUFFERED"] = "1"
    found = json.loads(subprocess.check_output([*python, "-c", PROBE], cwd=ROOT).splitlines()[-1])
    if not found["devices"] and not asked.cpu_for_gpu:
        return "torch finds no GPU here. To test without one, run make test-nccl."

    parts = [p for p in all_parts(asked.simulated_gpus) if p.name in asked.parts or not asked.parts]
    at_once = max(1, min(limits.cores() // CORES_PER_PART, MOST_AT_ONCE))
    heading, path = describe(found, asked, at_once), asked.folder / "report.md"
    folders = {str(ROOT): ".", sys.prefix: "<python>", str(Path.home()): "~"}
    excused = ("Inductor", "profiler") if asked.simulated_gpus else ()

    def write():
        path.write_text(
            redact(report(parts, heading, options), os.environ, platform.node(), folders)
        )

    def start(part):
        command = [*(pytest if part.is_test else python), *part.arguments]
        return Job(part, command, asked.folder, excused)

    def finished(part):
        write()
        print(f"{part.name}: {part.result} after {part.seconds:.0f} s", flush=True)

    asked.folder.mkdir(parents=True, exist_ok=True)
    write()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        run(parts, start, asked.minutes * 60 - (time.monotonic() - began), at_once, finished)
    print(f"The report and each part's log are in {asked.folder}.\n\n{path.read_text()}")
    return exit_status(parts)


if __name__ == "__main__":
    sys.exit(main())

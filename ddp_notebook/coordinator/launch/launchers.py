"""Starts agents: on this machine, over SSH, through MPI or through Slurm.

An agent's `boot` dict has the side channel's key. So it is passed on standard input, or in the
environment that MPI and Slurm forward, and never on a command line or in a script.

ipyparallel's launchers only build the commands. Their own start would run a new interpreter for
each engine, and detach from ssh, which hides errors.
"""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import PIPE, Popen
from typing import TYPE_CHECKING, Any

from ddp_notebook.config.environment import HASH_SEED, read_at_exec
from ddp_notebook.records.errors import ArgumentError, ClusterError
from ddp_notebook.records.launch import BOOT_VARIABLE, Settings
from ddp_notebook.views.words import ending

if TYPE_CHECKING:
    from ipyparallel.cluster.launcher import SlurmLauncher

_SLURM_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_STOP_SECONDS = 15.0
_QUEUE_SECONDS = 2.0
_BOOT = (
    "import json, os, sys; "
    f'boot = json.loads(os.environ.pop("{BOOT_VARIABLE}", "") or sys.stdin.readline()); '
    'sys.path[:] = boot["path"] or [*sys.path, boot["home"]]; '
    "from ddp_notebook.agent.boot import main; main(boot)"
)


class Launch(ABC):
    """One command that starts one or more agents."""

    @abstractmethod
    def failure(self) -> str:
        """Why the command can start no more agents, or "" while it still may."""

    def queued(self) -> str:
        """What a scheduler is waiting for, if it is."""
        return ""

    def terminate(self) -> None:  # noqa: B027
        """Begin to stop, without waiting."""

    @abstractmethod
    def stop(self) -> None:
        """Wait for the command to end, and end it if it does not."""


class Command(Launch):
    """A launch that is a subprocess, such as ssh or mpiexec."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], stdin: str, log: Path) -> None:
        self._name, self._log = os.path.basename(argv[0]), log
        try:
            with log.open("ab") as output:
                # In a session of its own, the notebook's Interrupt does not reach it.
                self._process = Popen(
                    argv, stdin=PIPE, stdout=output, stderr=output, env=env, start_new_session=True
                )
        except OSError as error:
            raise ClusterError(f"Cannot run {argv[0]}: {error.strerror}. Install it.") from None
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(stdin.encode())

    def failure(self) -> str:
        if (code := self._process.poll()) is None:
            return ""
        with contextlib.suppress(OSError):
            if said := self._log.read_text(errors="replace")[-3000:].strip():
                return f"{self._name} ended with {ending(code)}, and said:\n{said}"
        return f"{self._name} ended with {ending(code)}."

    def terminate(self) -> None:
        self._process.terminate()

    def wait(self) -> None:
        self._process.wait()

    def stop(self) -> None:
        try:
            self._process.wait(_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()


class SlurmJob(Launch):
    """A batch job, whose script and commands come from ipyparallel's launcher."""

    def __init__(self, launcher: "SlurmLauncher") -> None:
        self._launcher = launcher
        self._state, self._asked = "", -_QUEUE_SECONDS
        # Its own `start` and `stop` hide Slurm's messages, and hand on the notebook's own job.
        launcher.write_batch_script(1)
        launcher.parse_job_id(self._run(launcher.args, launcher.get_env()))

    def failure(self) -> str:
        if self._job_state().startswith(("PENDING", "CONFIGURING", "RUNNING")):
            return ""
        return (
            f"Slurm job {self._launcher.job_id} has ended ({self._state or 'not in the queue'}). "
            "To see its output, add --launcher-option output=PATH."
        )

    def queued(self) -> str:
        waits = self._job_state().startswith(("PENDING", "CONFIGURING"))
        return f"Slurm job {self._launcher.job_id} is {self._state}" if waits else ""

    def stop(self) -> None:
        with contextlib.suppress(ClusterError):
            self._run([*self._launcher.delete_command, self._launcher.job_id], {})

    def _run(self, argv: Sequence[str], env: Mapping[str, str]) -> str:
        return _output(argv, _outside_any_job({**os.environ, **env}))

    def _job_state(self) -> str:
        if time.monotonic() - self._asked > _QUEUE_SECONDS:
            job = f"--jobs={self._launcher.job_id}"
            try:
                self._state = _output(["squeue", "-h", "--states=all", "--format=%T, %r", job])
            except ClusterError as error:  # a busy scheduler may not answer
                self._state = "" if "Invalid job id" in str(error) else self._state or "PENDING"
            self._state, self._asked = self._state.removesuffix(", None"), time.monotonic()
        return self._state


def here(boot: Mapping[str, Any], settings: Settings, log: Path) -> Launch:
    env = {**HASH_SEED, **os.environ, **({} if settings.launcher else settings.env)}
    return Command(_program(sys.executable), env, _json_line(boot), log)


def over_ssh(boot: Mapping[str, Any], settings: Settings, host: str, log: Path) -> Command:
    """Start an agent on one host, and stay attached so that its errors and its end are seen."""
    return Command(ssh_command(settings, host, _BOOT), os.environ, _json_line(boot), log)


def ssh_command(settings: Settings, host: str, code: str) -> list[str]:
    """The command that runs Python code on a host."""
    from ipyparallel.cluster.launcher import SSHLauncher

    python = (settings.python or sys.executable).removeprefix("~/")  # ssh starts in the home folder
    program = [*_remote_program(settings, python)[:-1], code]
    ssh = SSHLauncher(hostname=host, ssh_args=_ssh_arguments(settings), program=program)
    # Its own `start` detaches the remote process, and leaves a profile on the host.
    return [*ssh.args, *ssh.ssh_args, "-T", "--", ssh.location, f"exec {shlex.join(ssh.program)}"]


def through_mpi(boot: Mapping[str, Any], settings: Settings, log: Path) -> Launch:
    """Start an agent on each of the hosts, or else on each node that Open MPI knows of."""
    from ipyparallel.cluster.launcher import MPILauncher

    arguments = ["--bind-to", "none", "-x", BOOT_VARIABLE]
    # NCCL needs the same settings on every host, and mpiexec hands on only what it is told to.
    for name in sorted(os.environ):
        arguments += ["-x", name] if name.startswith(("NCCL_", "TORCH_NCCL_")) else []
    if settings.hosts:
        hostfile = log.with_suffix(".hosts")
        hostfile.write_text("".join(f"{name}\n" for name, _ in settings.hosts))
        arguments += ["--hostfile", str(hostfile), "--map-by", "seq"]
    else:
        arguments += ["--map-by", "ppr:1:node"]
    for key, value in _forwarded_options(settings):
        flag, _, parameter = key.partition(".")  # as in mca.plm_rsh_agent=ssh
        arguments += filter(None, [f"--{flag}", parameter, value])
    mpi = MPILauncher(mpi_args=arguments, program=_remote_program(settings))
    mpi.n = len(settings.hosts or ())  # 0 means as many as the mapping gives
    # Its own `start` needs a running event loop, which a script's thread may not have.
    return Command(mpi.args, {**os.environ, BOOT_VARIABLE: _json_line(boot)}, "", log)


def through_slurm(boot: Mapping[str, Any], settings: Settings, log: Path) -> Launch:
    """Submit a job with an agent on each of its nodes."""
    from ipyparallel.cluster.launcher import SlurmLauncher

    for key, value in _forwarded_options(settings):
        if key == "gpus-per-task" or (key == "ntasks-per-node" and value != "1"):
            print(
                f"--launcher-option {key}={value}: each node runs one task, which starts all its "
                "ranks. Ask for GPUs with gpus-per-node=N, and for ranks with -n.",
                file=sys.stderr,
            )

    options = {"job-name": "ddp_notebook", "nodes": "1", "output": os.devnull, "no-kill": ""}
    if settings.hosts:
        names = [name for name, _ in settings.hosts]
        options |= {"nodes": str(len(names)), "nodelist": ",".join(names)}
    options |= {**dict(_forwarded_options(settings)), "ntasks-per-node": "1", "no-requeue": ""}
    launcher = SlurmLauncher(
        work_dir=str(log.parent),
        profile_dir=str(log.parent),
        submit_command=["sbatch", "--parsable"]
        + [f"--{key}={value}" if value else f"--{key}" for key, value in options.items()],
        # A node that fails must not take the other nodes' ranks with it.
        batch_template="#!/bin/sh\nexec srun --export=ALL --no-kill --kill-on-bad-exit=0 --wait=0 "
        '--cpu-bind=none ${{SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"}} '
        "{program_and_args}\n",
        program=_remote_program(settings),
        environment={BOOT_VARIABLE: _json_line(boot)},
    )
    return SlurmJob(launcher)


def advice(failure: str) -> str:
    """The next step after a launch has failed with this text, on a line of its own."""
    if "No answer from the notebook" in failure:
        return "\nName an address that the hosts can reach, with --launcher-option address=IP."
    if any(words in failure for words in ("No such file", "not found", "No module named")):
        return "\nEach host needs a Python with ddp_notebook installed. Name it with --python PATH."
    return ""


def host_addresses(settings: Settings) -> list[str]:
    """The hosts' names, as this machine's ssh resolves its aliases."""
    names = [name for name, _ in settings.hosts or ()]
    return [_resolve_ssh_alias(settings, n) for n in names] if settings.launcher == "ssh" else names


def own_address(settings: Settings, peers: Sequence[str] | None) -> str:
    """The address at which the hosts reach this machine. If it is one of them, it has `peers`."""
    if peers is None and (chosen := settings.launcher_options.get("address")):
        with contextlib.suppress(OSError), socket.create_server((chosen, 0)) as listener:
            if (found := str(listener.getsockname()[0])) != "0.0.0.0":
                return found
        raise ArgumentError(f"--launcher-option address={chosen}: give an address of this machine.")
    names = host_addresses(settings) if peers is None else peers
    routes = list(filter(None, map(_route_to, names)))
    if not routes:  # the hosts are unknown: take this machine's name, then the default route
        routes = list(filter(None, map(_route_to, [socket.gethostname(), "198.51.100.1"])))
    return next((route for route in routes if not route.startswith("127.")), "127.0.0.1")


def _route_to(host: str) -> str:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # this only looks the route up, and sends nothing
        return str(probe.getsockname()[0])
    return ""


def _resolve_ssh_alias(settings: Settings, host: str) -> str:
    lines = _output(["ssh", "-G", *_ssh_arguments(settings), "--", host]).splitlines()
    return next((line.split()[1] for line in lines if line.startswith("hostname ")), host)


def _ssh_arguments(settings: Settings) -> list[str]:
    """ssh takes an option's first value, so the user's come first."""
    defaults = [("BatchMode", "yes"), ("ConnectTimeout", "10"), ("ServerAliveInterval", "15")]
    pairs = [*_forwarded_options(settings), *defaults]
    return [
        w
        for k, v in pairs
        for w in (("-F", os.path.abspath(v)) if k == "config" else ("-o", f"{k}={v}"))
    ]


def _forwarded_options(settings: Settings) -> list[tuple[str, str]]:
    return [(k, v) for k, v in settings.launcher_options.items() if k != "address"]


def _program(python: str) -> list[str]:
    return [python, "-P", "-u", "-c", _BOOT]


def _remote_program(settings: Settings, python: str | None = None) -> list[str]:
    """The agent's command. It probes the hardware, so it too needs a library path from `--env`."""
    program = _program(python if python is not None else settings.python or sys.executable)
    env = HASH_SEED | read_at_exec(settings.env)
    return ["env", *(f"{name}={value}" for name, value in env.items()), *program]


def _outside_any_job(env: Mapping[str, str]) -> dict[str, str]:
    """If the notebook is itself a Slurm job, its variables would contradict the new job's."""
    return {k: v for k, v in env.items() if not k.startswith("SLURM_") or k in _SLURM_SITE}


def _json_line(boot: Mapping[str, Any]) -> str:
    return f"{json.dumps(boot)}\n"


def _output(argv: Sequence[str], env: Mapping[str, str] | None = None) -> str:
    try:
        done = subprocess.run(argv, env=env, input="", capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"Cannot run {argv[0]}: {error}") from None
    if done.returncode:
        raise ClusterError(f"{argv[0]} failed: {done.stderr.strip()}")
    return done.stdout.strip()

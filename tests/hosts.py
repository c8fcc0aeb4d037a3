"""Test hosts: network namespaces on a bridge of their own, each with Debian's sshd. Needs root."""

import contextlib
import getpass
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys

import leftovers
import psutil
import pytest
from harness import alive, until

SSHD = "/usr/sbin/sshd"


def sh(*argv):
    return subprocess.check_output(list(map(str, argv)), text=True, stderr=subprocess.STDOUT)


def require(*programs):
    """Skip without these programs or root, unless this run has promised to provide them."""
    missing = [name for name in programs if not shutil.which(name)] + ["root"] * (os.geteuid() != 0)
    if missing and os.environ.get("REQUIRE_MULTIHOST"):
        pytest.fail(f"REQUIRE_MULTIHOST is set, but this needs {missing}")
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")


def end(process):
    process.terminate()
    process.wait(30)


def listening(host, port):
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((host, port)) == 0


class Network(contextlib.ExitStack):
    """Hosts `a` and `b`. Neither sees the notebook's folder, temporary files or /dev/shm."""

    def __init__(self, folder):
        require("ip", "unshare", "ssh", SSHD)
        super().__init__()
        self.folder, self.tag = folder, leftovers.session_name() + secrets.token_hex(2)
        used = sh("ip", "route", "show", "table", "all")
        net = next(
            f"198.18.{n}" for n in range(os.getpid() % 200, 256) if f"198.18.{n}." not in used
        )
        self.ip = {"notebook": f"{net}.1", "a": f"{net}.2", "b": f"{net}.3"}
        self.notebook_folder, self.config = folder / "notebook", folder / "ssh_config"
        self.notebook_folder.mkdir()

    def __enter__(self):
        try:
            self._build()
        except BaseException:
            self.close()
            raise
        return self

    def _build(self):
        folder, tag = self.folder, self.tag
        sh("ip", "link", "add", tag, "type", "bridge")
        self.callback(sh, "ip", "link", "del", tag)
        sh("ip", "addr", "add", f"{self.ip['notebook']}/24", "dev", tag)
        sh("ip", "link", "set", tag, "up")
        for key in ("host", "user"):
            sh("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key)
        (folder / "known_hosts").write_text(f"* {(folder / 'host.pub').read_text()}")
        self.config.write_text(
            "".join(f"Host {name}\n  HostName {self.ip[name]}\n" for name in "ab")
            + f"Host *\n  IdentityFile {folder / 'user'}\n"
            + f"  UserKnownHostsFile {folder / 'known_hosts'}\n"
        )
        os.makedirs("/run/sshd", exist_ok=True)
        for name in "ab":
            self._add_host(name)

    def _add_host(self, name):
        space, folder = f"{self.tag}{name}", self.folder
        sh("ip", "netns", "add", space)
        self.callback(sh, "ip", "netns", "del", space)
        self.callback(self._empty, name)
        sh("ip", "link", "add", space, "type", "veth", "peer", "name", "net0", "netns", space)
        sh("ip", "link", "set", space, "master", self.tag, "up")
        sh("ip", "-n", space, "addr", "add", f"{self.ip[name]}/24", "dev", "net0")
        for link in ("lo", "net0"):
            sh("ip", "-n", space, "link", "set", link, "up")
        (folder / name).mkdir()
        options = {
            "HostKey": folder / "host",
            "AuthorizedKeysFile": folder / "user.pub",
            "StrictModes": "no",
            "PidFile": "none",
            "PasswordAuthentication": "no",
            "SetEnv": f"TMPDIR={folder / name} JUPYTER_RUNTIME_DIR={folder / name}/runtime "
            "PYTHONDONTWRITEBYTECODE=1",
        }
        setup = 'hostname "$0" && mount -t tmpfs none "$1" && mount -t tmpfs none /dev/shm && shift'
        sshd = [SSHD, "-D", "-f", os.devnull, *(f"-o{k}={v}" for k, v in options.items())]
        inside = ["ip", "netns", "exec", space, "unshare", "--uts", "--mount", "sh", "-c"]
        command = [*inside, f'{setup} && exec "$@"', f"host-{name}", self.notebook_folder, *sshd]
        self.callback(end, subprocess.Popen(command))
        until(lambda: listening(self.ip[name], 22), f"sshd on {name}")

    def link(self, name, state):
        sh("ip", "link", "set", f"{self.tag}{name}", state)

    def processes(self, name, everything=False):
        """What runs on a host, apart from sshd."""
        found = []
        for pid in sh("ip", "netns", "pids", f"{self.tag}{name}").split():
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(int(pid))
                found += [process] if everything or not process.name().startswith("sshd") else []
        return alive(found)

    def kill(self, name, everything=False):
        for process in self.processes(name, everything):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)

    def _empty(self, name):
        """Kill until nothing is left, since a process may fork meanwhile and keep the namespace."""

        def is_empty():
            self.kill(name, everything=True)
            return not self.processes(name, everything=True)

        until(is_empty, f"the processes on {name} to end", 30)


@contextlib.contextmanager
def slurm(folder, ip):
    """A one-node Slurm of our own. Yields the variables that lead its commands to it."""
    require("slurmctld", "slurmd", "munged", "sbatch")
    with socket.create_server((ip, 0)) as first, socket.create_server((ip, 0)) as second:
        ports = first.getsockname()[1], second.getsockname()[1]
    (key := folder / "munge.key").write_bytes(secrets.token_bytes(128))
    key.chmod(0o600)
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}({ip})",
        "SlurmctldPort": ports[0],
        "SlurmdPort": ports[1],
        "SlurmUser": getpass.getuser(),
        "AuthInfo": f"socket={folder / 'munge'}",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "ProctrackType": "proctrack/linuxproc",
        "MpiDefault": "none",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "SlurmdParameters": "config_overrides",
        "NodeName": f"node NodeAddr={ip} NodeHostname={host} CPUs=2",
        "PartitionName": "main Nodes=node Default=YES State=UP",
    }
    (conf := folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    env = {"SLURM_CONF": str(conf)}
    files = [f"--{name}-file={folder / f'munge.{name}'}" for name in ("key", "pid", "seed", "log")]
    with contextlib.ExitStack() as stack:

        def start(*argv):
            process = subprocess.Popen(argv, env={**os.environ, **env}, stdout=sys.stderr)
            stack.callback(end, process)

        start("munged", "--foreground", "--force", f"--socket={folder / 'munge'}", *files)
        until((folder / "munge").exists, "munged")
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "node")
        sinfo = ["env", f"SLURM_CONF={conf}", "sinfo", "--noheader", "--format=%T"]
        until(
            lambda: subprocess.run(sinfo, capture_output=True).stdout == b"idle\n", "Slurm's node"
        )
        yield env

"""What the benchmarks share: a real kernel, and comparing contenders in turns.

Everything goes through the kernel, with supervision on. A ratio is the median of the rounds' own
ratios, so it need not be the quotient of the two median times.
"""

import ast
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TORCHRUN += ["--local-addr=127.0.0.1"]
START = "%load_ext ddp_notebook\n%ddp start -n {} --device cpu"


class Kernel:
    """A kernel in a folder of its own. `module` is what Python runs to be one."""

    def __init__(self, module: str = "ipykernel_launcher", **env: str) -> None:
        self.folder = tempfile.TemporaryDirectory()
        self._manager = KernelManager()
        argv = [sys.executable, "-m", module, "-f", "{connection_file}"]
        self._manager._kernel_spec = KernelSpec(
            argv=argv, env={"IPYTHONDIR": self.folder.name, **env}
        )
        with tempfile.TemporaryFile() as chatter:
            self._manager.start_kernel(cwd=self.folder.name, stderr=chatter)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(120)
        self.process = psutil.Process(self._manager.provisioner.pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        descendants = self.descendants()
        self._client.stop_channels()
        self._manager.shutdown_kernel()
        for process in psutil.wait_procs(descendants, 15)[1]:
            process.kill()
        self.folder.cleanup()

    def descendants(self) -> list[psutil.Process]:
        return self.process.children(recursive=True)

    def time(self, code: str, *, fails: bool = False) -> float:
        """Seconds from sending a cell until the kernel is idle again."""
        began = time.perf_counter()
        reply = self._execute(code)
        seconds = time.perf_counter() - began
        assert (reply["status"] == "error") == fails, "\n".join(reply.get("traceback", [code]))
        return seconds

    def value(self, expression: str) -> Any:
        reply = self._execute("import ddp_notebook as dn", user_expressions={"v": expression})
        return ast.literal_eval(reply["user_expressions"]["v"]["data"]["text/plain"])

    def _execute(self, code: str, **options: Any) -> Any:
        return self._client.execute_interactive(
            code, stop_on_error=False, output_hook=lambda _: None, timeout=1800, **options
        )["content"]


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each contender's results. The order is reversed in every other round."""
    results: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def compare(title: str, contenders: Mapping[str, Callable[[], float]], rounds: int) -> None:
    """Print the medians, and the first contender's ratio to each other one, round by round."""
    (first, ours), *peers = in_turns(contenders, rounds).items()
    print(f"{title} ({rounds} rounds): {first} {duration(statistics.median(ours))}", end="")
    for name, theirs in peers:
        low, ratio, high = statistics.quantiles([a / b for a, b in zip(ours, theirs, strict=True)])
        print(f"; {name} {duration(statistics.median(theirs))}, ratio {ratio:.3f}", end="")
        print(f" (quartiles {low:.3f}-{high:.3f})", end="")
    print(flush=True)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def choose(benchmarks: Mapping[str, Callable[[], None]]) -> None:
    """Run those named on the command line, or else all."""
    if unknown := set(sys.argv[1:]) - set(benchmarks):
        sys.exit(f"There is no {', '.join(unknown)}. Choose from {', '.join(benchmarks)}.")
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()

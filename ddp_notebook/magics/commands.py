"""One function for each subcommand, and one for a cell."""

from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from ddp_notebook.cluster import api
from ddp_notebook.cluster.settings import chosen_ranks, numbers, seconds
from ddp_notebook.records.errors import ArgumentError
from ddp_notebook.views.live import prompt_number, show
from ddp_notebook.views.words import unknown_name

_NOT_RUNNING = "No ranks are running. Start them with %ddp start, or run a %%ddp cell."
_LOG_BYTES_FOR_ALL = 1 << 20
_LOG_BYTES_FOR_ONE = 32 << 20


def start(shell: InteractiveShell, **settings: Any) -> None:
    before = api.running()
    if api.start(**settings) is before:
        print(f"Keeping the running ranks: {before.status()._headline()}.")


def status(shell: InteractiveShell) -> None:
    if cluster := api.running():
        show(cluster.status())
    else:
        print(_NOT_RUNNING)


def stop(shell: InteractiveShell) -> None:
    if cluster := api.running():
        cluster.stop()
    print("Stopped the ranks." if cluster else "No ranks are running.")


def restart(shell: InteractiveShell, ranks: str | None, **settings: Any) -> None:
    if api.running() or ranks is not None:
        api.current().restart(ranks=ranks, **settings)
    else:
        api.start(**settings)


def push(shell: InteractiveShell, names: list[str]) -> None:
    for name in names:
        if name not in shell.user_ns:
            raise ArgumentError(f"In the notebook, {unknown_name(name, shell.user_ns)}")
    (api.running() or api.start()).push({name: shell.user_ns[name] for name in names})


def pull(shell: InteractiveShell, names: list[str], rank: int) -> None:
    shell.user_ns.update({name: api.current().pull(name, rank=rank) for name in names})


def sync(shell: InteractiveShell, names: list[str], source: int | None) -> None:
    api.current().sync(*names, source=source)


def splits(shell: InteractiveShell, name: str | None) -> None:
    api.current().splits(name)._show(opened=True)


def logs(shell: InteractiveShell, rank: int | None) -> None:
    fleet = api.current()._live
    ranks = chosen_ranks(rank, len(fleet.ranks), "--rank")
    limit = _LOG_BYTES_FOR_ALL // len(ranks) if rank is None else _LOG_BYTES_FOR_ONE
    sections = []
    for each in ranks:
        text, whole = fleet.logs.read(each, limit)
        more = f"%ddp logs --rank {each}" if rank is None else "the file"
        sections.append(f"Rank {each}, from {fleet.logs.path(each)}")
        sections += [] if whole else [f"… this is only the end; {more} has more …"]
        sections.append(text)
    # As a display: Jupyter's server drops a stream that is this large.
    show(_Verbatim("\n".join(sections)))


def cell(
    shell: InteractiveShell, code: str, ranks: str | None, local: bool, timeout: float | None
) -> None:
    __tracebackhide__ = True
    if ranks is not None:
        numbers(ranks, "--ranks")  # a typo should not cost a start
    seconds(timeout, "--timeout")
    (api.running() or api.start())._run(code, 2, ranks, timeout)
    if local:
        _run_here(shell, code)


class _Verbatim(str):
    def __repr__(self) -> str:
        return str(self)


def _run_here(shell: InteractiveShell, code: str) -> None:
    """Unlike a nested `run_cell`, this fails the magic's own cell, and shows the error once."""
    __tracebackhide__ = True
    source = "\n" + shell.transform_cell(code)
    filename = shell.compile.cache(source, prompt_number() or 0, raw_code=source)
    exec(shell.compile(source, filename, "exec"), shell.user_global_ns, shell.user_ns)

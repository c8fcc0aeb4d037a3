"""Describes and ends kept ranks without attaching to them, and shows what ended ones have left."""

from ddp_notebook.cluster.keeping import format_1
from ddp_notebook.cluster.keeping.kept import ClusterFolder
from ddp_notebook.protocol.greeting import Hello, Welcome
from ddp_notebook.records.errors import ClusterError
from ddp_notebook.views.words import table

_ANSWER_SECONDS = 60.0
_ATTEMPTS = 3  # a coordinator that is started as another takes over ends at once


def status(folder: ClusterFolder) -> str:
    own = folder.connection
    if folder.is_format_1:
        heading = ["rank", "host", "pid", "device"]
        rows = ([rank[key] for key in heading] for rank in folder.document["ranks"])
        return f"{folder.summary()}\n{table([heading, *rows])}"
    if own.is_elsewhere:
        return folder.summary()
    try:
        if welcome := _ask(folder, Hello("status")):
            state, _, rest = welcome.text.partition("\n")
            force = " --force" * state.startswith("attached")
            advice = f"Join them in a notebook with: %ddp attach {own.name}{force}"
            return f"{folder.summary(state)}\n{rest}\n\n{advice}"
    except OSError as error:
        return f"{folder.summary()}\n{error}"
    report = folder.report
    return "\n\n".join(
        [folder.summary("" if report else "ended"), *(report.sections() if report else ())]
    )


def stop(folder: ClusterFolder, *, force: bool) -> str:
    """End the ranks. `force` takes them from a kernel, and forgets those that do not answer."""
    own = folder.connection
    if folder.has_ended:
        folder.home.remove()
        return f"{own.name} had ended. Its report is now removed."
    if own.is_elsewhere and not (folder.is_format_1 and own.hosts):
        doubt = f"{own.name} is on {own.machine}, so stop it there."
    elif folder.is_format_1:
        doubt = format_1.stop(folder, force=force)
    else:
        try:
            welcome = _ask(folder, Hello("stop", force))
        except OSError as error:
            welcome = Welcome(str(error))
        if welcome is None:
            return f"{own.name} had ended. python -m ddp_notebook status {own.name} shows how."
        if welcome.refused:
            raise ClusterError(welcome.text)
        doubt = welcome.text
    if doubt and not force:
        raise ClusterError(f"{doubt} To forget them, add --force.")
    folder.home.remove()
    return f"{doubt} Forgot {own.name}." if doubt else f"Stopped {own.name}."


def _ask(folder: ClusterFolder, hello: Hello) -> Welcome | None:
    """The coordinator's answer, or None if the ranks have ended."""
    for _ in range(_ATTEMPTS):
        try:
            connection = None if folder.has_ended else folder.dial()
        except ClusterError:
            return None
        try:
            return folder.ask(hello, connection, _ANSWER_SECONDS) if connection else None
        except ConnectionError:
            continue
        except TimeoutError:
            break
    raise TimeoutError(f"No answer from the coordinator of {folder.name}.")

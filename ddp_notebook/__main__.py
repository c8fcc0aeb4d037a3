"""`python -m ddp_notebook`: kept ranks, and the doctor, from a terminal."""

import argparse
import sys

from ddp_notebook.cluster.keeping import kept, terminal
from ddp_notebook.records.errors import Refusal

_NONE = "No ranks are kept."


def main() -> None:
    parser = argparse.ArgumentParser("python -m ddp_notebook")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="List your kept ranks.")
    status = commands.add_parser(
        "status", help="Show what kept ranks are doing, or how they ended."
    )
    status.add_argument("name", nargs="?", help="Default: all.")
    stop = commands.add_parser("stop", help="End kept ranks. Their variables are lost.")
    stop.add_argument("name", nargs="?", help="Default: the only ones.")
    forced = "Also if a kernel is attached. Forget them if they do not answer."
    stop.add_argument("--force", action="store_true", help=forced)
    commands.add_parser("doctor", help="Check the setup on new ranks, as %%ddp doctor does.")
    try:
        print(_run(parser.parse_args()))
    except Refusal as error:
        sys.exit(str(error))


def _run(asked: argparse.Namespace) -> object:
    if asked.command == "list":
        return "\n".join(each.summary() for each in kept.everything()) or _NONE
    if asked.command == "status":
        chosen = [kept.find(asked.name)] if asked.name else kept.everything()
        return "\n\n".join(map(terminal.status, chosen)) or _NONE
    if asked.command == "stop":
        return terminal.stop(kept.find(asked.name), force=asked.force)
    from ddp_notebook.cluster.doctor import diagnose

    return diagnose(None)


if __name__ == "__main__":
    main()

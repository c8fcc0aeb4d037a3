"""What a warden runs to get ipyparallel's controller."""

import sys

from ipyparallel.controller import app


def main(arguments: list[str]) -> None:
    """Run it with this command line."""
    sys.argv[1:] = arguments
    app.main()

"""What a warden runs to get ipyparallel's controller."""

import sys

from ipyparallel.controller import app, hub

from ddp_notebook import channel


def main(arguments: list[str]) -> None:
    """Run it with this command line."""
    sys.argv[1:] = arguments
    # The hub would remember each request until it saw the reply, which goes by the side channel.
    hub.Hub.dispatch_monitor_traffic = lambda *_: None
    channel.retry_slowly()
    app.main()

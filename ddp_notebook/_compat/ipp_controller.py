"""The entry point of the process that runs ipyparallel's controller."""

import sys

from ipyparallel.controller import app, hub

from ddp_notebook._compat import ipp_client


def main(arguments: list[str]) -> None:
    sys.argv[1:] = arguments
    # The hub would remember each request until it saw the reply, which goes by the side channel.
    # It still hears of heartbeats, without which a stock client would find no engines.
    dispatch = hub.Hub.dispatch_monitor_traffic
    hub.Hub.dispatch_monitor_traffic = lambda own, frames: (
        dispatch(own, frames) if frames[0] == b"heartmonitor" else None
    )
    ipp_client.retry_slowly()
    app.main()

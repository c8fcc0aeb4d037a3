"""Numbered messages over sockets that break."""

import random
import socket
import threading

import pytest
from harness import until

from ddp_notebook.protocol.link import Link


def connect(links, heard):
    """Join two links. Returns one of the sockets, and the threads that read."""
    ends, lasts = socket.socketpair(), [link.received for link in reversed(links)]

    def read(link, end, into):
        with end, end.makefile("rb") as file:
            into.extend(link.messages(end, file))

    for link, end, last in zip(links, ends, lasts, strict=True):
        link.plug(end, last)
    threads = [threading.Thread(target=read, args=e) for e in zip(links, ends, heard, strict=True)]
    for thread in threads:
        thread.start()
    return threads


@pytest.mark.parametrize("seed", range(5))
def test_no_message_is_lost_repeated_or_reordered_when_the_socket_breaks(seed):
    rng, links, heard, sent = random.Random(seed), (Link(), Link()), ([], []), ([], [])
    for last_round in [False] * 10 + [True]:
        threads = connect(links, heard)
        for _ in range(rng.randrange(30)):
            side = rng.randrange(2)
            sent[side].append((len(sent[side]), rng.randbytes(rng.choice([0, 10, 400_000]))))
            links[side].send(sent[side][-1])
        if last_round:
            until(lambda: [*map(len, heard)] == [*map(len, sent[::-1])], "all messages")
        rng.choice(links).unplug()
        for thread in threads:
            thread.join()
    assert heard == sent[::-1]


def test_a_peer_that_reads_nothing_holds_up_nobody():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        (link := Link()).plug(ours, 0)
        assert not link.is_behind
        for _ in range(20):
            link.send(bytes(1 << 20))
        assert link.is_behind
        link.unplug()

"""The side channel, with no ranks."""

from harness import until


def test_the_side_channel_ignores_a_peer_without_the_key(tmp_path):

    import zmq

    from ddp_notebook import channel
    from ddp_notebook.coordinator.rpc.transport import Transport
    from ddp_notebook.records.launch import Address

    heard = []
    board = Transport(
        tmp_path / ("too long for a Unix socket" * 5),
        None,
        lambda identity, message: heard.append(identity),
    )
    board.start()
    context = zmq.Context()
    stranger = channel.connect(context, Address(board.address.url, zmq.curve_keypair()[0]), "other")
    dropped = stranger.get_monitor_socket(zmq.EVENT_DISCONNECTED)
    stranger.send(channel.dumps("hello"))
    assert dropped.poll(60_000)
    friend = channel.connect(context, board.address, "friend")
    friend.send(channel.dumps("hello"))
    until(lambda: heard, "the friend's message")
    assert heard == ["friend"]
    context.destroy(linger=0)
    board.close()

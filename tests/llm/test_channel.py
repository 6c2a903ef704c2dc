import shutil
import tracemalloc

import numpy as np
import pytest
import zmq

from crosswind.llm.channel import Channel


@pytest.fixture
def connect():
    """Each call gives a client's end and an engine's end, which have met."""
    channels = []

    def connect():
        channels.extend([client := Channel(), engine := Channel(client.folder)])
        assert client.outgoing.poll(10_000, zmq.POLLOUT)
        return client, engine

    yield connect
    for channel in channels:
        channel.close()
        shutil.rmtree(channel.folder, ignore_errors=True)


def receive(channel):
    assert channel.incoming.poll(10_000)
    return channel.receive()


def test_large_arrays_are_not_copied_on_either_side(connect):
    (client, engine), pixels = connect(), np.ones((1024, 4096), np.uint8)
    tracemalloc.start()
    client.send([pixels])
    (received,), (_, peak) = receive(engine), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(received, pixels) and received.flags.writeable and peak < pixels.nbytes / 4


def test_arrays_of_any_size_and_order_pass_a_relay(connect):
    (client, relay_in), (relay_out, engine) = connect(), connect()
    large = np.arange(60_000.0).reshape(200, 300)
    arrays = [large, np.arange(3), large.T, large[:, ::2], np.empty(0), large]
    for message in (arrays, "next"):
        client.send(message)
        relay_out.send_encoded(relay_in.receive_encoded(10_000))
    received = receive(engine)
    assert all(np.array_equal(got, sent) and got.flags.aligned for got, sent in zip(received, arrays, strict=True))
    assert receive(engine) == "next"

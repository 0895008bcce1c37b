"""Large transfers take another way through the relay and the forwarder than small ones."""

import asyncio
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandctl.gateway.inside import forwarder
from sandctl.gateway.relay import relay

CONTENT = os.urandom(8 << 20)


def by_relay(near, far):
    for end in (near, far):
        end.setblocking(False)
    asyncio.run(relay(near, far))


def by_forwarder(near, far):
    ends = [forwarder._End(near), forwarder._End(far)]
    ends[0].other, ends[1].other = reversed(ends)
    while any(end.events for end in ends):
        for end in ends:
            end.advance()


@pytest.mark.linux
@pytest.mark.parametrize("carry", [by_relay, by_forwarder])
@pytest.mark.parametrize("splices", [True, False])
def test_each_byte_arrives_once_and_in_order_though_the_reader_is_slow(carry, splices, monkeypatch):
    spliced, splice = [], os.splice
    monkeypatch.setattr(os, "splice", lambda *given, **flags: spliced.append(1) or splice(*given, **flags))
    monkeypatch.setattr(forwarder, "_pipe", [])
    if splices:
        forwarder._open_pipe()
    else:
        monkeypatch.setattr("sandctl.gateway.relay._splice", lambda *given: None)
    spliced.clear()
    (sender, near), (far, reader), received = socket.socketpair(), socket.socketpair(), bytearray()
    with sender, near, far, reader, ThreadPoolExecutor() as pool:
        reader.shutdown(socket.SHUT_WR)
        carrying = pool.submit(carry, near, far)
        pool.submit(lambda: (sender.sendall(CONTENT), sender.shutdown(socket.SHUT_WR)))
        while data := reader.recv(100_000):
            received += data
            time.sleep(0.001)
        carrying.result()
    for descriptor in forwarder._pipe:
        os.close(descriptor)
    assert (received == CONTENT, bool(spliced)) == (True, splices)

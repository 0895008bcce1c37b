"""Which transport a container gets."""

import queue
from contextlib import closing

import pytest

from sandctl.channel import bootstrap
from sandctl.channel.connections import Connections
from sandctl.channel.multiplexed import Multiplexed
from sandctl.channel.plain.transport import Plain
from sandctl.channel.resident import wire
from sandctl.engine.protocol import STDOUT


class Process:
    """An exec that sends these chunks, where None is its end, and then waits."""

    def __init__(self, *chunks):
        self._chunks = queue.SimpleQueue()
        for chunk in chunks:
            self._chunks.put(chunk)
        self.read = self._chunks.get

    def write(self, data):
        pass

    def close(self):
        self._chunks.put(None)


class Faltering:
    """An engine on which the resident program ends without a word, so many times."""

    def __init__(self, failures):
        self.failures = failures

    def exec(self, container_id, argv, **options):
        if argv != bootstrap.ARGV:
            return Process()
        self.failures -= 1
        return Process(None if self.failures >= 0 else (STDOUT, wire.frame(wire.HELLO, 0)))


@pytest.mark.parametrize(("failures", "kind"), [(0, Multiplexed), (1, Multiplexed), (2, Plain)])
def test_one_failed_start_does_not_pass_for_an_image_without_python(failures, kind):
    with closing(Connections(Faltering(failures))) as connections:
        transport = connections.to("one")
        assert isinstance(transport, kind)
        assert connections.to("one") is transport

"""Which transport a container gets."""

import queue
from contextlib import closing
from unittest.mock import call, patch

import pytest

from sandctl.channel import bootstrap
from sandctl.channel.connections import Connections
from sandctl.channel.multiplexed import Multiplexed
from sandctl.channel.plain.transport import Plain
from sandctl.channel.resident import wire
from sandctl.core import Core
from sandctl.engine.protocol import STDOUT
from support.world import Recorder, until


class Process:
    """An exec that sends these chunks, where None is its end, and then answers each line as a guard does."""

    def __init__(self, *chunks, code=None):
        self._chunks = queue.SimpleQueue()
        self._is_guard = not chunks
        for chunk in chunks:
            self._chunks.put(chunk)
        self.read = self._chunks.get
        self.exit_code = lambda: code

    take_socket = close_stdin = staticmethod(lambda: None)

    def write(self, data):
        if self._is_guard:
            self._chunks.put((STDOUT, b"." * data.count(b"\n")))

    def close(self):
        self._chunks.put(None)


class Faltering:
    """An engine on which the resident program ends without a word, so many times."""

    def __init__(self, failures, code=1):
        self.failures = failures
        self.code = code

    def exec(self, container_id, argv, **options):
        if argv != bootstrap.ARGV:
            return Process()
        self.failures -= 1
        return Process(None if self.failures >= 0 else (STDOUT, wire.frame(wire.HELLO, 0)), code=self.code)


@pytest.fixture
def connect():
    """Gives a function that asks for the transport, and the log."""

    def arrange(engine):
        connections = Connections(core, engine, log := Recorder())
        return lambda: core.run(connections.to("one")), log.events

    with closing(Core()) as core:
        yield arrange


@pytest.mark.parametrize(("failures", "kind"), [(0, Multiplexed), (1, Multiplexed), (2, Plain)])
def test_one_failed_start_does_not_pass_for_an_image_without_python(connect, failures, kind):
    transport, warnings = connect(Faltering(failures, code=127))
    assert (isinstance(transport(), kind), transport() is transport(), warnings) == (True, True, [])


def test_falling_back_for_any_other_cause_warns_once_and_lasts_only_until_the_program_starts(
    connect, monkeypatch
):
    monkeypatch.setattr("sandctl.channel.connections._FIRST_RETRY", 0.001)
    transport, warnings = connect(Faltering(5))
    assert isinstance(transport(), Plain)
    until(lambda: isinstance(transport(), Multiplexed))
    assert ["did not start" in warning["event"] for warning in warnings] == [True]


@pytest.mark.parametrize("is_in_use", [True, False])
def test_a_successors_stream_is_opened_ahead_only_if_its_predecessor_had_one(fake_world, is_in_use):
    fake_world.apply()
    with fake_world.controller() as controller:
        connections = controller.context.connections
        if is_in_use:
            controller.core.run(connections.to(fake_world.current().id))
        fake_world.write(docker={"env": {"A": "b"}})
        with fake_world.busy(), patch.object(connections, "open_ahead") as open_ahead:
            controller.core.run(controller.reconcile(controller.source.load(), wait=False))
        assert open_ahead.call_args_list == [call(fake_world.current().id)] * is_in_use

import time

import pytest


class VirtualClock:
    def __init__(self):
        self.time = time.time()

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds


@pytest.fixture
def quick(fake_world, monkeypatch):
    """The fake, with no process, no wait for the disk, and no real time."""
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    fake_world.engine.runs_commands = False
    fake_world.clock = VirtualClock()
    fake_world.engine.now = fake_world.clock.now
    return fake_world

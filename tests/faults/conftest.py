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
def quick(fake_world):
    """The fake, with no process and no real time."""
    fake_world.engine.runs_commands = False
    fake_world.clock = VirtualClock()
    fake_world.engine.now = fake_world.clock.now
    return fake_world

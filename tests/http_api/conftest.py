import pytest

from support.http_api import KEY, OTHER
from support.world import until


@pytest.fixture
def declare(real_world):
    def write(image=None, env=None, listen="127.0.0.1:0", **keys):
        api = {"listen": listen, "keys": {"one": {"key": KEY}, "other": {"key": OTHER}}}
        docker = {"image": image or real_world.outside.base, "env": env or {}}
        real_world.write(controller={"api": api}, docker=docker, **keys)

    return write


@pytest.fixture
def point_sdks(real_world, monkeypatch):
    def at_the_watcher():
        served = "http://" + until(lambda: real_world.cli("status", "--json").json["watcher"].get("api"))
        for name, value in {"API_URL": served, "SANDBOX_URL": served, "API_KEY": KEY}.items():
            monkeypatch.setenv(f"E2B_{name}", value)
        return served

    return at_the_watcher


@pytest.fixture
def watcher(real_world, declare):
    declare()
    return real_world.manager()


@pytest.fixture
def url(watcher, point_sdks):
    return point_sdks()

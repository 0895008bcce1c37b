import pytest

from support.http_api import KEY, OTHER
from support.world import until


@pytest.fixture
def declare(real_world):
    def write(image=None, env=None, workdir="/home/user", **keys):
        api = {"listen": "127.0.0.1:0", "keys": {"one": {"key": KEY}, "other": {"key": OTHER}}}
        docker = {"workdir": workdir, "image": image or real_world.outside.base, "env": env or {}}
        real_world.write(controller={"api": api}, docker=docker, **keys)

    return write


@pytest.fixture
def url(real_world, declare, monkeypatch):
    declare()
    real_world.manager()
    served = "http://" + until(lambda: real_world.cli("status", "--json").json["watcher"].get("api"))
    for name, value in {"API_URL": served, "SANDBOX_URL": served, "API_KEY": KEY}.items():
        monkeypatch.setenv(f"E2B_{name}", value)
    return served

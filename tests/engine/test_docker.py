"""What is the Docker adapter's own."""

import socket

import pytest

from sandctl.engine.docker.adapter import DockerEngine
from sandctl.engine.docker.images import follow_pull
from sandctl.errors import EngineUnavailable, ImageError


def test_an_engine_that_never_answers_times_out_clearly(project):
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind("silent.sock")
        silent.listen()
        with pytest.raises(EngineUnavailable, match="did not answer in time"):
            DockerEngine("unix:///proc/self/cwd/silent.sock", read_timeout=0.1).containers({})


def test_a_pull_adds_up_its_layers_and_raises_an_error_in_the_stream():
    def downloading(layer, current, total):
        return {"id": layer, "status": "Downloading", "progressDetail": {"current": current, "total": total}}

    lines = []
    messages = [
        downloading("a", 1e6, 4e6),
        downloading("b", 1e6, 2e6),
        {"id": "a", "status": "Download complete"},
        {"error": "denied"},
    ]
    with pytest.raises(ImageError, match="denied"):
        follow_pull(messages, lines.append)
    assert lines == ["1.0 of 4.0 MB", "2.0 of 6.0 MB", "5.0 of 6.0 MB"]


def test_a_container_run_from_a_committed_sandbox_is_not_taken_for_ours(real_world):
    world, api = real_world, real_world.outside.api
    world.apply()
    snapshot = world.outside.fresh_tag()
    api.commit(world.current().id, *snapshot.rsplit(":", 1))
    copy = api.create_container(snapshot, host_config=api.create_host_config(network_mode="none"))["Id"]
    try:
        assert "sandctl.instance" in api.inspect_container(copy)["Config"]["Labels"]
        assert world.settle() == []
        assert world.cli("down", "--force").code == 0
        assert api.inspect_container(copy)["State"]["Status"] == "created"
    finally:
        api.remove_container(copy, force=True)

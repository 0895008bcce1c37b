"""Private storage that Docker or Podman keeps, for an engine that does not share sandctl's files."""

import pytest

from sandctl import SandboxFailed
from sandctl.engine.docker import host
from sandctl.engine.docker.adapter import DockerEngine

VOLUME = {"storage": "volume"}


def volumes(world):
    listed = world.outside.api.volumes(
        {"label": f"sandctl.instance={world.manager(watch=False)._controller.state.instance.id}"}
    )
    return sorted(one["Name"].rpartition("-")[2] for one in listed["Volumes"] or ())


@pytest.mark.parametrize(
    "any_world",
    [
        pytest.param("docker", marks=[pytest.mark.engine, pytest.mark.users]),
        pytest.param("podman", marks=pytest.mark.engine),
    ],
    indirect=True,
)
def test_its_files_outlive_its_containers_follow_its_user_and_go_with_a_purge(any_world):
    world = any_world
    world.apply(controller=VOLUME)
    assert world.run("mkdir -m 700 own && echo kept | tee own/file >~/file") == (0, "")
    world.apply(controller=VOLUME, docker={"user": "4321:4321"})
    assert world.run("cat own/file ~/file && touch own/new") == (0, "kept\nkept")
    assert (volumes(world), list(world.state.glob("sandboxes/*/*"))) == (["home", "workspace"], [])
    world.cli("down", "--purge", "--force")
    assert volumes(world) == []


def test_storage_that_exists_stays_where_it_is(fake_world):
    world = fake_world
    world.apply()
    world.run("echo folder >file")
    world.apply({"main": {}, "new": {}}, VOLUME)
    world.run("echo volume >file", "agent:new")
    world.apply({"main": {}, "new": {}}, {"storage": "bind"})
    assert [world.run("cat file", key)[1] for key in ("agent:main", "agent:new")] == ["folder", "volume"]
    assert [path.read_text() for path in world.state.rglob("file")] == ["folder\n"]


def test_volumes_on_another_engine_are_never_replaced_by_empty_ones(fake_world):
    world = fake_world
    world.apply(controller=VOLUME)
    world.engine.remove(world.current().id)
    world.engine.address, world.engine.volumes = "fake://other", type(world.engine.volumes)()
    with pytest.raises(SandboxFailed, match="its files are on the engine at fake://, not fake://other"):
        world.use("agent:main")
    assert "on another engine, so they are not deleted" in world.cli("rm", "--purge", "--force").err


def test_in_one_of_the_engines_containers_only_what_is_mounted_at_its_own_path_is_shared(
    real_world, tmp_path, monkeypatch
):
    for name in ("same", "other"):
        (tmp_path / name).mkdir()
    real_world.apply(docker={"binds": [f"{tmp_path}/same:{tmp_path}/same:ro", f"{tmp_path}/other:/data:ro"]})
    assert real_world.engine.capabilities().shares(f"{tmp_path}/other")
    (tmp_path / "mountinfo").write_text(real_world.run("grep /etc/ /proc/self/mountinfo")[1])
    monkeypatch.setattr(host, "_MOUNTS", tmp_path / "mountinfo")
    assert DockerEngine().capabilities().shared == (f"{tmp_path}/same",)

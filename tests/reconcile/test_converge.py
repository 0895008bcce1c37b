"""Creating, leaving alone, healing and pruning."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import yaml

from sandctl.errors import EngineUnavailable
from support.world import brief, changed


def test_each_scope_declares_its_sandboxes(world):
    agents = {
        "solo": {},
        "chatty": {"sandbox": {"scope": "session", "sessions": ["Review", "telegram:dm:1"]}},
        "one": {"sandbox": {"scope": "shared"}},
        "two": {"sandbox": {"scope": "shared"}},
        "bare": {"sandbox": {"mode": "off"}},
        "remote": {"sandbox": {"backend": "ssh"}},
    }
    world.apply(agents)
    assert world.running() == ["agent:chatty:review", "agent:chatty:telegram:dm:1", "agent:solo", "shared"]


def test_a_plan_writes_nothing_and_is_what_reconcile_does(world):
    world.write({"a": {}, "b": {}})
    planned = world.plan()
    assert (world.counted.writes, list((world.folder.parent / "home").iterdir())) == ([], [])
    assert world.reconcile() == [action | {"outcome": "done"} for action in planned]


@pytest.mark.every_case
def test_a_second_reconcile_writes_nothing(world):
    world.apply(
        {"a": {}, "b": {"sandbox": {"workspaceAccess": "rw"}}},
        docker={"setupCommand": "true", "initCommand": "true"},
    )
    world.counted.writes.clear()
    assert (world.settle(), world.counted.writes) == ([], [])


def test_a_pass_with_nothing_to_do_lists_once_unless_it_has_a_lease_to_delete(fake_world, monkeypatch):
    def listings():
        with monkeypatch.context() as patch:
            patch.setattr(
                fake_world.engine, "containers", listing := Mock(wraps=fake_world.engine.containers)
            )
            assert fake_world.settle() == []
        return listing.call_count

    fake_world.apply({"a": {}, "b": {}})
    assert listings() == 1
    (abandoned := fake_world.state / "locks/leases/gone").parent.mkdir(exist_ok=True)
    abandoned.touch()
    assert (listings(), abandoned.exists()) == (2, False)


def test_reordering_keys_spelling_out_defaults_and_changing_prune_keep_the_containers(world):
    world.apply(docker={"memory": "1g", "env": {"A": "1", "B": "2"}})
    ids = world.ids()
    spelled = {
        "env": {"B": 2, "A": 1},
        "memory": "1024m",
        "network": "none",
        "capDrop": ["all"],
        "tmpfs": ["/run", "/tmp/", "/var/tmp"],
    }
    world.path.write_text(
        yaml.safe_dump(yaml.safe_load(world.policy(scope="agent", docker=spelled)), sort_keys=True)
    )
    assert world.settle() == []
    world.counted.writes.clear()
    world.write(docker=spelled, prune={"idleHours": 1}, top={"tools": {"deny": ["exec"]}})
    (action,) = world.reconcile()
    assert (action["action"], changed(action)) == (
        "update",
        {"prune.idleHours": "same", "tools.deny": "revokes"},
    )
    assert (world.settle(), world.counted.writes, world.ids()) == ([], [], ids)


@pytest.mark.every_case
def test_a_killed_paused_or_removed_container_heals_with_its_files(world):
    world.apply()
    world.run("echo kept > file")
    for damage, cure in (
        (world.outside.kill, "start"),
        (world.outside.pause, "start"),
        (world.engine.remove, "create"),
    ):
        damage(world.current().id)
        assert world.settle() == [f"{cure} agent:main"]
        assert world.run("cat file") == (0, "kept")


@pytest.mark.parametrize("remade", [False, True])
def test_a_deleted_socket_folder_heals(world, remade):
    world.apply()
    folder = world.mounted("/run/sandctl")
    folder.rename(folder.with_name("elsewhere"))
    if remade:
        folder.mkdir()
    assert world.settle() == ["recreate agent:main"]
    assert (world.mounted("/run/sandctl").is_dir(), world.settle()) == (True, [])


@pytest.mark.every_case
def test_a_workspace_that_is_cloned_afresh_is_mounted_afresh(world):
    world.apply(workspaceAccess="rw")
    (world.folder / "workspace").rename(world.folder / "before")
    assert world.settle() == []
    (world.folder / "workspace").mkdir()
    (world.folder / "workspace/new").write_text("cloned")
    assert world.settle() == ["recreate agent:main"]
    assert world.run("cat new") == (0, "cloned")


def test_an_agent_that_is_no_longer_declared_is_pruned_and_its_files_wait_for_it(world):
    world.apply({"stays": {}, "goes": {}})
    world.run("echo kept > file", "agent:goes")
    sockets = world.mounted("/run/sandctl", "agent:goes")
    assert world.apply({"stays": {}}) == ["prune agent:goes"]
    assert (world.states(), sockets.exists()) == ({"agent:stays": "running"}, False)
    world.apply({"stays": {}, "goes": {}})
    assert world.run("cat file", "agent:goes") == (0, "kept")


def test_a_change_of_scope_moves_to_the_new_sandboxes_and_says_why(world):
    world.apply({"a": {}, "b": {}})
    world.write({"a": {}, "b": {}}, scope="shared")
    actions = world.reconcile()
    assert brief(actions) == ["create shared", "prune agent:a", "prune agent:b"]
    assert "scope of agent a is shared" in actions[1]["reason"]
    assert world.running() == ["shared"]


def test_with_the_ledger_lost_the_same_containers_are_kept(world):
    world.apply(scope="session", sessions=["declared"])
    assert world.cli("start", "--session", "claimed").code == 0
    assert world.cli("start", "--user", "ann", "--chat", "1").code == 0
    ids = world.ids()
    for path in world.state.glob("ledger.db*"):
        path.unlink()
    assert (world.settle(), world.settle(), world.ids()) == ([], [], ids)
    assert list(world.states().values()) == ["running"] * 3


@pytest.mark.every_case
def test_two_instances_on_one_engine_never_disturb_each_other(world):
    other = world.sibling("other")
    world.apply()
    other.apply()
    assert "test" in other.log.named("starting a new instance")[-1]["others on this engine"]
    ids = other.ids()
    world.apply(docker={"env": {"A": "1"}})
    world.apply(mode="off")
    assert world.cli("down", "--purge", "--force").code == 0
    assert (world.ids(), other.ids(), other.running(), other.settle()) == ([], ids, ["agent:main"], [])


def test_a_stranger_under_our_name_is_left_alone(real_world):
    world, api = real_world, real_world.outside.api
    world.apply()
    name = world.current().name
    world.engine.remove(world.current().id)
    stranger = api.create_container(
        world.outside.base, name=name, host_config=api.create_host_config(network_mode="none")
    )["Id"]
    try:
        (action,) = world.reconcile()
        assert (action["outcome"], name in action["error"], world.ids()) == ("failed", True, [])
        assert world.cli("down", "--force").code == 0
        assert api.inspect_container(stranger)["Name"] == f"/{name}"
    finally:
        api.remove_container(stranger, force=True)


def test_reconciles_on_several_threads_create_each_container_once(world):
    world.write({name: {} for name in "abcd"})
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: world.settle(), range(3)))
    assert (world.counted.writes.count("create"), len(world.running())) == (4, 4)


def test_two_reconciling_processes_create_each_container_once(real_world):
    real_world.write({name: {} for name in "abcdef"}, docker={"setupCommand": "echo ran >> log"})
    processes = [real_world.spawn("reconcile") for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert [real_world.run("cat log", key) for key in real_world.running()] == [(0, "ran")] * 6


def test_one_sandboxs_failure_holds_up_no_other(world):
    world.write(
        {"bad": {"sandbox": {"docker": {"binds": ["./absent:/data"]}}}, "good": {}},
        controller={"rollout": {"maxParallel": 1}},
    )
    bad, good = world.reconcile()
    assert (bad["outcome"], good["outcome"], (world.folder / "absent").exists()) == ("failed", "done", False)
    assert "absent does not exist" in bad["error"]


def test_a_failed_listing_removes_nothing(fake_world):
    fake_world.apply()
    ids = fake_world.ids()

    def fail(verb):
        raise EngineUnavailable("down")

    fake_world.write(mode="off")
    fake_world.engine.before, before = fail, fake_world.engine.before
    with pytest.raises(EngineUnavailable):
        fake_world.reconcile()
    fake_world.engine.before = before
    assert fake_world.ids() == ids


@pytest.mark.every_case
def test_a_limit_changed_by_hand_is_put_back_in_place(world):
    world.apply(docker={"memory": "256m"})
    ids, limits = world.ids(), world.engine.inspect(world.current().id).limits
    world.engine.update(ids[0], replace(limits, memory=2**30, swap=2**30, pids=9999))
    (action,) = world.reconcile()
    assert [(c["field"], c["from"], c["to"]) for c in action["changes"]] == [
        ("docker.memory", "1g", "256m"),
        ("docker.pidsLimit", 9999, 1024),
    ]
    assert (world.ids(), world.engine.inspect(ids[0]).limits) == (ids, limits)


def test_a_limit_that_does_not_read_back_is_an_error(fake_world):
    engine = fake_world.engine
    inspect = engine.inspect
    engine.inspect = lambda name: replace(inspect(name), limits=replace(inspect(name).limits, pids=0))
    fake_world.write()
    (action,) = fake_world.reconcile()
    assert ("did not apply docker.pidsLimit" in action["error"], fake_world.ids()) == (True, [])


def test_storage_stays_where_it_is_when_the_root_moves(world):
    world.apply(workspaceRoot="first")
    world.run("echo kept > file")
    world.apply({"main": {}, "new": {}}, workspaceRoot="second", docker={"env": {"A": "1"}})
    assert world.run("cat file") == (0, "kept")
    assert world.mounted(key="agent:new").is_relative_to(world.folder / "second")
    shutil.rmtree(world.folder / "first")
    assert world.settle() == ["recreate agent:main"]

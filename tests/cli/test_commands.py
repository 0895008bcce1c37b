"""What the commands print, and how they exit."""

import os
import socket
import subprocess
import sys

import pytest

from sandctl import InvalidSelection
from support.cli import sandctl

NEED_AN_ENGINE = [
    ["plan"],
    ["reconcile"],
    ["list"],
    ["status"],
    ["start"],
    ["recreate", "--all", "--force"],
    ["images", "build", "base"],
]


def test_a_plan_names_each_field_and_what_it_does_to_access(fake_world):
    world = fake_world
    (world.folder / "data").mkdir()
    world.apply({"work": {}, "old": {}, "same": {}}, docker={"env": {"TOKEN": "one-secret"}})
    work = {"docker": {"memory": "4g", "network": "bridge", "env": {"TOKEN": "two-secret"}}}
    world.write(
        {"work": {"sandbox": work}, "review": {}, "same": {}}, docker={"env": {"TOKEN": "one-secret"}}
    )
    with world.busy("agent:work"):
        ran = world.cli("plan", "--exit-code")
    assert (ran.code, ran.out.splitlines()) == (
        3,
        [
            "~ agent:work    recreate  busy: running work finishes on the old container",
            "      docker.env.TOKEN  (changed)                        forces recreate",
            "      docker.network    none -> bridge   widens access   forces recreate",
            "      docker.memory     2g -> 4g",
            "+ agent:review  create    declared at sandctl.yaml:19",
            "      docker.env.TOKEN  + (set)   widens access",
            "- agent:old     prune     no longer declared: agent old is not in the policy; workspace kept",
            "",
            "1 to create, 1 to recreate, 1 to prune, 1 unchanged.",
        ],
    )
    assert world.cli("reconcile", "--dry-run", "--json").json == world.cli("plan", "--json").json
    assert world.cli("reconcile").out.endswith("1 created, 1 recreated, 1 pruned, 1 unchanged.\n")
    ran = world.cli("plan", "--exit-code", "--json")
    assert (ran.code, ran.json) == (0, {"actions": []})


@pytest.mark.every_case
def test_list_shows_each_sandbox_and_whether_it_matches_the_file(world):
    world.apply({"a": {}, "b": {}})
    world.write(
        {
            "a": {"sandbox": {"docker": {"image": world.outside.image()}}},
            "b": {"sandbox": {"docker": {"cpus": 0.5}}},
        }
    )
    listed = world.cli("list", "--json").json
    first = world.current("agent:a")
    assert listed["browsers"] == []
    assert listed["containers"][0] | {"lastUsedAtMs": 0} == {
        "containerName": first.name,
        "sessionKey": "agent:a",
        "agentId": "a",
        "userId": None,
        "chatId": None,
        "running": True,
        "busy": False,
        "state": "stale",
        "reason": "docker.image changed",
        "image": world.outside.base,
        "imageMatch": False,
        "configHash": first.labels["sandctl.hash"],
        "configMatch": True,
        "socket": "unserved",
        "disk": {"used": None, "limit": None},
        "snapshots": {"count": 0, "size": 0},
        "storageError": None,
        "createdAtMs": first.created_at * 1000,
        "lastUsedAtMs": 0,
    }
    header, one, two = world.cli("list").out.splitlines()[:3]
    assert header.split()[:6] == ["NAME", "STATE", "IMAGE", "MATCHES", "AGE", "IDLE"]
    assert (one.split()[:5], two.split()[3:5]) == (
        [first.name, "stale", world.outside.base, "no:", "image"],
        ["no:", "config"],
    )


def test_looking_at_an_instance_that_never_ran_makes_nothing(fake_world):
    fake_world.write(docker={"env": {"A": "${UNSET}"}})
    assert fake_world.cli("list", "--json").json == {"containers": [], "browsers": []}
    assert fake_world.cli("down", "--force").code == fake_world.cli("status").code == 0
    assert (fake_world.cli("stop").code, fake_world.state.exists()) == (1, False)


@pytest.mark.parametrize("command", ["plan", "reconcile", "list", "status", "validate"])
def test_mode_off_says_there_is_nothing_to_manage_and_which_key_turns_it_on(fake_world, command):
    fake_world.write(mode="off")
    ran = fake_world.cli(command)
    assert (ran.code, "nothing to manage" in ran.out, "agents.defaults.sandbox.mode" in ran.out) == (
        0,
        True,
        True,
    )


def test_list_status_stop_and_down_need_no_variables(world, monkeypatch):
    monkeypatch.setenv("TOKEN", "a-secret")
    world.apply(docker={"env": {"A": "${TOKEN}"}})
    monkeypatch.delenv("TOKEN")
    for command in (["list"], ["status"], ["stop"], ["start"], ["down", "--force"]):
        ran = world.cli(*command)
        assert (ran.code, ran.err) == (0, "")
    assert (world.ids(), world.states()) == ([], {})


def test_recreate_replaces_only_what_is_selected(world):
    world.apply({"a": {"sandbox": {"scope": "session", "sessions": ["x", "y"]}}, "b": {}})
    for flags, keys in (
        (["--session", "agent:a:x"], ["agent:a:x"]),
        (["--agent", "a"], ["agent:a:x", "agent:a:y"]),
        (["--session", "agent:b:anything"], ["agent:b"]),
        (["--all"], ["agent:a:x", "agent:a:y", "agent:b"]),
    ):
        before = world.ids()
        assert world.cli("recreate", "--force", *flags).code == 0
        assert sorted(c.labels["sandctl.key"] for c in world.containers() if c.id not in before) == keys
    assert (world.cli("recreate", "--force").code, world.cli("recreate", "--agent", "z", "--force").code) == (
        2,
        1,
    )


@pytest.mark.parametrize("command", [["recreate", "--all"], ["rm"], ["down"]])
def test_with_no_terminal_what_destroys_is_refused_without_force(fake_world, command):
    fake_world.apply()
    ids = fake_world.ids()
    ran = fake_world.cli(*command)
    assert (ran.code, "--force" in ran.err, fake_world.ids()) == (2, True, ids)


@pytest.mark.parametrize(("answer", "code", "left"), [(b"n\n", 1, 1), (b"y\n", 0, 0)])
def test_on_a_terminal_it_asks_first(real_world, answer, code, left):
    real_world.apply()
    ours, theirs = os.openpty()
    os.write(ours, answer)
    assert (real_world.spawn("down", stdin=theirs).wait(), len(real_world.ids())) == (code, left)
    os.close(ours)
    os.close(theirs)


def test_a_user_alone_selects_all_of_their_sandboxes(world):
    world.apply(scope="session")
    for user, chat in (("ann", "1"), ("ann", "2:b"), ("bob", "1")):
        world.cli("start", "--user", user, "--chat", chat)
    keys = [entry["sessionKey"] for entry in world.cli("list", "--user", "ann", "--json").json["containers"]]
    assert keys == ["chat:main:ann:1", "chat:main:ann:2%3Ab"]
    storage = [world.mounted(key=key) for key in keys]
    assert world.cli("rm", "--session", keys[1], "--force").code == 0
    assert [folder.exists() for folder in storage] == [True, True]
    assert world.cli("rm", "--user", "ann", "--purge", "--force").code == 0
    assert (list(world.states()), [folder.exists() for folder in storage]) == (
        ["chat:main:bob:1"],
        [False, False],
    )


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "Set agents.defaults.sandbox.mode to all"),
        (["--agent", "nobody"], "agent nobody is not in the policy"),
        (["--agent", "b", "--session", "agent:a:x"], "belongs to agent a"),
        (["--user", "ann"], "a user and a chat together"),
    ],
)
def test_a_selection_that_names_no_sandbox_is_refused(fake_world, flags, said):
    fake_world.write({"a": {}, "b": {}}, mode="non-main", scope="session")
    ran = fake_world.cli("start", *flags)
    assert (ran.code, said in ran.err, fake_world.ids()) == (2, True, [])


def test_down_is_undone_by_reconcile_but_not_by_a_watcher(world):
    world.apply()
    assert world.cli("down", "--force").out == "agent:main: removed\n"
    assert world.settle() == ["create agent:main"]
    with world.watching():
        assert world.cli("down", "--force").code == 0
        assert (world.settle(), world.ids()) == ([], [])


def test_images_build_tags_the_recipe(world):
    tag = world.outside.fresh_tag()
    assert world.cli("images", "build", "base", "--tag", tag, "--json").json == {
        "image": tag,
        "id": world.engine.image_id(tag),
    }
    assert "choose one of: base" in world.cli("images", "build", "nothing").err


@pytest.mark.parametrize("command", NEED_AN_ENGINE, ids=lambda command: command[0])
def test_no_engine_is_one_message_with_the_fix(project, command):
    (project / "sandctl.yaml").write_text("agents: {defaults: {sandbox: {mode: all}}}")
    ran = sandctl(*command)
    assert (ran.code, ran.text.count("start Docker, or set DOCKER_HOST")) == (1, 1)


def test_no_permission_on_the_socket_is_one_message_with_the_fix(project):
    (project / "sandctl.yaml").write_text("agents: {defaults: {sandbox: {mode: all}}}")
    # Root passes any permission check, unless it gives up the capability to.
    plain = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    with socket.socket(socket.AF_UNIX) as locked:
        locked.bind("locked.sock")
        locked.listen()
        os.chmod("locked.sock", 0)
        environ = os.environ | {"DOCKER_HOST": "unix:///proc/self/cwd/locked.sock"}
        ran = subprocess.run(
            [*plain, sys.executable, "-m", "sandctl", "plan"], env=environ, capture_output=True, text=True
        )
    assert (ran.returncode, len(ran.stderr.splitlines())) == (1, 1)
    assert "no permission" in ran.stderr
    assert "usermod -aG docker" in ran.stderr


@pytest.mark.parametrize("text", [None, "", "agents: [", "agents: {defaults: {sandbox: {mode: al}}}"])
def test_a_bad_file_is_one_message_and_removes_nothing(world, text):
    world.apply()
    ids = world.ids()
    world.path.unlink() if text is None else world.path.write_text(text)
    for command in ("plan", "reconcile"):
        ran = world.cli(command)
        assert (ran.code, len(ran.err.splitlines()), "sandctl.yaml" in ran.err, world.ids()) == (
            2,
            1,
            True,
            ids,
        )


def test_the_config_flag_works_before_and_after_the_command(fake_world):
    fake_world.write()
    moved = fake_world.path.rename(fake_world.folder / "other.yaml")
    assert sandctl("-c", moved, "plan").out == sandctl("plan", "--config", moved).out != ""
    assert "sandctl init" in sandctl("plan").err


def test_version_and_help():
    assert sandctl("--version").out.startswith("sandctl 0.")
    assert "reconcile" in sandctl("--help").out
    for command in ([], ["plan"], ["images"], ["images", "build"]):
        shown = sandctl(*command, "--help").out
        assert ("--help" in shown, "<bool>" in shown) == (True, False)


def test_a_misspelt_name_key_does_not_hide_the_instance(fake_world):
    fake_world.apply()
    fake_world.path.write_text(fake_world.path.read_text().replace("name:", "nmae:"))
    ran = fake_world.cli("list", "--json")
    assert (len(ran.json["containers"]), "did you mean name?" in ran.err) == (1, True)


def test_a_file_that_includes_one_that_has_run_is_told_how_to_keep_its_sandboxes(fake_world):
    fake_world.apply()
    wrapper = fake_world.folder / "wrapper.yaml"
    wrapper.write_text("{$include: sandctl.yaml, controller: {name: other}}")
    assert "set controller.name to test" in fake_world.cli("plan", "-c", wrapper).err
    wrapper.write_text("{$include: sandctl.yaml, controller: {name: test}}")
    assert fake_world.cli("plan", "-c", wrapper, "--exit-code").code == 0


def test_openclaws_further_tool_filters_are_not_passed_over_in_silence(fake_world):
    fake_world.write({"a": {"tools": {"allow": ["read"]}}}, top={"tools": {"profile": "messaging"}})
    fixes = {
        warning["message"].split()[-1] for warning in fake_world.cli("validate", "--json").json["warnings"]
    }
    assert fixes == {"tools.sandbox.tools.allow", "agents.list[0].tools.sandbox.tools.allow"}


def test_a_chat_is_explained_and_listed_by_its_ids_and_missing_ids_get_no_sandbox(fake_world):
    fake_world.write()
    manager, ids = fake_world.manager(watch=False), ("--user", "bo@example.org", "--chat", "1", "--json")
    key = manager.get_or_create("bo@example.org", "1").key
    assert fake_world.cli("explain", *ids).json["sandbox"]["key"] == key
    assert fake_world.cli("list", *ids).json["containers"][0]["userId"] == "bo@example.org"
    with pytest.raises(InvalidSelection):
        manager.get_or_create(None, None)

import json
import os

import pytest

from policy.writing import agent, docker, sandbox, tools, write
from sandctl_policy.diff import diff, load_pair
from support.cli import sandctl

UNSAFE = {"dangerouslyAllowHostAccess": True}


def actions(old, new, names=("old.yaml", "new.yaml")):
    return diff(*load_pair(write(old, names[0]), write(new, names[1]), {}))


def accesses(old, new, field):
    return [c["access"] for action in actions(old, new) for c in action["changes"] if c["field"] == field]


def summary(found):
    return [(action["action"], action["key"]) for action in found]


@pytest.mark.parametrize(
    ("key", "narrow", "wide"),
    [
        ("network", "none", "bridge"),
        ("network", "bridge", "host"),
        ("readOnlyRoot", True, False),
        ("capDrop", ["ALL"], []),
        ("capDrop", ["ALL"], ["NET_RAW"]),
        ("capDrop", ["CHOWN", "NET_RAW"], ["NET_RAW"]),
        ("user", "1000", "root"),
        ("binds", [], ["/srv/a:/a:ro"]),
        ("binds", ["/srv/a:/a:ro"], ["/srv/a:/a"]),
        ("seccompProfile", "/srv/strict.json", "unconfined"),
        ("apparmorProfile", "strict", "unconfined"),
        ("runtime", "runsc", "runc"),
        ("dangerouslyAllowHostAccess", False, True),
    ],
    ids=str,
)
def test_a_container_setting_widens_one_way_and_revokes_the_other(key, narrow, wide):
    narrow, wide = (docker(**UNSAFE | {key: value}) for value in (narrow, wide))
    assert accesses(narrow, wide, f"docker.{key}") == ["widens"]
    assert accesses(wide, narrow, f"docker.{key}") == ["revokes"]


@pytest.mark.parametrize(
    ("field", "narrow", "wide"),
    [
        ("mode", sandbox(), sandbox(mode="non-main")),
        ("mode", sandbox(mode="non-main"), sandbox(mode="off")),
        ("scope", sandbox(scope="session"), sandbox()),
        ("scope", sandbox(), sandbox(scope="shared")),
        ("backend", sandbox(), sandbox(backend="ssh")),
        ("workspace", sandbox(), sandbox(workspaceAccess="ro")),
        ("workspaceAccess", sandbox(workspaceAccess="ro"), sandbox(workspaceAccess="rw")),
        ("docker.env.KEY", sandbox(), docker(env={"KEY": "x"})),
        ("tools.allow", sandbox(), sandbox() | tools(alsoAllow=["deploy"])),
        ("tools.allow", sandbox(), sandbox() | tools(allow=[])),
        ("tools.deny", sandbox() | tools(deny=["exec"]), sandbox() | tools(deny=[])),
        ("tools.deny", sandbox() | {"tools": {"deny": ["exec"]}}, sandbox()),
        ("agents", sandbox(agent("a"), scope="shared"), sandbox(agent("a"), agent("b"), scope="shared")),
    ],
)
def test_a_sandbox_setting_widens_one_way_and_revokes_the_other(field, narrow, wide):
    assert accesses(narrow, wide, field) == ["widens"]
    assert accesses(wide, narrow, field) == ["revokes"]


@pytest.mark.parametrize(
    ("field", "old", "new"),
    [
        ("docker.memory", sandbox(), docker(memory="4g")),
        ("docker.image", sandbox(), docker(image="example.org/a")),
        ("docker.env.KEY", docker(env={"KEY": "1"}), docker(env={"KEY": "2"})),
        ("docker.env.LANG", sandbox(), docker(env={})),
        ("docker.runtime", sandbox(), docker(runtime="runc")),
        ("backend", sandbox(), sandbox(backend="podman")),
    ],
)
def test_other_changes_leave_access_the_same(field, old, new):
    assert accesses(old, new, field) == ["same"]


@pytest.mark.parametrize(
    ("field", "old", "new"),
    [
        ("docker.binds", docker(binds=["/srv/a:/x"]), docker(binds=["/srv/b:/x"])),
        ("docker.network", docker(network="internal"), docker(network="bridge")),
        ("workspace", *(sandbox({"id": "a", "workspace": path}, workspaceAccess="rw") for path in "ab")),
    ],
)
def test_a_move_to_another_folder_or_network_both_revokes_and_widens(field, old, new):
    assert accesses(old, new, field) == ["revokes", "widens"]


def test_a_new_agent_that_opts_out_of_the_sandbox_widens_access():
    assert accesses(sandbox(agent("a")), sandbox(agent("a"), agent("b", mode="off")), "mode") == ["widens"]


def test_joining_the_shared_sandbox_changes_nobodys_tools():
    (action,) = actions(sandbox(agent("a"), scope="shared"), sandbox(agent("a"), agent("b"), scope="shared"))
    assert [change["field"] for change in action["changes"]] == ["agents"]


def test_a_change_to_one_sharers_tools_names_that_agent_and_that_tool():
    old, new = (
        sandbox(agent("a"), agent("b") | own, scope="shared") for own in ({}, tools(alsoAllow=["deploy"]))
    )
    (action,) = actions(old, new)
    assert [(c["field"], c["to"], c["access"]) for c in action["changes"]] == [
        ("tools.allow[b]", "deploy", "widens")
    ]


def test_each_sandbox_gets_the_action_that_its_change_needs():
    old = sandbox(agent("same"), agent("live"), agent("fixed"), agent("gone"), agent("each", scope="session"))
    new = sandbox(
        agent("same"),
        agent("live", docker={"cpus": 2}),
        agent("fixed", docker={"workdir": "/src"}),
        agent("fresh", docker={"network": "bridge"}),
        agent("each", scope="session", idleTimeout="1h"),
    )
    found = actions(old, new | {"controller": {"maxContainers": 5}})
    assert summary(found) == [
        ("update", "controller"),
        ("update", "agent:live"),
        ("recreate", "agent:fixed"),
        ("create", "agent:fresh"),
        ("update", "agent:each:*"),
        ("prune", "agent:gone"),
    ]
    assert [(c["field"], c["access"]) for c in found[3]["changes"]] == [("docker.network", "widens")]


def with_unset_variables(name):
    unset = f"${{{name}}}"
    keys = (
        "image",
        "memory",
        "memorySwap",
        "cpus",
        "pidsLimit",
        "readOnlyRoot",
        "user",
        "network",
        "workdir",
    )
    container = dict.fromkeys((*keys, "seccompProfile", "dangerouslyAllowHostAccess"), unset) | {
        "binds": [f"{unset}:/a", f"{unset}:/b", "~/.aws:/aws:ro"],
        "ulimits": {"nofile": {"soft": unset, "hard": 9}},
        "setupCommand": ["a", unset],
    }
    box = dict.fromkeys(("mode", "scope", "idleTimeout", "alwaysOn", "workspaceRoot"), unset)
    document = sandbox({"id": "main", "workspace": "."}, workspaceAccess="rw", docker=container, **box)
    return document | {"controller": dict.fromkeys(("stateDir", "maxContainers", "resync"), unset)}


def test_diff_needs_no_variables_even_in_typed_fields():
    assert actions(with_unset_variables("A"), with_unset_variables("A")) == []
    found = actions(with_unset_variables("A"), with_unset_variables("B"))
    moves = {c["field"]: (c["from"], c["to"]) for action in found for c in action["changes"]}
    assert moves["docker.memory"] == moves["controller.resync"] == ("${A}", "${B}")
    assert "docker.ulimits.nofile" in moves


@pytest.mark.parametrize("key", ["network", "user", "readOnlyRoot", "seccompProfile", "apparmorProfile"])
def test_a_value_that_cannot_be_known_is_flagged_for_the_reviewer(key):
    assert accesses(sandbox(), docker(**{key: "${UNSET}"}), f"docker.{key}") == ["widens"]


RELATIVE = sandbox(
    workspaceAccess="rw", docker={"binds": ["data:/data:ro"], "seccompProfile": "profile.json"}
)


def test_two_checkouts_differ_only_in_what_was_edited():
    for folder in ("base", "head"):
        write(RELATIVE, f"{folder}/parts/box.yaml")
        write({}, f"{folder}/parts/profile.json")
    top, names = {"$include": "parts/box.yaml"}, ("base/sandctl.yaml", "head/sandctl.yaml")
    assert actions(top, top, names) == []
    write({"defaultAction": "SCMP_ACT_ALLOW"}, "head/parts/profile.json")
    (action,) = actions(top, top, names)
    assert {change["field"] for change in action["changes"]} == {"docker.seccompProfile"}


def test_a_lone_copy_of_the_old_file_borrows_the_new_ones_neighbours():
    write(RELATIVE, "app/box.yaml")
    write({}, "app/profile.json")
    write("CPUS=2", "app/.env")
    top = docker(cpus="${CPUS}") | {"$include": "box.yaml"}
    assert actions(top, top, ("copies/old.yaml", "app/sandctl.yaml")) == []


def test_a_file_that_both_include_stays_where_it_is():
    top = {"$include": write(sandbox(workspaceAccess="rw"), "host/openclaw.json")}
    assert actions(top, top, ("old.yaml", "app/sandctl.yaml")) == []


def test_the_old_file_may_be_a_pipe():
    write(RELATIVE, "app/box.yaml")
    new = write(docker(cpus=2) | {"$include": "box.yaml"}, "app/sandctl.yaml")
    reading, writing = os.pipe()
    with open(writing, "w") as pipe:
        pipe.write("$include: box.yaml\n")
    with open(reading):
        ran = sandctl("diff", f"/dev/fd/{reading}", new, "--json")
    change = {"field": "docker.cpus", "from": 1, "to": 2, "access": "same", "forcesRecreate": False}
    action = {"action": "update", "resource": "sandbox", "key": "agent:main", "reason": "", "busy": False}
    assert ran.json == {"actions": [action | {"changes": [change]}]}


def test_the_text_names_each_field_and_its_effect():
    ran = sandctl("diff", write(sandbox(), "old.yaml"), write(docker(network="bridge", memory="4096m")))
    assert ran.code == 0
    assert [" ".join(line.split()) for line in ran.out.splitlines()] == [
        "~ agent:main recreate",
        "docker.network none -> bridge widens access forces recreate",
        "docker.memory 2g -> 4g",
        "",
        "1 to recreate.",
    ]


def test_exit_code_tells_changes_from_none_and_from_a_bad_file():
    old = write(docker(memory="1g"), "old.yaml")
    same = write(json.dumps(docker(memory="1024MB")), "same.json")
    assert sandctl("diff", old, same, "--exit-code").code == 0
    assert sandctl("diff", old, write(sandbox()), "--exit-code").code == 3
    for pair in ([old, "gone.yaml"], ["gone.yaml", old]):
        ran = sandctl("diff", *pair, "--exit-code")
        assert (ran.code, ran.out) == (2, "")
        assert "gone.yaml" in ran.err

import json

import pytest

from policy.writing import SANDBOX, agent, allows, load, sandbox, sandbox_yaml, setting, spec, tools, write
from sandctl_policy.explain import explain
from sandctl_policy.policy import Policy
from sandctl_policy.spec import Limits, Mount
from sandctl_policy.targets import Targets


def test_the_built_in_sandbox_is_closed_and_limited():
    found = spec(load(sandbox()))
    assert (found.image, found.prefix, found.network) == ("sandctl-base:latest", "sandctl-", "none")
    assert (found.read_only_root, found.cap_drop, found.host_mounts) == (True, ("ALL",), [])
    assert found.limits == Limits(memory=2**31, swap=2**31, cpus=1, pids=1024)


def test_an_agents_value_beats_the_defaults_which_beat_the_built_in():
    policy = load(
        sandbox(agent("a", docker={"cpus": 3, "readOnlyRoot": False}), agent("b"), docker={"cpus": 2})
    )
    assert [setting(policy, "docker.cpus", name) for name in "ab"] == [3, 2]
    assert [setting(policy, "docker.readOnlyRoot", name) for name in "ab"] == [False, True]


def test_env_and_ulimits_merge_binds_concatenate_and_other_lists_are_replaced():
    under = {"env": {"A": "1", "B": "1"}, "ulimits": {"nofile": 1, "nproc": 1}, "binds": ["/srv/a:/a"]}
    over = {"env": {"B": "2"}, "ulimits": {"nproc": {"soft": 2, "hard": 3}}, "binds": ["/srv/b:/b:ro"]}
    policy = load(sandbox(agent("a", docker=over | {"tmpfs": []}), docker=under | {"tmpfs": ["/x"]}))
    assert setting(policy, "docker.env") == {"A": "1", "B": "2"}
    assert setting(policy, "docker.ulimits") == {"nofile": "1:1", "nproc": "2:3"}
    assert setting(policy, "docker.binds") == ["/srv/a:/a:rw", "/srv/b:/b:ro"]
    assert setting(policy, "docker.tmpfs") == []


def test_an_agents_env_merges_over_the_built_in_one():
    policy = load(sandbox(agent("a", docker={"env": {"A": "1"}})))
    assert setting(policy, "docker.env") == {"LANG": "C.UTF-8", "A": "1"}


def test_a_bind_repeated_by_an_agent_is_one_mount():
    binds = {"binds": ["/srv/a:/a"]}
    assert spec(load(sandbox(agent("main", docker=binds), docker=binds))).binds == ("/srv/a:/a:rw",)


@pytest.mark.parametrize(
    ("defaults", "own", "scope"),
    [
        ({"perSession": True}, {}, "session"),
        ({"perSession": True}, {"perSession": False}, "shared"),
        ({"scope": "agent"}, {"perSession": True}, "agent"),
        ({"perSession": False}, {"scope": "session"}, "session"),
    ],
)
def test_scope_at_either_level_beats_per_session(defaults, own, scope):
    assert setting(load(sandbox(agent("a", **own), **defaults)), "scope") == scope


def test_under_shared_scope_an_agent_keeps_its_mode_access_and_tools_but_not_its_container():
    own = agent("a", mode="non-main", workspaceAccess="ro", docker={"cpus": 3}, prune={"idleHours": 1})
    policy = load(sandbox(own | tools(deny=["exec"]), scope="shared"))
    keys = ("mode", "workspaceAccess", "docker.cpus", "prune.idleHours")
    assert [setting(policy, key) for key in keys] == ["non-main", "ro", 1, 24]
    assert not allows(policy.default_agent, "exec")


def test_a_shared_sandbox_gets_the_narrowest_access_to_the_default_agents_workspace(project):
    agents = [agent("a", workspaceAccess="rw"), agent("b", workspaceAccess="ro"), agent("c", mode="off")]
    policy = load(
        sandbox(*agents, {"id": "d", "default": True, "sandbox": {"scope": "agent"}}, scope="shared")
    )
    assert spec(policy, "shared").host_mounts == [Mount(f"{project}/workspace", "/agent", False)]


def test_a_chat_never_gets_to_write_the_agents_workspace(project):
    policy = load(sandbox(workspaceAccess="rw"))
    assert spec(policy).host_mounts == [Mount(f"{project}/workspace", "/workspace", True)]
    assert spec(policy, "chat:main:u:c").host_mounts == [Mount(f"{project}/workspace", "/agent", False)]


def test_the_defaults_workspace_is_the_default_agents_alone(project):
    agents = {"defaults": {"workspace": "desk"}, "list": [{"id": "a"}, {"id": "b", "default": True}]}
    policy = load({"agents": agents})
    assert [found.workspace.value for found in policy.agents.values()] == [
        f"{project}/workspace-a",
        f"{project}/desk",
    ]


def test_sandboxes_are_declared_by_mode_and_scope():
    policy = load(
        sandbox(
            agent("own"),
            agent("off", mode="off"),
            agent("one", scope="shared"),
            agent("two", scope="shared"),
            agent(
                "each", scope="session", mode="non-main", sessions=["Review", "main", "agent:each:slack:C1"]
            ),
            agent("later", scope="session"),
        )
    )
    assert list(Targets(policy).declared) == [
        "agent:own",
        "shared",
        "agent:each:review",
        "agent:each:slack:C1",
    ]


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("agent:gone", "agent gone is not in the policy"),
        ("agent:off", "its mode is off"),
        ("chat:off:u:c", "its mode is off"),
        ("agent:own:review", "the scope of agent own is agent"),
        ("agent:each", "the scope of agent each is session"),
        ("agent:each:main", "not sandboxed under non-main"),
        ("shared", "no sandboxed agent has scope shared"),
        ("nonsense", "not a sandbox's key"),
    ],
)
def test_a_sandbox_that_the_policy_does_not_allow_is_refused_with_the_reason(key, reason):
    policy = load(
        sandbox(agent("own"), agent("off", mode="off"), agent("each", scope="session", mode="non-main"))
    )
    assert reason in Targets(policy).refusal(key)


def test_every_value_remembers_its_source():
    part = write("\n\ndocker: {cpus: 2}\n", "part.yaml")
    text = (
        sandbox_yaml("mode: all", "scope: ${SCOPE}")
        + "  list:\n    - {id: a, sandbox: {$include: part.yaml}}\n"
    )
    policy = load(text, SCOPE="session", SANDCTL_MEMORY="1g")
    found = explain(policy)["settings"]
    in_file = {"source": "file", "file": policy.path}
    assert found["mode"] == {"value": "all", **in_file, "line": 4, "key": f"{SANDBOX}.mode"}
    assert found["scope"] == {
        "value": "session",
        **in_file,
        "line": 5,
        "key": f"{SANDBOX}.scope",
        "variable": "SCOPE",
    }
    assert [found["docker.cpus"][name] for name in ("file", "line")] == [part, 3]
    assert found["docker.cpus"]["key"] == "agents.list[0].sandbox.docker.cpus"
    assert [found["docker.memory"][name] for name in ("value", "source", "variable")] == [
        "1g",
        "variable",
        "SANDCTL_MEMORY",
    ]
    assert found["idleTimeout"] == {"value": "30m", "source": "default"}


def test_a_restored_policy_needs_neither_its_files_nor_its_variables(project, monkeypatch):
    write({"defaultAction": "SCMP_ACT_ERRNO"}, "profile.json")
    policy = load(
        sandbox(workspaceAccess="rw", docker={"env": {"A": "${V}"}, "seccompProfile": "profile.json"}), V="1"
    )
    stored = json.dumps(policy.dump())
    for path in project.iterdir():
        path.unlink()
    monkeypatch.chdir("/")
    monkeypatch.setenv("HOME", "/elsewhere")
    restored = Policy.restore(json.loads(stored))
    assert spec(restored) == spec(policy)
    assert restored.controller == policy.controller


def test_the_fingerprint_follows_files_and_variables():
    document = sandbox(docker={"cpus": "${N}"})
    first = load(document, N="1").fingerprint
    assert load(document, N="1", UNRELATED="x").fingerprint == first
    assert load(document, N="2").fingerprint != first
    assert load(document | {"_comment": "x"}, N="1").fingerprint != first

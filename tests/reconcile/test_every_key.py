"""For every key in the schema: a change and a reconcile give what a fresh start on the changed file gives.

Each key must also declare its effect here, so a key that does nothing can't join the schema unnoticed.
"""

import json
import platform
import re
from functools import reduce
from types import SimpleNamespace

import pytest

from sandctl_policy.errors import PolicyError
from sandctl_policy.load import load_policy
from sandctl_policy.schema.keys import POLICY
from support.engines import IS_APART
from support.world import merged

ALLOW = {"docker.dangerouslyAllowHostAccess": True}
NATIVE = f"linux/{platform.machine()}"
BROWSING = {"browser.enabled": True}
BUILDING = {"docker.build.context": "../image"}
CHECKED = {"healthCheck.command": "true"}
PROFILE = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir"], "action": "SCMP_ACT_ERRNO"}]}

# key: (new value, effect, other sandbox keys that both files hold)
SANDBOX = {
    "mode": ("off", "prune"),
    "scope": ("shared", "create prune"),
    "perSession": (False, "create prune"),
    "workspaceAccess": ("ro", "recreate"),
    "workspaceRoot": ("boxes", "explain"),
    "backend": ("ssh", "prune"),
    "idleTimeout": ("1h", "update"),
    "alwaysOn": (True, "update"),
    "sessions": (["one", "two"], "create", {"scope": "session", "sessions": ["one"]}),
    "docker.image": ("IMAGE", "recreate"),
    "packages.apt": (["jq"], "create recreate"),
    "packages.pip": (["six"], "create recreate"),
    "packages.npm": (["json5"], "create recreate"),
    "docker.build.context": ("../image", "create recreate"),
    "docker.build.dockerfile": ("Other", "create recreate", BUILDING),
    "docker.build.args": ({"A": "1"}, "create recreate", BUILDING),
    "healthCheck.command": ("true", "update"),
    "healthCheck.timeout": ("1m", "update", CHECKED),
    "healthCheck.interval": ("1m", "update", CHECKED),
    "healthCheck.failures": (9, "update", CHECKED),
    "docker.platform": (NATIVE, "recreate"),
    "docker.containerPrefix": ("box-", "recreate"),
    "docker.workdir": ("/work", "recreate"),
    "docker.readOnlyRoot": (False, "recreate"),
    "docker.tmpfs": (["/tmp:size=8m"], "recreate"),
    "docker.network": ("bridge", "recreate"),
    "docker.user": ("1234:1234", "recreate"),
    "docker.capDrop": (["NET_RAW"], "recreate"),
    "docker.env": ({"A": "1"}, "recreate"),
    "docker.setupCommand": ("touch set-up", "recreate"),
    "docker.initCommand": ("touch initialised", "recreate"),
    "docker.pidsLimit": (99, "update"),
    "docker.memory": ("3g", "update"),
    "docker.memorySwap": ("3g", "update"),
    "docker.cpus": (0.5, "update"),
    "docker.ulimits": ({"nofile": {"soft": 100, "hard": 200}}, "recreate"),
    "docker.seccompProfile": ("../profile.json", "recreate"),
    "docker.apparmorProfile": ("unconfined", "recreate", ALLOW),
    "docker.runtime": ("io.containerd.runc.v2", "recreate"),
    "docker.dns": (["192.0.2.53"], "recreate"),
    "docker.extraHosts": (["files.example.org:192.0.2.10"], "recreate"),
    "docker.binds": (["../data:/data:ro"], "recreate"),
    "docker.dangerouslyAllowHostAccess": (False, "refused", ALLOW | {"docker.apparmorProfile": "unconfined"}),
    "allowUsers": (["root"], "recreate"),
    "disk": ("1g", "update"),
    "seed": ("../data", "update"),
    "snapshots.every": ("1h", "create update"),
    "snapshots.keep": (3, "update"),
    "snapshots.exclude": (["node_modules"], "update"),
    "snapshots.maxSize": ("1g", "update"),
    "pool": (1, "create", {"scope": "session"}),
    "egress.allow": (["example.org"], "update"),
    "credentials": (["model"], "update"),
    "browser.enabled": (True, "create", BROWSING | {"browser.enabled": False}),
    "browser.image": ("IMAGE", "recreate", BROWSING),
    "browser.containerPrefix": ("web-", "recreate", BROWSING),
    "browser.headless": (True, "recreate", BROWSING),
    "browser.enableNoVnc": (False, "recreate", BROWSING),
    "browser.noVncEnabled": (False, "recreate", BROWSING),
    "browser.autoStart": (False, "prune", BROWSING),
    "browser.autoStartTimeoutMs": (99_000, "update", BROWSING),
    "browser.cdpPort": (9333, "recreate", BROWSING),
    "browser.vncPort": (5999, "recreate", BROWSING),
    "browser.noVncPort": (6099, "recreate", BROWSING),
    "browser.network": ("bridge", "recreate", BROWSING),
    "browser.binds": (["../data:/data:ro"], "recreate", BROWSING),
    "prune.idleHours": (1, "update"),
    "prune.maxAgeDays": (1, "update"),
    "prune.workspaceDays": (1, "update"),
}
TOOLS = {
    "deny": (["exec"], "update"),
    "sandbox.tools.allow": (["read"], "update"),
    "sandbox.tools.alsoAllow": (["browser"], "update"),
    "sandbox.tools.deny": (["read"], "update"),
    "elevated.enabled": (False, "explain"),
    "elevated.allowFrom": ({"irc": ["*"]}, "explain"),
}
TOP = {
    "controller.name": ("renamed", "instance"),
    "controller.stateDir": ("state", "instance"),
    "controller.sockets": ("tunnel", "recreate"),
    "controller.storage": ("volume", "recreate"),
    "controller.ipcDir": ("sockets", "recreate"),
    "controller.maxContainers": (1, "stop", {"scope": "session", "sessions": ["one", "two"]}),
    "agents.defaults.workspace": ("../data", "recreate", {"workspaceAccess": "ro"}),
    "session.scope": ("global", "explain", {"mode": "non-main"}),
    "env": ({"LEVEL": "2"}, "recreate", {"docker.env": {"A": "${LEVEL}"}}),
    "credentials": ({"model": {"hosts": ["other.example.org"]}}, "update", {"credentials": ["model"]}),
    "hostTools": ({"status": {"command": ["true"]}}, "update"),
    "mcpServers": ({"status": {"url": "https://example.org/mcp"}}, "update"),
    "channels": ({"slack": {}}, "explain"),
    "plugins.enabled": (False, "explain"),
    "plugins.allow": (["other"], "explain"),
    "plugins.deny": (["irc"], "explain"),
    "plugins.entries": ({"irc": {"enabled": False}}, "explain"),
}
AGENT = {
    "id": ("other", "create prune"),
    "default": (False, "recreate", {"workspaceAccess": "ro"}),
    "workspace": ("../data", "recreate", {"workspaceAccess": "ro"}),
}
PLACED = "test_a_change_of_placement_is_planned_and_replaces_the_pod_with_its_files"
# These change when, where or how fast, not what. The named test shows each at work.
TIMING = {
    "controller.backend": ("docker", "test_each_scope_declares_its_sandboxes"),
    "controller.kubernetes.context": ("it", "test_files_are_never_left_behind_by_a_change_of_engine"),
    "controller.kubernetes.namespace": ("other", "test_files_are_never_left_behind_by_a_change_of_engine"),
    "controller.kubernetes.storageClass": ("fast", "test_a_pod_that_has_to_wait_is_listed_with_its_reason"),
    "controller.kubernetes.storage": ("1g", "test_a_pod_is_restricted_and_holds_no_secret_in_the_open"),
    "controller.kubernetes.reserve": (
        1,
        "test_a_predecessor_is_drained_first_where_there_is_no_room_for_both",
    ),
    "controller.kubernetes.allowUnenforcedNetworkPolicy": (
        True,
        "test_a_cluster_that_does_not_enforce_the_policy_is_refused",
    ),
    "controller.kubernetes.nodeSelector": ({"pool": "agents"}, PLACED),
    "controller.kubernetes.tolerations": ([{"operator": "Exists"}], PLACED),
    "controller.kubernetes.imagePullSecrets": (["registry"], PLACED),
    "controller.rollout.startTimeout": ("1m", "test_a_pod_that_has_to_wait_is_listed_with_its_reason"),
    "controller.rollout.canary": (1, "test_reconcile_stays_through_the_canarys_time"),
    "controller.rollout.canaryTime": ("1s", "test_reconcile_stays_through_the_canarys_time"),
    "controller.rollout.maxFailures": (9, "test_with_no_canary_it_halts_after_max_failures"),
    "controller.rollout.historyLimit": (
        9,
        "test_history_is_bounded_keeps_the_last_good_and_down_gives_its_images_back",
    ),
    "controller.rollout.buildTimeout": (
        "1m",
        "test_a_context_is_watched_and_a_build_that_fails_or_hangs_changes_no_sandbox",
    ),
    "controller.metrics": ("127.0.0.1:9464", "test_the_watcher_serves_metrics_and_health"),
    "controller.api.listen": (
        "127.0.0.1:0",
        "test_a_stream_outlives_an_edit_a_move_of_the_api_and_its_watcher",
    ),
    "controller.api.tls.cert": ("cert.pem", "test_tls_can_be_turned_on_while_it_runs"),
    "controller.api.tls.key": ("key.pem", "test_tls_can_be_turned_on_while_it_runs"),
    "controller.api.behindProxy": (
        True,
        "test_a_policy_that_would_serve_it_unsafely_is_refused_and_no_key_is_shown",
    ),
    "controller.api.keys": (
        {"a": {"key": "k" * 16}},
        "test_every_route_refuses_a_missing_key_and_another_agents",
    ),
    "controller.upstreamProxy": (
        "proxy.example.org:3128",
        "test_allowed_traffic_goes_through_it_and_nothing_else",
    ),
    "controller.audit.commands": (True, "test_each_command_and_file_call_is_one_event"),
    "controller.resync": ("5s", "test_the_resync_finds_what_no_event_announces"),
    "controller.rollout.maxParallel": (
        1,
        "test_max_parallel_bounds_changes_and_a_slow_setup_gives_up_its_place",
    ),
    "controller.rollout.drainTimeout": ("1m", "test_a_drain_ends_at_its_timeout"),
    "controller.rollout.revokeTimeout": (
        "1s",
        "test_a_later_revocation_reaches_a_container_that_is_already_draining",
    ),
    "controller.rollout.removalGrace": (
        "1s",
        "test_an_agent_that_returns_within_the_grace_keeps_its_container",
    ),
    "controller.rollout.setupTimeout": ("1m", "test_a_slow_setup_is_ended_at_its_deadline"),
}

OWN = {
    **AGENT,
    **{f"sandbox.{k}": v for k, v in SANDBOX.items()},
    **{f"tools.{k}": v for k, v in TOOLS.items()},
}
EFFECTS = {
    **TOP,
    **{key: (value, "timing") for key, (value, _) in TIMING.items()},
    **{f"tools.{key}": effect for key, effect in TOOLS.items()},
    **{f"agents.defaults.sandbox.{key}": effect for key, effect in SANDBOX.items()},
    **{f"agents.list.{key}": effect for key, effect in OWN.items()},
    **{f"agents.entries.{key}": effect for key, effect in OWN.items() if key != "id"},
}


def schema_keys(schema, prefix=""):
    for name, child in schema["properties"].items():
        inner = (
            child.get("items")
            if name == "list"
            else child.get("additionalProperties")
            if prefix + name == "agents.entries"
            else child
        )
        if inner.get("properties"):
            yield from schema_keys(inner, f"{prefix}{name}.")
        elif not (child.get("x-unused") or child.get("x-served")):  # tests/policy/test_served.py has those
            yield prefix + name


def nested(key, value):
    return reduce(lambda inner, name: {name: inner}, reversed(key.split(".")), value)


def documents(world, key):
    value, _, *rest = EFFECTS[key]
    value = world.outside.image() if value == "IMAGE" else value
    sandbox = reduce(
        merged,
        (nested(k, v) for k, v in (rest[0] if rest else {}).items()),
        {"mode": "all", "docker": {"image": world.outside.base}},
    )
    agents = {"spare": {"sandbox": {"mode": "off"}}, "main": {"default": True}}
    top = {
        "agents": {"defaults": {"sandbox": sandbox}},
        "env": {"LEVEL": "1"},
        "credentials": {"model": {"from": {"env": "LEVEL"}, "variable": "KEY", "hosts": ["example.org"]}},
        **(
            {"tools": {"sandbox": {"tools": {"alsoAllow": ["status*"]}}}}
            if key in ("hostTools", "mcpServers")
            else {}
        ),
        "plugins": {"entries": {"irc": {"enabled": True}}},
    }

    if key.startswith("controller.api."):
        tls = {"tls": {"cert": "old.pem", "key": "old.pem"}} if ".tls." in key else {}
        top["controller"] = {"api": {"keys": {"first": {"key": "f" * 16}}, **tls}}
    if ".browser." in key:
        sandbox["browser"]["image"] = world.outside.browser
        top["tools"] = {"sandbox": {"tools": {"alsoAllow": ["browser"]}}}

    def document(agents, change):
        listed = (
            {"entries": agents}
            if key.startswith("agents.entries")
            else {"list": [{"id": name, **own} for name, own in agents.items()]}
        )
        return merged(merged(top, {"agents": listed}), change)

    if key.startswith(("agents.list", "agents.entries")):
        return document(agents, {}), document(
            merged(agents, {"main": nested(key.split(".", 2)[2], value)}), {}
        )
    return document(agents, {}), document(agents, nested(key, value))


def save(world, document):
    world.path.write_text(json.dumps(merged({"controller": {"name": world.name}}, document)))


def explained(world):
    sessions = ("global", "agent:main:irc:dm:1", "agent:main:slack:dm:1")
    found = [world.cli("explain", "--json", "--session", session).json for session in sessions]
    return [(entry["sandbox"], entry["elevated"]) for entry in found]


def fleet(world):
    """The running containers, with all that is peculiar to an instance taken out."""
    found = {}
    for container in world.containers():
        if container.status == "running":
            key = container.labels["sandctl.key"]
            text = json.dumps(
                [
                    container.name[:-12],
                    container.image_id,
                    *described(world, container),
                    world.run("ls", key),
                ],
                sort_keys=True,
                default=vars,
            )
            for peculiar in (
                world.folder_in(container, "/run/sandctl").name,
                container.labels["sandctl.slot"],
                container.labels["sandctl.instance"],
                str(world.state),
                str(world.folder),
            ):
                text = text.replace(peculiar, "*")
            # By design, a tmpfs keeps the size that it got from the memory limit of its day.
            text = re.sub(
                r'"/dev/shm(:|": ")mode=1777,noexec,[^"]*",? ?|size=\d+,nr_inodes=\d+', "", text
            ).replace(", ]", "]")
            # Storage that exists stays where it is, by design.
            found[key] = re.sub(r"\*/(sand)?boxes/", "", text)
    return found


def described(world, container):
    if not hasattr(world.outside, "api"):
        request = world.engine._entries[container.id].request
        spec = vars(request.spec) | {
            "limits": vars(world.engine.inspect(container.id).limits),
            **dict.fromkeys(("init", "check", "recipe", "disk", "seed")),
        }
        return spec, [vars(mount) for mount in request.mounts]
    found = world.outside.api.inspect_container(container.id)
    return found["HostConfig"], {
        name: found["Config"][name] for name in ("User", "Env", "WorkingDir", "Entrypoint", "Cmd")
    }


def test_every_key_in_the_schema_declares_an_effect(request):
    assert sorted(schema_keys(POLICY)) == sorted(EFFECTS)
    tests = "".join(path.read_text() for path in request.path.parents[1].rglob("test_*.py"))
    assert [name for _, name in TIMING.values() if f"def {name}(" not in tests] == []


def check(world, key):
    (world.folder.parent / "data").mkdir()
    (world.folder.parent / "profile.json").write_text(json.dumps(PROFILE))
    (world.folder.parent / "image").mkdir()
    for name in ("Dockerfile", "Other"):
        (world.folder.parent / "image" / name).write_text(f"FROM {world.outside.base}\nLABEL from={name}")
    effect = EFFECTS[key][1]
    before, after = documents(world, key)
    save(world, before)
    world.settle()
    ids, was, explanation = world.ids(), fleet(world), explained(world) if effect == "explain" else None
    save(world, after)
    if effect == "refused":
        assert (world.cli("reconcile").code, world.ids()) == (2, ids)
        return
    if effect == "instance":
        assert ([action["action"] for action in world.plan()], world.ids()) == (["create"], ids)
        return
    verbs = " ".join(sorted({action.split()[0] for action in world.settle()}))
    assert verbs == ("" if effect in ("explain", "timing") else effect)
    assert effect != "explain" or explained(world) != explanation
    if key.endswith(("docker.platform", ".allowUsers")) and hasattr(world.outside, "api"):
        # An engine keeps no note of having been asked for its own platform, and is not told of the users.
        assert set(world.ids()).isdisjoint(ids)
    else:
        assert effect != "recreate" or fleet(world) != was
    assert effect != "update" or world.ids() == ids
    # Each instance builds an image of its own, and storage that exists stays where it is.
    if effect == "create recreate" or key == "controller.storage":
        return
    fresh = world.sibling("fresh")
    save(fresh, after)
    fresh.settle()
    assert fleet(world) == fleet(fresh)
    assert world.settle() == []


@pytest.mark.parametrize("key", [key for key in EFFECTS if key.startswith("agents.entries")])
def test_a_key_under_entries_means_what_it_does_under_list(key, project):
    (project.parent / "image").mkdir()
    for name in ("Dockerfile", "Other"):
        (project.parent / "image" / name).touch()

    def meaning(document):
        try:
            agents = load_policy(document).agents.values()
        except PolicyError as error:
            return [fault.message for fault in error.faults]
        return [(agent.id, agent.node.plain() | {"id": None}) for agent in agents]

    world = SimpleNamespace(outside=SimpleNamespace(base="base", browser="browser", image=lambda: "other"))
    entries, listed = (list(map(meaning, documents(world, k))) for k in (key, key.replace("entries", "list")))
    assert (entries, entries[0] != entries[1]) == (listed, True)


@pytest.mark.parametrize("key", [key for key in EFFECTS if not key.startswith("agents.entries")])
def test_a_change_and_a_reconcile_match_a_fresh_start(fake_world, key):
    check(fake_world, key)


# Where a key is written makes no difference to the engine, so each is tried on it in one place.
# Browsers and builds are slow, and have tests of their own on it.
@pytest.mark.slow
@pytest.mark.parametrize(
    "key",
    [
        k
        for k in EFFECTS
        if not k.startswith(("agents.entries", "agents.list.sandbox", "agents.list.tools"))
        and not any(section in k for section in (".browser.", ".packages.", ".build."))
    ],
)
def test_a_change_and_a_reconcile_match_a_fresh_start_on_a_real_engine(real_world, key):
    if IS_APART and key.endswith("docker.network"):
        pytest.skip("not run: this engine has no bridge")
    check(real_world, key)

"""A host program's file loads as it stands, and yet no typo leaves an agent unsandboxed."""

import pytest

from policy.writing import SANDBOX, agent, allows, docker, fault, load, sandbox, setting, spec, tools
from sandctl_policy.advice import advice
from sandctl_policy.explain import explain
from sandctl_policy.targets import Targets

HOUSEHOLD = """
// Written by the wizard, then edited.
{
  $schema: 'https://example.org/openclaw.schema.json',
  meta: { lastTouchedAt: '2026-02-01T08:00:00Z' },
  env: { shellEnv: { enabled: true, timeoutMs: 15000 }, vars: { BOX: 'example.org/box:2' }, KEY: '${KEY}' },
  models: { mode: 'merge', providers: { local: { apiKey: '${UNSET_KEY}', models: [{ id: 'm' }] } } },
  agents: {
    defaults: {
      model: { primary: 'local/m', fallbacks: [] },
      workspace: '~/assistant',
      subagents: { maxConcurrent: 2 },
      sandbox: {
        _comment: 'groups are sandboxed',
        mode: 'non-main',
        docker: { image: '${BOX}', env: { _comment: 'none secret', _JAVA_OPTIONS: '-Xmx1g' } },
        ssh: { target: '${UNSET_TARGET}' },
      },
    },
    list: [
      { id: 'main', identity: { name: 'Pia', emoji: '🦀' }, runtime: { type: 'acp', acp: { mode: 'oneshot' } } },
      { id: 'Family Chat', sandbox: { mode: 'all' }, tools: { profile: 'messaging', deny: ['exec'] } },
    ],
  },
  tools: { exec: { host: 'sandbox' }, subagents: { tools: { deny: ['cron'] } } },
  session: { dmScope: 'per-peer', reset: { mode: 'daily', atHour: 4 } },
  channels: { discord: { token: { source: 'env', id: 'T' }, guilds: { '1': { tools: { deny: ['exec'] } } } } },
  plugins: { load: { paths: ['~/p'] }, entries: { voice: { enabled: '${UNSET}', config: { sandbox: true } } } },
  gateway: { mode: 'local', auth: { token: '${UNSET_TOKEN}' } },
}
"""

HOST_KEYS = {
    "": "meta wizard diagnostics logging cli update browser ui secrets auth acp models nodeHost bindings "
    "broadcast audio media messages commands approvals cron hooks web discovery canvasHost talk gateway memory "
    "mcp skills surfaces proxy security accessGroups tts",
    "agents.defaults": "model models imageModel pdfModel params cwd repoRoot skills skipBootstrap "
    "bootstrapMaxChars userTimezone timeFormat contextTokens contextPruning cliBackends memorySearch compaction "
    "thinkingDefault verboseDefault elevatedDefault blockStreamingDefault humanDelay timeoutSeconds mediaMaxMb "
    "typingMode heartbeat maxConcurrent subagents agentRuntime toolProgressDetail",
    "agents.entries.a": "name description agentDir cwd model skills memorySearch humanDelay heartbeat identity "
    "groupChat subagents params runtime thinkingDefault reasoningDefault",
    "agents.entries.a.tools": "profile allow alsoAllow byProvider exec fs loopDetection",
    "tools": "profile allow alsoAllow byProvider web media links sessions sessions_spawn message agentToAgent "
    "exec fs subagents loopDetection toolSearch toolsBySender experimental",
    "session": "dmScope identityLinks resetTriggers idleMinutes reset resetByType store sendPolicy maintenance",
}


def nested(path, value):
    for name in reversed(path.split(".") if path else []):
        value = {name: value}
    return value


def test_a_lived_in_openclaw_file_loads_unchanged():
    policy = load(HOUSEHOLD, "openclaw.json")
    assert list(Targets(policy).declared) == ["agent:main", "agent:family-chat"]
    assert spec(policy).image == "example.org/box:2"
    assert spec(policy).env == {"_JAVA_OPTIONS": "-Xmx1g"}
    assert not allows(policy.agents["family-chat"], "exec")
    assert all("does not narrow" in fault.message for fault in advice(policy))


@pytest.mark.parametrize("path", HOST_KEYS)
def test_no_key_of_openclaws_is_taken_for_a_typo(path):
    foreign = {name: {"mode": "${UNSET}"} for name in HOST_KEYS[path].split()}
    assert "UNSET" not in str(load(nested(path, foreign)).root.plain())


def test_the_shapes_of_newer_openclaw_are_accepted():
    box = {
        "mode": "all",
        "backend": "podman",
        "docker": {"setupCommand": ["one", "two"]},
        "browser": {"noVncEnabled": False, "binds": ["/srv/a:/a"]},
    }
    entries = {"Ops": {}, "Night Shift!": {"default": True, "sandbox": box}}
    policy = load({"agents": {"ownership": "explicit", "entries": entries}})
    assert list(policy.agents) == ["ops", "night-shift"]
    assert policy.default_agent.id == "night-shift"
    assert spec(policy, "agent:night-shift").setup == "one\ntwo"


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("sandbox", f"it belongs at {SANDBOX}"),
        ("agent", "did you mean agents?"),
        ("Agents", "did you mean agents?"),
        ("contoller", "did you mean controller?"),
        ("maxContainers", "it belongs at controller.maxContainers"),
        ("agents.default", "did you mean defaults?"),
        ("agents.sandbox", f"it belongs at {SANDBOX}"),
        ("agents.defaults.sandbx", "did you mean sandbox?"),
        ("agents.defaults.mode", f"it belongs at {SANDBOX}.mode"),
        ("agents.entries.a.sandbx", "did you mean sandbox?"),
        ("agents.entries.a.workspce", "did you mean workspace?"),
        ("agents.entries.a.docker", "it belongs at agents.entries.a.sandbox.docker"),
        ("agents.entries.devtools.mode", "it belongs at agents.entries.devtools.sandbox.mode"),
        ("agents.entries.a.sandbox.tools", "it belongs at agents.entries.a.tools.sandbox.tools"),
        ("agents.entries.a.tools.sandbox.allow", "it belongs at agents.entries.a.tools.sandbox.tools.allow"),
        (f"{SANDBOX}.tools", "it belongs at tools.sandbox.tools"),
        (f"{SANDBOX}.workspace", "it belongs at agents.defaults.workspace"),
        (f"{SANDBOX}.memory", f"it belongs at {SANDBOX}.docker.memory"),
        (f"{SANDBOX}.workspace_access", "did you mean workspaceAccess?"),
        (f"{SANDBOX}.docker.memroy", "did you mean memory?"),
        (f"{SANDBOX}.prune.zzz", "the keys here are idleHours, maxAgeDays, workspaceDays"),
        ("tools.sandbx", "did you mean sandbox?"),
        ("tools.sandbox.deny", "it belongs at tools.sandbox.tools.deny"),
    ],
)
def test_a_near_miss_is_an_error_that_says_what_was_meant(key, said):
    message = fault(nested(key, {}))
    assert f": {key}: " in message
    assert message.endswith(said)


def test_a_tool_policy_under_the_defaults_is_not_silently_dropped():
    assert "belongs at the top level" in fault({"agents": {"defaults": tools(deny=["exec"])}})


def test_a_dotted_key_is_not_silently_dropped():
    assert "dots don't nest keys" in fault({f"{SANDBOX}.mode": "all"})


def test_comment_keys_pass_in_sandctls_own_sections():
    remarks = dict.fromkeys(["$schema", "_comment", "_why", "x-team", "//"], "${UNSET}")
    assert spec(load(docker(cpus=2, **remarks))).limits.cpus == 2


def test_keys_with_no_effect_are_accepted_and_listed():
    policy = load(
        sandbox(ssh={"target": "example.org"}, sessionToolsVisibility="all", docker={"gpus": "all"})
        | {"session": {"mainKey": "home"}}
    )
    assert [source.key.removeprefix(f"{SANDBOX}.") for source in policy.unused] == [
        "ssh",
        "sessionToolsVisibility",
        "docker.gpus",
        "session.mainKey",
    ]


def test_an_agent_on_another_backend_is_explained_but_unmanaged():
    policy = load(sandbox(agent("near"), agent("far", backend="ssh")))
    assert list(Targets(policy).declared) == ["agent:near"]
    found = explain(policy, "far")["sandbox"]
    assert (found["sessionIsSandboxed"], found["managed"], found["key"]) == (True, False, None)
    assert "agent far is unmanaged" in str(advice(policy)[0])


def test_fractions_of_hours_and_days_are_fine():
    policy = load(sandbox(prune={"idleHours": 0.5, "maxAgeDays": 1.25}))
    assert (setting(policy, "prune.idleHours"), setting(policy, "prune.maxAgeDays")) == (0.5, 1.25)


ENABLED = {"entries": {"slack": {"enabled": True}}}


@pytest.mark.parametrize(
    ("host", "known"),
    [
        ({}, False),
        ({"channels": {"slack": {"botToken": "${UNSET}"}}}, True),
        ({"plugins": ENABLED}, True),
        ({"plugins": ENABLED | {"enabled": False}}, False),
        ({"plugins": ENABLED | {"allow": ["other"]}}, False),
        ({"plugins": ENABLED | {"deny": ["slack"]}}, False),
    ],
)
def test_a_channel_counts_for_elevation_when_it_is_configured_or_its_plugin_loads(host, known):
    policy = load(host | {"tools": {"elevated": {"allowFrom": {"slack": [7, " U1 ", ""]}}}})
    gates = explain(policy, session="agent:main:slack:dm:1")["elevated"]
    assert gates["allowedByConfig"] is known
    assert gates["allowFrom"] == ({"global": ["7", "U1"]} if known else {})

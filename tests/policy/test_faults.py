import os

import pytest

from policy.writing import SANDBOX, agent, docker, fault, faults, load, sandbox, sandbox_yaml, tools, write
from sandctl_policy.advice import advice


def test_every_fault_is_reported_at_once_in_the_order_of_the_file():
    text = sandbox_yaml(
        "mode: always",
        "docker:",
        "  network: host",
        "  memroy: 1g",
        "  cpus: -2",
        "  image: ${IMAGE}",
        "  dns:",
        "    - 192.0.2.1",
        "    - example.org",
    )
    at = f"sandctl.yaml:%d: {SANDBOX}."
    assert faults(text + "  list:\n    - name: nameless\n") == [
        at % 4 + 'mode: found "always"; expected one of off, non-main, all',
        at % 6 + "docker.network: host breaks the sandbox's isolation; remove it, "
        "or set docker.dangerouslyAllowHostAccess: true",
        at % 7 + "docker.memroy: unknown key; did you mean memory?",
        at % 8 + "docker.cpus: found -2; expected at least 0.01; for no limit, write unlimited",
        at % 9 + "docker.image: IMAGE is not set; export it, put it in .env beside the policy, "
        "or write $${IMAGE} for the text itself",
        at % 12 + 'docker.dns[1]: found "example.org"; expected an IP address',
        "sandctl.yaml:14: agents.list[0]: found a mapping; expected it to have id",
    ]


def test_a_fault_in_the_defaults_is_reported_once_for_all_agents():
    assert len(faults(sandbox(agent("a"), agent("b"), docker={"network": "host", "binds": ["/etc:/e"]}))) == 2


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("memory", "lots", 'found "lots"; expected a size such as 512m'),
        ("memory", 512, "found 512; expected at least 6m; a bare number is bytes"),
        ("memory", "-1g", "expected a size"),
        ("memory", None, "found no value; expected text or a number"),
        ("memorySwap", "1g", "at least docker.memory (2g)"),
        ("cpus", True, "found true; expected a number"),
        ("pidsLimit", 1.5, "expected a whole number"),
        ("pidsLimit", 10**9, "expected at most 4194304"),
        ("readOnlyRoot", "maybe", "expected true or false"),
        ("image", "Debian:12", "lower case"),
        ("image", " ", "expected an image"),
        ("containerPrefix", "a/b", "letters, digits"),
        ("user", "a:b:c", "expected uid:gid"),
        ("user", "4294967296", "below 2147483648"),
        ("workdir", "work", "an absolute path"),
        ("workdir", "/a/..", "other than /"),
        ("workdir", "/home/sandbox", "already used for the sandbox's home"),
        ("network", "my net", "the name of a network"),
        ("tmpfs", 5, "expected a list"),
        ("tmpfs", ["/tmp:size=big"], "expected a size"),
        ("tmpfs", ["/a", "/a:noexec"], "/a is already used for"),
        ("binds", ["/srv/a:/workspace"], "already used for the workspace"),
        ("binds", ["/srv/a"], "expected source:target"),
        ("binds", [":/a"], "expected source:target"),
        ("binds", ["/srv/a:a"], "an absolute path"),
        ("binds", ["/srv/a:/a:ro,rw"], "the mode ro or rw"),
        ("binds", ["/srv/a:/run/sandctl/x"], "sandctl's sockets"),
        ("binds", ["/srv/a:/x", "/srv/b:/x/"], "/x is already used for"),
        ("extraHosts", ["example.org"], "expected name:address"),
        ("ulimits", {"files": 1}, "files is not one of"),
        ("ulimits", {"nofile": "9:1"}, "no higher than the hard one"),
        ("ulimits", {"nofile": {}}, "{soft, hard}"),
        ("ulimits", {"nofile": "9" * 19}, "below"),
        ("env", {"A": "a\0b"}, "no NUL"),
        ("env", {"A": ["b"]}, "found a list; expected text"),
    ],
)
def test_a_bad_value_is_caught_at_load_with_what_is_allowed(key, value, said):
    message = fault(docker(**{key: value}), "p.json")
    assert message.startswith("p.json:")
    assert f": {SANDBOX}.docker.{key}" in message
    assert said in message


@pytest.mark.parametrize("typed", ["soon", "-5m", "5 fortnights", "1h30", "", -1])
def test_a_bad_duration_is_refused(typed):
    assert "expected a duration such as 30s" in fault(sandbox(idleTimeout=typed))


@pytest.mark.parametrize(
    ("section", "said"),
    [
        ({"name": "../up"}, "letters, digits"),
        ({"resync": 0}, "at least 100ms"),
        ({"maxContainers": 0}, "at least 1"),
    ],
)
def test_the_controllers_values_are_checked(section, said):
    assert said in fault({"controller": section})


@pytest.mark.parametrize("text", ["- a\n", "just words\n"])
def test_a_document_must_be_a_mapping(text):
    assert fault(text).endswith("expected a mapping")


def test_a_bind_or_the_workdir_may_take_the_place_of_a_built_in_tmpfs():
    assert load(docker(binds=["/srv/scratch:/tmp"], workdir="/var/tmp")).agents


def test_allow_and_also_allow_cannot_stand_together():
    assert "alsoAllow: can't stand beside allow" in fault(tools(allow=["read"], alsoAllow=["exec"]))


@pytest.mark.parametrize(
    ("session", "said"),
    [("agent:other:x", "names an agent other than"), ("a\u200bb", "control"), ("x" * 1025, "1024")],
    ids=["foreign", "invisible", "long"],
)
def test_a_declared_session_must_be_one_that_the_agent_can_have(session, said):
    assert said in fault(sandbox(scope="session", sessions=[session]))


@pytest.mark.parametrize(
    ("content", "said"),
    [(b"[]", "not a seccomp profile"), (b"{", "not a seccomp profile"), (b"\xff", "UTF-8")],
)
def test_a_bad_seccomp_profile_is_reported_beside_other_faults(content, said):
    write(content, "profile.json")
    found = faults(docker(seccompProfile="profile.json", cpus=-2))
    assert len(found) == 2
    assert said in "".join(found)


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (docker(binds=["gone:/data"]), "gone does not exist; the sandbox can't start"),
        (docker(seccompProfile="gone.json"), "gone.json does not exist"),
        (sandbox({"id": "a", "workspace": "typo"}, workspaceAccess="rw"), "gets an empty one"),
        (docker(tmpfs=["/home/sandbox"]), "has no effect: /home/sandbox is mounted"),
        (sandbox(sessions=["a"]), "whose scope is not session"),
        (sandbox(mode="non-main", scope="session", sessions=["main"]), "main session has no sandbox"),
        (sandbox(agent("a", docker={"cpus": 2}), scope="shared"), "ignored under scope shared"),
        (sandbox(agent("a", workspaceAccess="rw"), agent("b"), scope="shared"), "the narrowest: none"),
        (sandbox() | tools(allow=["browser"]), "browser is on the default deny list"),
    ],
)
def test_a_setting_that_cannot_do_what_was_meant_gets_a_warning_at_its_line(document, said):
    (warning,) = advice(load(document))
    assert warning.source.line
    assert said in warning.message


def test_a_sound_policy_gets_no_warning():
    os.mkdir("data")
    assert advice(load(sandbox(workspaceAccess="rw", docker={"binds": ["data:/data"]}))) == []

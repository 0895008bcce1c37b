import os

import pytest

from policy.writing import agent, docker, fault, faults, load, sandbox, sandbox_yaml, setting, write


def test_an_include_alone_is_replaced_by_the_content_even_a_list():
    write("[{id: 'a'}, {id: 'b'}]", "roster.json5")
    assert list(load({"agents": {"list": {"$include": "roster.json5"}}}).agents) == ["a", "b"]


def test_includes_merge_left_to_right_and_siblings_win():
    write(docker(cpus=2, pidsLimit=20, memory="1g", dns=["192.0.2.1"]), "one.json")
    write(docker(cpus=3, pidsLimit=30, dns=["192.0.2.2"]), "two.yaml")
    policy = load(docker(cpus=4, dns=["192.0.2.3"]) | {"$include": ["one.json", "two.yaml"]})
    assert [setting(policy, f"docker.{key}") for key in ("cpus", "pidsLimit", "memory")] == [4, 30, 2**30]
    assert setting(policy, "docker.dns") == ["192.0.2.1", "192.0.2.2", "192.0.2.3"]


def test_an_empty_section_does_not_wipe_out_an_included_one():
    write(sandbox(), "base.yaml")
    assert setting(load("$include: base.yaml\nagents:\n"), "mode") == "all"


def test_paths_start_at_the_file_that_holds_them(project):
    write({"$include": "inner/b.yaml"}, "parts/a.yaml")
    write(docker(binds=["data:/data"]), "parts/inner/b.yaml")
    policy = load({"$include": "parts/a.yaml"})
    assert setting(policy, "docker.binds") == [f"{project}/parts/inner/data:/data:rw"]
    assert set(policy.files) == {
        f"{project}/{n}" for n in ("sandctl.yaml", "parts/a.yaml", "parts/inner/b.yaml")
    }


def test_an_openclaw_file_in_the_home_can_be_included_and_added_to():
    folder = os.path.expanduser("~/.openclaw")
    write(sandbox(agent("main"), agent("work", workspaceAccess="ro")), f"{folder}/openclaw.json")
    policy = load(
        {
            "$include": "~/.openclaw/openclaw.json",
            "controller": {"name": "team"},
            "agents": {"entries": {"Work": {"sandbox": {"alwaysOn": True}}}},
        }
    )
    assert [setting(policy, key, "work") for key in ("workspaceAccess", "alwaysOn")] == ["ro", True]
    assert {name: found.workspace.value for name, found in policy.agents.items()} == {
        "main": f"{folder}/workspace",
        "work": f"{folder}/workspace-work",
    }


@pytest.mark.parametrize(
    "agents", [{"list": [{"id": "a b"}, {"id": "A-B"}]}, {"list": [{"id": "a-b"}], "entries": {"a-b": {}}}]
)
def test_an_agent_listed_twice_in_one_file_is_an_error(agents):
    assert "agent a-b is listed twice (also as agents.list[0])" in fault({"agents": agents})


def test_a_fault_in_an_included_file_names_that_file():
    write(sandbox_yaml("mode: al"), "parts/a.yaml")
    assert fault({"$include": "parts/a.yaml"}).startswith("parts/a.yaml:4: agents.defaults.sandbox.mode: ")


@pytest.mark.parametrize(
    ("target", "said"),
    [
        ('"gone.yaml"', "there is no file"),
        ('"${PART}"', "${PART}"),
        ("3", "expected a path"),
        ("[[]]", "expected a path"),
        ('""', "expected a path"),
        ('"\\u0000"', "expected a path"),
        ('"\\ud800"', "expected a path"),
        ('"p.json"', "including itself"),
        ('"link.json"', "including itself"),
        ('"list.json", agents: {}', "must hold a mapping"),
    ],
)
def test_a_bad_include_is_reported_at_its_line(target, said):
    write([], "list.json")
    os.symlink("p.json", "link.json")
    message = fault(f"{{\n$include: {target}}}", "p.json", PART="list.json")
    assert message.startswith("p.json:2: ")
    assert said in message


def test_a_missing_include_neither_hides_nor_invents_other_faults():
    found = faults(sandbox_yaml("mode: al") + "  list: {$include: gone.yaml}\n")
    assert [message.split(": ")[:2] for message in found] == [
        ["sandctl.yaml:4", "agents.defaults.sandbox.mode"],
        ["sandctl.yaml:5", "$include"],
    ]


def test_one_file_may_be_included_in_two_places():
    write({"mode": "all"}, "box.yaml")
    policy = load({"agents": {"entries": {name: {"sandbox": {"$include": "box.yaml"}} for name in "ab"}}})
    assert [setting(policy, "mode", name) for name in "ab"] == ["all", "all"]


def test_includes_go_ten_deep_and_no_further():
    for level in range(1, 11):
        write({"$include": f"{level + 1}.yaml"}, f"{level}.yaml")
    write(sandbox(), "11.yaml")
    assert setting(load({"$include": "2.yaml"}), "mode") == "all"
    assert "more than 10 files deep" in fault({"$include": "1.yaml"})


GONE = {"$include": "gone.json5"}


@pytest.mark.parametrize(
    "document",
    [
        {"models": GONE},
        {"channels": GONE},
        {"channels": {"telegram": GONE}},
        {"plugins": {"entries": GONE}},
        {"tools": {"web": GONE}},
        {"agents": {"defaults": {"models": GONE}}},
        sandbox(ssh=GONE),
    ],
)
def test_an_include_that_cannot_affect_a_sandbox_need_not_exist(document):
    assert list(load(document).agents) == ["main"]

"""`validate`, `explain`, `init` and `schema`. No engine is reachable."""

import json
import os
from pathlib import Path

import json5
import pytest
import yaml
from jsonschema import Draft7Validator

from policy.writing import SANDBOX, agent, docker, sandbox, sandbox_yaml, tools, write
from sandctl_policy.load import load_policy
from sandctl_policy.schema.publish import json_schema
from support.cli import sandctl

CONFIGS = sorted((Path(__file__).parent.parent / "conformance").glob("*/config.json"))


def lines(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_validate_counts_agents_and_sandboxes():
    write(sandbox(agent("a"), agent("b", mode="off")))
    ran = sandctl("validate")
    assert (ran.code, ran.out, ran.err) == (
        0,
        "sandctl.yaml is valid: 2 agent(s), 1 declared sandbox(es).\n",
        "",
    )


@pytest.mark.parametrize(("text", "place"), [("{}", "."), (sandbox_yaml("mode: off"), " (sandctl.yaml:4).")])
def test_validate_says_which_key_turns_sandboxing_on(text, place):
    write(text)
    ran = sandctl("validate")
    assert ran.code == 0
    assert f"nothing to manage: sandbox mode is off. Set {SANDBOX}.mode to all or non-main{place}" in ran.out


def test_validate_lists_unused_keys_and_warnings_and_still_succeeds():
    path = write(sandbox_yaml("mode: all", "ssh: {target: box}", "idleTimeout: 90"))
    ran = sandctl("validate")
    assert ran.code == 0
    assert f"sandctl.yaml:5: {SANDBOX}.ssh: accepted, but has no effect" in ran.out
    assert ran.err.startswith(f"warning: sandctl.yaml:6: {SANDBOX}.idleTimeout: ")
    found = sandctl("validate", "--json").json
    assert (found["valid"], found["errors"], [w["line"] for w in found["warnings"]]) == (True, [], [6])
    assert found["unused"] == [{"source": "file", "file": path, "line": 5, "key": f"{SANDBOX}.ssh"}]


def test_validate_reports_a_bad_file_on_stderr_or_as_json_with_status_2():
    path = write(sandbox_yaml("mode: al", "scop: agent"))
    ran = sandctl("validate")
    assert (ran.code, ran.out) == (2, "")
    assert [line[:22] for line in ran.err.splitlines()] == [
        "error: sandctl.yaml:4:",
        "error: sandctl.yaml:5:",
    ]
    ran = sandctl("validate", "--json")
    assert (ran.code, ran.json["valid"], len(ran.json["errors"])) == (2, False, 2)
    message = "unknown key; did you mean scope?"
    assert ran.json["errors"][1] == {
        "source": "file",
        "file": path,
        "line": 5,
        "key": f"{SANDBOX}.scop",
        "message": message,
    }


def test_with_no_file_validate_points_to_init_and_explain_shows_the_defaults():
    ran = sandctl("validate")
    assert ran.code == 2
    assert "sandctl init" in ran.err
    ran = sandctl("explain", "--json")
    assert ran.json["sandbox"]["mode"] == "off"
    assert "built-in defaults" in ran.err


def test_explain_shows_each_value_with_its_source_and_the_keys_to_change():
    write(sandbox_yaml("mode: non-main", "docker: {memory: 1536MB}") + "tools: {deny: [exec]}\n")
    shown = lines(sandctl("explain", "--session", "review").out)
    for line in (
        "session agent:main:review",
        "sandboxed yes, in agent:main",
        "mode non-main sandctl.yaml:4",
        "workspaceAccess none default",
        "also denied exec tools.deny",
        "allowedByConfig false",
        "docker.memory 1536m sandctl.yaml:5",
        "tools.sandbox.tools.allow",
    ):
        assert line in shown
    assert f"sandboxed no; to change that, set {SANDBOX}.mode=all" in lines(sandctl("explain").out)


def test_text_from_a_policy_cannot_act_on_the_terminal():
    write(docker(setupCommand="echo \x1b[2J") | tools(allow=["\x1b]0;x\x07"]))
    out = sandctl("explain").out
    assert "echo \\x1b[2J" in out
    assert "\x1b" not in out


@pytest.mark.parametrize("name", ["sandctl.yaml", "conf/p.json", "Mes Projets/2026/P.JSON", "日本/p.yml"])
def test_init_writes_a_named_valid_policy_and_the_schema_beside_it(name):
    assert sandctl("init", "-c", name).code == 0
    ran = sandctl("validate", "-c", name)
    assert (ran.code, ran.err) == (0, "")
    assert "1 declared sandbox" in ran.out
    assert load_policy(os.path.abspath(name)).controller.source("name").file
    assert json.loads(Path(name).with_name("sandctl.schema.json").read_text()) == json_schema()


def test_init_gives_folders_of_one_name_different_instances(monkeypatch):
    tokens = iter(["0001", "0002"])
    monkeypatch.setattr("secrets.token_hex", lambda size: next(tokens))
    paths = [os.path.abspath(f"{parent}/app/sandctl.yaml") for parent in "ab"]
    for path in paths:
        sandctl("init", "-c", path)
    assert [load_policy(path).controller["name"] for path in paths] == ["app-0001", "app-0002"]


@pytest.mark.parametrize("name", ["sandctl.yaml", "sandctl.yml", "sandctl.json"])
def test_init_neither_overwrites_nor_shadows_a_policy(name, project):
    write("{}", name)
    ran = sandctl("init")
    assert ran.code == 2
    assert f"{name}: already exists" in ran.err
    assert [(path.name, path.read_text()) for path in project.iterdir()] == [(name, "{}")]


def test_init_writes_the_file_that_the_next_command_will_read(monkeypatch):
    monkeypatch.setenv("SANDCTL_CONFIG", "conf/team.yaml")
    sandctl("init")
    assert sandctl("validate").out.startswith("conf/team.yaml is valid")


def schema_errors(document):
    return [error.message for error in Draft7Validator(json_schema()).iter_errors(document)]


def described_keys(schema):
    if isinstance(schema, dict):
        yield from ((name, child.get("description")) for name, child in schema.get("properties", {}).items())
    for child in schema.values() if isinstance(schema, dict) else schema if isinstance(schema, list) else []:
        yield from described_keys(child)


def test_schema_prints_a_valid_json_schema_that_describes_every_key():
    schema = sandctl("schema").json
    Draft7Validator.check_schema(schema)
    keys = list(described_keys(schema))
    assert {"pidsLimit", "alsoAllow", "id", "soft", "drainTimeout"} <= {name for name, _ in keys}
    assert [name for name, description in keys if not description] == []


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.parent.name)
def test_the_schema_accepts_every_recorded_config(path):
    assert schema_errors(json5.loads(path.read_text(encoding="utf-8-sig"))) == []


def test_the_schema_accepts_the_starter_file():
    sandctl("init")
    assert schema_errors(yaml.safe_load(Path("sandctl.yaml").read_text())) == []


@pytest.mark.parametrize(
    "document",
    [
        sandbox(mode="${MODE}", _comment="x", docker={"cpus": "${N}", "binds": {"$include": "binds.yaml"}}),
        {"controller": None, "agents": {"list": None}},
    ],
)
def test_the_schema_lets_variables_includes_comments_and_empty_sections_through(document):
    assert schema_errors(document) == []


@pytest.mark.parametrize(
    "document",
    [
        docker(memroy="1g"),
        sandbox(mode="al"),
        docker(cpus="many"),
        sandbox(agent("a", scop="agent")),
        {"controller": {"nme": "a"}},
    ],
)
def test_the_schema_rejects_a_typo(document):
    assert schema_errors(document)

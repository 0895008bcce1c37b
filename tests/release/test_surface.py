"""What a release promises. An entry may be added to surface.json, with WRITE_SURFACE=1; none may go,
and a signature may only gain keywords.
"""

import ast
import dataclasses
import inspect
import json
import os
import re
from pathlib import Path

import pytest
import typer

import sandctl
from sandctl.cli.main import build_app
from sandctl.engine.kubernetes import manifests
from sandctl.integrations.http import app as http
from sandctl.service import metrics
from sandctl_policy.load import load_policy
from sandctl_policy.schema.keys import POLICY
from sandctl_policy.spec import config_hash
from sandctl_policy.targets import Targets
from support.world import until

PINNED = Path(__file__).with_name("surface.json")
CONSTRUCTED = ("SandboxManager", "AsyncSandboxManager", "Caller")
PROTOCOLS = r"__a?(enter|exit|iter|next)__"
# Their fields are policy keys, or whichever states there are to count.
BY_VALUE = ("explain.settings", "status.sandboxes", "status.browsers", "status.sockets")
SAMPLES = {
    "defaults": {},
    "project": {
        "workspaceAccess": "rw",
        "docker": {
            "user": "1234:1234",
            "env": {"A": "1"},
            "setupCommand": "make",
            "binds": ["/srv/data:/data:ro"],
        },
    },
    "opened": {
        "docker": {
            "network": "bridge",
            "readOnlyRoot": False,
            "capDrop": ["NET_RAW"],
            "ulimits": {"nofile": 64},
        }
        | {
            "tmpfs": ["/tmp:size=1m"],
            "dns": ["192.0.2.53"],
            "extraHosts": ["example.org:192.0.2.1"],
            "runtime": "runsc",
        }
    },
}


def signature(function):
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(bare)) + ", awaited" * inspect.iscoroutinefunction(function)


def python():
    for name in sandctl.__all__:
        kind = getattr(sandctl, name)
        yield from (
            f"{name} is a {base.__name__}"
            for base in kind.__mro__[1:]
            if base.__name__ in sandctl.__all__ or base.__module__ == "builtins"
        )
        own = [base for base in kind.__mro__ if base.__module__.startswith("sandctl")]
        for member, value in (entry for base in own for entry in vars(base).items()):
            if (
                not member.startswith("_")
                or re.fullmatch(PROTOCOLS, member)
                or (member, name in CONSTRUCTED) == ("__init__", True)
            ):
                yield f"{name}.{member}" + (signature(value) if inspect.isfunction(value) else "")
        if dataclasses.is_dataclass(kind):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if field.name[0] != "_")
        for node in (node for base in own for node in ast.walk(ast.parse(inspect.getsource(base)))):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node.value) == "self" and not node.attr.startswith("_"):
                yield f"{name}.{node.attr}"


def flags(command=None, name="sandctl"):
    command = command or typer.main.get_command(build_app())
    yield name
    for parameter in command.params:
        takes = "" if getattr(parameter, "is_flag", False) else " VALUE"
        yield from (
            f"{name} {flag}{takes}" if flag.startswith("-") else f"{name} <{parameter.name}>"
            for flag in parameter.opts
        )
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{name} {word}")


def keys(schema=POLICY, prefix="", seen=None):
    seen = {} if seen is None else seen
    if "properties" in schema and seen.setdefault(id(schema), prefix) != prefix:
        yield f"{prefix} as {seen[id(schema)]}"
        return
    yield prefix + "".join(f" {word}={json.dumps(schema[word])}" for word in ["default"] if word in schema)
    yield from (f"{prefix} takes {word}" for word in schema.get("enum", ()))
    for name, child in schema.get("properties", {}).items():
        yield from keys(child, f"{prefix}.{name}".lstrip("."), seen)
    for part in ("items", "additionalProperties"):
        if "properties" in schema.get(part, {}):
            yield from keys(schema[part], f"{prefix}.*", seen)


def routes():
    document = http.build_app(None).openapi()
    for path, methods in document["paths"].items():
        for method, route in methods.items():
            yield f"{method.upper()} {path}"
            yield from (
                f"{method.upper()} {path} {one['in']} {one['name']}" for one in route.get("parameters", ())
            )
    for name, shape in document["components"]["schemas"].items():
        yield from (f"{name}.{field}" for field in shape.get("properties", ()))


def hashes():
    for name, sandbox in SAMPLES.items():
        agents = {"defaults": {"workspace": "/srv/app", "sandbox": {"mode": "all", **sandbox}}}
        spec = Targets(load_policy({"agents": agents}, {})).get("agent:main").spec
        yield f"{name} {config_hash(spec.fields('salt'))}"


def fields(value, path):
    yield path
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from fields(inner, f"{path}.{'*' if path in BY_VALUE else name}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")


def has_grown_from(old, new):
    """Whether a signature has only gained keywords with defaults, at its end."""
    start, bracket, end = old.rpartition(")")
    added = r"(, \*)?(, \w+=\w+)+"
    return bracket and re.fullmatch(f"{re.escape(start)}{added}{re.escape(bracket + end)}", new)


def check(section, found):
    pinned, found = json.loads(PINNED.read_text()), set(found) - {""}
    lost = (
        old
        for old in set(pinned.get(section, ())) - found
        if not any(has_grown_from(old, new) for new in found)
    )
    assert sorted(lost) == [], "a release has promised these"
    if os.environ.get("WRITE_SURFACE"):
        PINNED.write_text(json.dumps(pinned | {section: sorted(found)}, indent=1) + "\n")
    else:
        assert sorted(found - set(pinned[section])) == [], "pin these, or make them private"


@pytest.mark.parametrize("section", [python, flags, keys, routes, hashes])
def test_names_signatures_flags_keys_routes_and_hashes_are_as_released(section):
    check(section.__name__, section())


def test_json_fields_labels_metrics_and_exit_statuses_are_as_released(fake_world):
    world, found, statuses = fake_world, [], []

    def run(case, *arguments):
        ran = world.cli(*arguments, "--json")
        statuses.append(f"{case}: {ran.code}")
        found.extend(fields(ran.json, arguments[0]) if ran.out else ())

    world.path.write_text("agents: {defaults: {sandbox: {mode: some}}}")
    run("a bad policy", "validate")
    tools = {"tools": {"sandbox": {"tools": {"alsoAllow": ["browser"]}}}}
    browser = {"enabled": True, "image": world.outside.browser}
    world.write(top=tools, browser=browser, egress={"allow": ["example.org"]}, ssh={}, sessions=["unused"])
    (old := world.folder / "old.yaml").write_text(world.policy())
    run("bad usage", "plan", "--no-such-flag")
    run("changes pending", "plan", "--exit-code")
    run("files differ", "diff", old, world.path, "--exit-code")
    for arguments in (
        "validate",
        "explain",
        "explain --tool exec",
        "trust",
        "reconcile",
        "list",
        "list --browser",
    ):
        run(arguments, *arguments.split())
    with world.watching():
        until(lambda: "lastPassAtMs" in world.cli("status", "--json").json["watcher"])
        run("converged", "status")
    labels = [*world.current().labels, manifests.NAME, manifests.READY, manifests.NETWORK]
    run("a snapshot", "snapshot", "create", "--name", "first")
    world.run("touch file")
    for arguments in (
        "snapshot list",
        "snapshot diff first",
        "snapshot restore first --force",
        "snapshot rm first",
        "fork --to-user ann --to-chat 1",
        "export ../all.tar --all",
        "import ../all.tar",
        "top",
        "events",
        "stop",
        "plan --exit-code",
        "start",
        "recreate --all --force",
        "images build base",
    ):
        run(arguments, *arguments.split())
    world.write(docker={"setupCommand": "exit 3"})
    run("a failed action", "reconcile")
    run("degraded", "status")
    run("no terminal to ask on", "rm")
    for arguments in ("rm --force", "down --force"):
        run(arguments, *arguments.split())
    statuses.append(f"exec's own failure: {world.cli('exec', '--agent', 'nobody', 'true').code}")
    check("json", found)
    check("statuses", statuses)
    check("labels", labels)
    check("metrics", re.findall(r'"(sandctl_\w+)"', inspect.getsource(metrics)))


def test_the_json_of_commands_that_enter_a_sandbox_is_as_released(real_world):
    world = real_world
    world.write()
    found = [
        *fields(world.cli("doctor", "--json").json, "doctor"),
        *fields(world.cli("cp", world.path, ":", "--json").json, "cp"),
    ]
    printed = iter(world.spawn("forward", ":80", "--json").stdout.readline, b"}\n")
    found += fields(json.loads(b"".join(printed) + b"}"), "forward")
    found.append(f"exec after a timeout: {world.spawn('exec', '--timeout', '100ms', 'sleep', '9').wait()}")
    check("inside", found)

"""Commands about the policy alone. None of them needs an engine."""

import os
import re
import secrets
import sys
from importlib.resources import files
from typing import Annotated

import typer

from sandctl.cli import options
from sandctl.cli.console import confirm, emit, say, tell
from sandctl.cli.opening import NO_POLICY, find_source, load_to_show, warn_about
from sandctl.cli.render_plan import idle_policy_note, show_plan
from sandctl.ledger.instance import Instance
from sandctl.ledger.narrowing import Narrowing
from sandctl_policy.errors import PolicyError
from sandctl_policy.paths import absolute
from sandctl_policy.reading.discovery import OWN_NAMES
from sandctl_policy.tree import Source, short_path

_SCHEMA_FILE = "sandctl.schema.json"


def init(context: typer.Context, config: options.Config = None) -> None:
    """Write a starting policy, and beside it the schema that editors complete from.

    Example: sandctl init
    """
    import json

    import yaml

    from sandctl_policy.schema.publish import json_schema

    named = config or context.find_root().params.get("config") or os.environ.get("SANDCTL_CONFIG")
    # A new sandctl.yaml would be found ahead of a sandctl.json, and leave its sandboxes behind.
    path = absolute(named or next(filter(os.path.lexists, OWN_NAMES), OWN_NAMES[0]), os.getcwd())
    folder = os.path.dirname(path)
    # Two projects in folders of one name must not share an instance.
    stem = re.sub(r"[^a-z0-9]+", "-", os.path.basename(folder).lower())[:40].strip("-") or "sandboxes"
    text = (
        files("sandctl.cli")
        .joinpath("starter.yaml")
        .read_text()
        .replace("NAME", f"{stem}-{secrets.token_hex(2)}")
    )
    if path.lower().endswith((".json", ".json5")):
        text = json.dumps({"$schema": f"./{_SCHEMA_FILE}", **yaml.safe_load(text)}, indent=2) + "\n"
    os.makedirs(folder, exist_ok=True)
    try:
        with open(path, "x") as file:
            file.write(text)
    except FileExistsError:
        raise PolicyError.at(
            Source(path), "already exists; edit it, or name another file with --config"
        ) from None
    if not os.path.lexists(schema_path := os.path.join(folder, _SCHEMA_FILE)):
        with open(schema_path, "x") as file:
            json.dump(json_schema(), file, indent=1)
    say(
        f"Wrote {short_path(path)}, and {_SCHEMA_FILE} for your editor. Next: `sandctl plan`, then `sandctl reconcile`."
    )


def validate(context: typer.Context, config: options.Config = None, as_json: options.Json = False) -> None:
    """Check the policy, and report all its faults at once.

    Example: sandctl validate -c ~/.openclaw/openclaw.json
    """
    from sandctl_policy.advice import advice
    from sandctl_policy.targets import Targets

    try:
        policy = load_to_show(find_source(context, config))
    except PolicyError as error:
        if as_json:
            emit(
                {
                    "valid": False,
                    "errors": [fault.to_json() for fault in error.faults],
                    "warnings": [],
                    "unused": [],
                }
            )
        raise
    if as_json:
        warnings, unused = (
            [fault.to_json() for fault in advice(policy)],
            [source.to_json() for source in policy.unused],
        )
        emit({"valid": True, "errors": [], "warnings": warnings, "unused": unused})
        return
    warn_about(policy)
    for source in policy.unused:
        say(f"{source.place}: {source.key}: accepted, but has no effect in sandctl")
    declared = len(Targets(policy).declared)
    say(
        f"{short_path(policy.path or '')} is valid: {len(policy.agents)} agent(s), {declared} declared sandbox(es)."
    )
    if note := idle_policy_note(policy):
        say(note)


def schema(config: options.Config = None, as_json: options.Json = False) -> None:
    """Print the policy's JSON Schema.

    Example: sandctl schema > sandctl.schema.json
    """
    from sandctl_policy.schema.publish import json_schema

    emit(json_schema())


def explain(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    tool: Annotated[
        str | None, typer.Option("--tool", metavar="NAME", help="Say whether it is allowed, and why.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what a session gets, from which line, and the keys to change.

    Example: sandctl explain --agent work --session review
    """
    from sandctl.cli.render_explain import show_explanation
    from sandctl_policy.explain import explain as explanation

    source = find_source(context, config, required=False)
    if source.path is None:
        tell("note", "cyan", f"these are the built-in defaults, since {NO_POLICY}")
    policy = load_to_show(source)

    def narrowing(key: str) -> list[str] | None:
        instance = Instance.read(folder := policy.controller["stateDir"])
        return Narrowing(folder, instance.id).of(key) if instance else None

    if user is not None or chat is not None:
        from sandctl.api.selection import Selection
        from sandctl_policy.targets import Targets

        session = Selection(agent, session, user, chat).key(Targets(policy))
    found = explanation(policy, agent, session, tool, narrowing)
    (emit if as_json else show_explanation)(found)


def diff(
    old: Annotated[str, typer.Argument(help="The policy before.")],
    new: Annotated[str, typer.Argument(help="The policy after.")],
    config: options.Config = None,
    exit_code: options.ExitCode = False,
    as_json: options.Json = False,
) -> None:
    """Show what an edit would do, and whether it widens access. Needs no engine, state or variables.

    Example: sandctl diff <(git show main:sandctl.yaml) sandctl.yaml
    """
    from sandctl_policy.diff import diff as difference
    from sandctl_policy.diff import load_pair

    plan = {
        "actions": difference(*load_pair(absolute(old, os.getcwd()), absolute(new, os.getcwd()), os.environ))
    }
    (emit if as_json else show_plan)(plan)
    if exit_code and plan["actions"]:
        raise typer.Exit(options.PENDING)


def trust(
    context: typer.Context,
    config: options.Config = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the change.")] = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Show and approve changes to a policy that lies where a sandbox can write.

    On a terminal it asks first; elsewhere, running it is the approval.

    Example: sandctl trust
    """
    from sandctl.api.approval import review

    source = find_source(context, config)
    policy = source.load_untrusted()
    found = review(source, policy)
    if not as_json:
        for file in found["files"]:
            say(f"{short_path(file['path'])}: {file['change']}")
            for line in file["details"]:
                say(f"    {line}")
        if found["files"]:
            show_plan(found)
    approving = bool(found["files"]) and not dry_run
    if approving:
        confirm("Approve this?", force or not sys.stdin.isatty())
        source.registry.approve(policy.files)
    if as_json:
        emit(found | {"approved": approving})
    elif approving or not found["files"]:
        say("Approved." if approving else "Nothing needs approval.")

"""Commands about the policy alone. None of them needs an engine."""

import os
import sys
from typing import Annotated

import typer

from sandctl.cli import options
from sandctl.cli.console import confirm, emit, say, tell
from sandctl.cli.opening import NO_POLICY, find_source, load_to_show
from sandctl.cli.render_plan import idle_policy_note, show_plan
from sandctl.cli.unapproved import awaiting, say_awaiting
from sandctl.store.instance import Instance
from sandctl.store.tool_allowlists import ToolAllowlists
from sandctl_policy.errors import PolicyError
from sandctl_policy.identity import SandboxKey
from sandctl_policy.paths import absolute
from sandctl_policy.reading.discovery import OWN_NAMES
from sandctl_policy.tree import short_path


def init(
    context: typer.Context,
    config: options.Config = None,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            "--allow", metavar="HOST", help="A host that the sandbox may reach. Repeat it for more."
        ),
    ] = None,
) -> None:
    """Write a policy that mounts this project, and beside it the schema that editors complete from.

    Example: sandctl init --allow packages.example.org
    """
    from sandctl.cli.starter import write_starter

    named = config or context.find_root().params.get("config") or os.environ.get("SANDCTL_CONFIG")
    # A new sandctl.yaml would be found ahead of a sandctl.json, and leave its sandboxes behind.
    write_starter(
        absolute(named or next(filter(os.path.lexists, OWN_NAMES), OWN_NAMES[0]), os.getcwd()), allow or []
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
            [fault.to_json() for fault in advice(policy, thorough=True)],
            [source.to_json() for source in policy.unused],
        )
        emit({"valid": True, "errors": [], "warnings": warnings, "unused": unused} | awaiting(policy.files))
        return
    for warning in advice(policy, thorough=True):
        tell("warning", "yellow", str(warning))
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

    def allowlist_of(key: SandboxKey) -> list[str] | None:
        instance = Instance.read(folder := policy.controller["stateDir"])
        return ToolAllowlists(folder, instance.id).of(key) if instance else None

    if user is not None or chat is not None:
        from sandctl.service.selection import Selection
        from sandctl_policy.targets import Targets

        session = Selection(agent, session, user, chat).key(Targets(policy))
    found = explanation(policy, agent, session, tool, allowlist_of) | awaiting(policy.files)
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

    before, after = load_pair(absolute(old, os.getcwd()), absolute(new, os.getcwd()), os.environ)
    # A policy that was read from a pipe can never come into force, so it needs no approval.
    is_file = os.path.isfile(after.path or "")
    plan = {"actions": difference(before, after)} | (awaiting(after.files) if is_file else {})
    (emit if as_json else show_plan)(plan)
    if not as_json:
        say_awaiting(plan)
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
    from sandctl.service.approval import review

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

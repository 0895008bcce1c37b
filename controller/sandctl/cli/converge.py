"""Commands that compare the policy with the engine, and close the gap."""

import signal
from contextlib import suppress
from enum import StrEnum
from typing import Annotated, Any

import typer

from sandctl.cli import options
from sandctl.cli.console import confirm, emit, say, tell
from sandctl.cli.invoker import invoker
from sandctl.cli.opening import find_source, open_for, open_to_use, warn_about
from sandctl.cli.render_plan import idle_policy_note, show_plan
from sandctl.cli.unapproved import awaiting, say_awaiting, stays_in_its_instance
from sandctl.service.policy_source import Location, PolicySource
from sandctl_policy.errors import InvalidSelection, PolicyError
from sandctl_policy.policy import Policy


class LogFormat(StrEnum):
    text = "text"
    json = "json"


def _show(report: dict[str, Any], unchanged: int, policy: Policy, as_json: bool) -> None:
    note = idle_policy_note(policy)
    if as_json:
        emit(report)
    elif report["actions"] or not note:
        show_plan(report, unchanged)
    for warning in report.get("warnings", ()):
        tell("warning", "yellow", warning)
    if note:
        tell("note", "cyan", note) if as_json else say(note)


def finish(report: dict[str, Any], policy: Policy, as_json: bool) -> None:
    _show(report, report.pop("unchanged"), policy, as_json)
    if "error" in report:
        tell("error", "red", report["error"])
    if "error" in report or any(action["outcome"] == "failed" for action in report["actions"]):
        raise typer.Exit(1)


def plan(
    context: typer.Context,
    config: options.Config = None,
    exit_code: options.ExitCode = False,
    as_json: options.Json = False,
    out: Annotated[
        str | None,
        typer.Option("--out", metavar="FILE", help="Save it, for `reconcile --plan`. It holds no secret."),
    ] = None,
) -> None:
    """Show what `reconcile` would do. Changes nothing.

    Example: sandctl plan --exit-code
    """
    from sandctl.service.approval import review

    source = find_source(context, config)
    policy = source.load() if out else source.load_untrusted()
    warn_about(policy)
    held = awaiting(policy.files)
    if held and not stays_in_its_instance(source, policy):
        tell("note", "cyan", "compared with what was last approved, not with the containers")
        report, unchanged = {"actions": review(source, policy)["actions"], "notes": []}, 0
    else:
        report, unchanged = _against_engine(source, policy, out)
    _show(report | held, unchanged, policy, as_json)
    if not as_json:
        say_awaiting(held)
    if exit_code and (report["actions"] or held):
        raise typer.Exit(options.PENDING)


def _against_engine(source: PolicySource, policy: Policy, out: str | None) -> tuple[dict[str, Any], int]:
    from sandctl.service import saved_plan
    from sandctl.service.doctor.neighbours import peers_containers

    # A saved plan is tied to its instance, which must therefore exist.
    with open_for(source, Location.of(policy), writable=bool(out), policy=policy) as controller:
        found = (survey := controller.plan(policy)).plan
        if out:
            saved_plan.save(out, controller.state.instance, policy, survey)
        if controller.state.is_new and (others := controller.other_instances()):
            tell("note", "cyan", f"this would be a new instance; others on this engine: {', '.join(others)}")
        if peers := peers_containers(controller.context.engine):
            tell(
                "note",
                "cyan",
                f"sandctl does not govern OpenClaw's own {len(peers)} container(s); `sandctl doctor` lists them",
            )
    return found.to_json(), found.unchanged


def reconcile(
    context: typer.Context,
    config: options.Config = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    wait: Annotated[
        bool, typer.Option("--wait", help="Stay until replaced containers have finished their work.")
    ] = False,
    as_json: options.Json = False,
    saved: Annotated[
        str | None,
        typer.Option(
            "--plan", metavar="FILE", help="Apply only if the policy and images still match this saved plan."
        ),
    ] = None,
) -> None:
    """Make the containers match the policy, once.

    Example: sandctl reconcile --wait
    """
    if saved:
        invoker.get().require_own_process()
        _require_current(saved, source := find_source(context, config), policy := source.load())
    if dry_run:
        plan(context, config, as_json=as_json)
        return
    if not saved:
        policy = (source := find_source(context, config)).load()
    warn_about(policy)
    with open_for(source, Location.of(policy), writable=True, policy=policy) as controller:
        report = invoker.get().wait(controller.core, controller.reconcile(policy, wait=wait))
    finish(report, policy, as_json)


def _require_current(path: str, source: PolicySource, policy: Policy) -> None:
    from sandctl.service.saved_plan import require_current

    with open_for(source, Location.of(policy), writable=False, policy=policy) as controller:
        require_current(path, controller.state.instance, policy, controller.plan(policy).observed.images)


def watch(
    context: typer.Context,
    config: options.Config = None,
    log_format: Annotated[
        LogFormat, typer.Option("--log-format", help="How to log, on stderr.")
    ] = LogFormat.text,
) -> None:
    """Keep the containers matching the policy, until stopped. Sandboxes outlive it.

    Example: sandctl watch --log-format json
    """
    from sandctl.api.routing import Router
    from sandctl.memory import prepare_for_long_run
    from sandctl.service.controller import Controller
    from sandctl.service.logs import LogReporter
    from sandctl.service.twins import refuse_copied_policy
    from sandctl.store.instance import Instance

    prepare_for_long_run()
    source, reporter = find_source(context, config), LogReporter(log_format.value)
    try:
        policy = source.load()
        location = Location.of(policy)
        if note := idle_policy_note(policy):
            reporter.warning("nothing to manage", fix=note)
    except PolicyError:
        # A restart while the file is broken must not end the upkeep of what is running.
        location = source.locate()
        if Instance.read(location.folder) is None:
            raise
    refuse_copied_policy(source, location.folder, may_replace=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), Controller(source, location, reporter, writable=True) as controller:
        Router(controller)
        controller.core.run(controller.leadership.watch(source))


def recreate(
    context: typer.Context,
    config: options.Config = None,
    everything: Annotated[bool, typer.Option("--all", help="Every sandbox.")] = False,
    agent: Annotated[str | None, options.agent_option("All of an agent's sandboxes.")] = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    browser: options.Browser = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Replace containers with fresh ones. Files are kept, and running work finishes first.

    Example: sandctl recreate --agent work --force
    """
    from sandctl.service.selection import Selection

    selection = Selection(agent, session, user, chat)
    if everything == (selection != Selection()) and (everything or not browser):
        raise InvalidSelection("say which: either --all, or --agent, --session or --user")
    with open_to_use(context, config) as controller:
        keys = controller.existing(selection, browsers=browser)
        if keys:
            confirm(f"Recreate {'the browsers of ' if browser else ''}{', '.join(keys)}?", force)
        finish(
            controller.core.run(controller.recreate(keys, browsers=browser)),
            controller.state.applied.current().policy,
            as_json,
        )

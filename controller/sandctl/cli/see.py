"""Commands that report on an instance. They change nothing, and need no variables."""

import time
from collections import Counter
from typing import TYPE_CHECKING, Any

import typer

from sandctl.cli import options
from sandctl.cli.console import emit, out, say, styled, table
from sandctl.cli.opening import NO_POLICY, open_existing
from sandctl.cli.render_plan import idle_policy_note
from sandctl.cli.rollout import show_holds, show_rollouts
from sandctl.errors import EngineError
from sandctl.reconcile.survey import survey_all
from sandctl.store.disk import MAKE_ROOM, is_full
from sandctl.text import size_text
from sandctl_policy.tree import short_path
from sandctl_policy.units import format_age

if TYPE_CHECKING:
    from sandctl.planning.listing import SandboxInfo
    from sandctl.service.controller import Controller

_COLOURS = {"running": "green", "stale": "yellow", "draining": "yellow", "waiting": "yellow", "failed": "red"}


def list_(
    context: typer.Context,
    config: options.Config = None,
    agent: options.OnlyAgent = None,
    session: options.Session = None,
    user: options.OnlyUser = None,
    chat: options.Chat = None,
    browser: options.Browser = False,
    as_json: options.Json = False,
) -> None:
    """List sandboxes, and whether each matches the policy.

    Example: sandctl list --json
    """
    from sandctl.service.selection import Selection

    with open_existing(context, config, writable=False) as controller:
        targets = controller.policy.view()
        found = controller.list(Selection(agent, session, user, chat), targets, browsers=browser)
    if as_json:
        emit(
            {"containers": [], "browsers": []}
            | {"browsers" if browser else "containers": [i.to_json() for i in found]}
        )
    elif browser and not found:
        say("No browsers. A sandbox has one with browser.enabled, where the `browser` tool is allowed.")
    elif not found and Selection(agent, session, user, chat) != Selection():
        say("No sandbox matches; `sandctl list` alone shows them all.")
    elif not found:
        hint = "`sandctl reconcile` creates those that the policy declares."
        say(
            f"No sandboxes. {idle_policy_note(targets.policy) or hint}"
            if controller.source.path
            else f"No sandboxes, and {NO_POLICY}."
        )
    else:
        stored = ["DISK", "SNAPSHOTS"] * any(info.disk_limit or info.snapshots for info in found)
        table(
            ["NAME", "STATE", "IMAGE", "MATCHES", "AGE", "IDLE", "SOCKET", *stored, "SESSION OR AGENT"],
            [[*_row(info), *_stored(info)[: len(stored)], (info.key, None)] for info in found],
        )
        _reasons(found)


def _row(info: "SandboxInfo") -> list[tuple[str, str | None]]:
    differs = [
        name for name, same in (("image", info.image_matches), ("config", info.config_matches)) if not same
    ]
    age, idle = (format_age(time.time() - at) if at else "-" for at in (info.created_at, info.last_used_at))
    matches = (
        (f"no: {', '.join(differs)}", "yellow") if differs else ("yes" if info.created_at else "-", None)
    )
    plain = [(text, None) for text in (age, "busy" if info.busy else idle, info.socket or "-")]
    return [(info.name, None), (info.state, _COLOURS.get(info.state)), (info.image, None), matches, *plain]


def _stored(info: "SandboxInfo") -> list[tuple[str, str | None]]:
    used = "-" if info.disk_used is None else size_text(info.disk_used)
    disk = f"{used} / {size_text(info.disk_limit)}" if info.disk_limit else "-"
    is_over = info.disk_limit and (info.disk_used or 0) > info.disk_limit
    return [(disk, "red" if is_over else None), (str(info.snapshots or "-"), None)]


def _reasons(found: "list[SandboxInfo]") -> None:
    troubled = [info for info in found if info.state in _COLOURS and info.state != "running"]
    if troubled or any(info.storage_error for info in found):
        out()
    for info in found:
        if info.storage_error:
            out(styled(f"{info.key}: "), styled(info.storage_error, "yellow"))
    for info in troubled:
        out(
            styled(f"{'the browser of ' if info.is_browser else ''}{info.key} is "),
            styled(info.state, _COLOURS[info.state]),
            styled(": " + info.reason.replace("\n", "\n    ")),
        )


def status(context: typer.Context, config: options.Config = None, as_json: options.Json = False) -> None:
    """Show the instance's health. Exits with 1 where something has failed or can't be reached.

    Example: sandctl status
    """
    with open_existing(context, config, writable=False) as controller:
        report, found = _status(controller)
    if as_json:
        emit(report)
    else:
        _show_status(report)
        _reasons(found)
    if report["health"] == "degraded":
        raise typer.Exit(1)


def _status(controller: "Controller") -> "tuple[dict[str, Any], list[SandboxInfo]]":
    from sandctl.service.rollouts import progress
    from sandctl.service.watcher_status import watcher_status

    state, targets = controller.state, controller.policy.view()
    applied, watcher = state.applied.find(), watcher_status(state)
    found, pending, engine_error, warnings, rollouts = [], None, None, [], []
    silence = controller.core.run(controller.leadership.silence())
    if watcher and silence:
        watcher["error"] = silence
    try:
        survey = survey_all(controller.context, targets)
        found, pending = survey.sandboxes, len(survey.plan.actions)
        warnings = list(survey.plan.warnings)
        rollouts = progress(targets, survey.observed, controller.context.clock.now())
        engine_error = controller.context.engine.audit(mend=False)
    except EngineError as error:
        engine_error = str(error)
    policy_error = controller.policy.error or (watcher or {}).get("policyError")
    failed = any(info.failing for info in found) or any(one["error"] for one in rollouts)
    full = next(filter(is_full, (state.folder, *sorted(applied.roots if applied else ()))), None)
    disk_error = full and f"the disk that holds {full} is full; {MAKE_ROOM}"
    degraded = disk_error or engine_error or policy_error or failed or silence or (watcher or {}).get("error")
    report = {
        "health": "degraded" if degraded else "pending" if pending else "converged",
        "instance": {
            "name": state.instance.name,
            "id": None if state.is_new else state.instance.id,
            "stateDir": state.folder,
        },
        "policy": {
            "file": controller.source.path,
            "revision": applied and applied.revision,
            "error": policy_error,
            "undoneTo": applied.undo.to if applied and applied.undo else None,
        },
        "engine": {"address": controller.context.engine.address, "error": engine_error},
        "disk": {"error": disk_error},
        "watcher": watcher,
        "leader": {"pid": state.locks.leader().holder(), "error": silence},
        "helper": {"pid": pid} if (pid := state.locks.helper().holder()) else None,
        "sandboxes": dict(Counter(info.state for info in found if not info.is_browser)),
        "browsers": dict(Counter(info.state for info in found if info.is_browser)),
        "sockets": dict(Counter(info.socket for info in found if info.socket and not info.is_browser)),
        "pending": pending,
        "rollouts": rollouts,
        "paused": state.rollouts.read().paused,
        "warnings": warnings,
        "note": idle_policy_note(targets.policy) if controller.source.path or applied else NO_POLICY,
    }
    return report, found


def _show_status(report: dict[str, Any]) -> None:
    def line(label: str, text: str, problem: str | None = None) -> None:
        out(styled(label, width=11), styled(text))
        if problem:
            out(styled(" " * 11 + problem.replace("\n", "\n" + " " * 11), "red"))

    instance, policy, engine, watcher = (report[name] for name in ("instance", "policy", "engine", "watcher"))
    line(
        "health",
        report["health"]
        + (f": {report['pending']} action(s); see `sandctl plan`" if report["pending"] else ""),
    )
    line(
        "instance", f"{instance['name']} ({instance['id'] or 'not started'}), state in {instance['stateDir']}"
    )
    revision = f"revision {policy['revision']} is applied" if policy["revision"] else "never applied"
    line("policy", f"{short_path(policy['file'] or '(no file)')}; {revision}", policy["error"])
    line("engine", engine["address"], engine["error"])
    if report["disk"]["error"]:
        line("disk", "full", report["disk"]["error"])
    if watcher is None:
        line("watcher", "not running; `sandctl watch` follows edits by itself", report["leader"]["error"])
    else:
        line(
            "watcher", f"running, pid {watcher.get('pid')}", None if engine["error"] else watcher.get("error")
        )
    if report["helper"]:
        line("helper", f"pid {report['helper']['pid']}, which serves background work until that ends")
    counts = ", ".join(f"{count} {state}" for state, count in report["sandboxes"].items())
    line("sandboxes", counts or ("unknown" if engine["error"] else "none"))
    for name in filter(report.get, ("browsers", "sockets")):
        line(name, ", ".join(f"{count} {state}" for state, count in report[name].items()))
    show_rollouts(report["rollouts"])
    show_holds(policy["undoneTo"], report["paused"])
    for warning in report["warnings"]:
        out(styled("warning", "yellow", width=11), styled(warning))
    if report["note"]:
        say(report["note"])

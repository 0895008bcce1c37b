"""`sandctl rollout`: follow a change, hold it, or take it back."""

import time
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sandctl.cli import options
from sandctl.cli.console import confirm, emit, out, say, styled, table, tell
from sandctl.cli.converge import finish
from sandctl.cli.opening import open_existing
from sandctl.cli.render_plan import show_plan
from sandctl.errors import StateError
from sandctl.planning.drift import short_id

if TYPE_CHECKING:
    from sandctl.service.controller import Controller

_POLL, _WATCHER_PATIENCE = 0.5, 3.0
_COLOURS = {"halted": "red", "paused": "yellow", "good": "green"}


def show_rollouts(rollouts: list[dict[str, Any]]) -> None:
    for one in rollouts:
        what = (
            f"revision {one['revision']} ({one['change']})"
            if one["revision"]
            else "a change that is not yet applied"
        )
        canaries = f"; on trial in {', '.join(one['canaries'])}" if one["canaries"] else ""
        out(
            styled("rollout", width=11),
            styled(one["stage"], _COLOURS.get(one["stage"])),
            styled(f": {what}; {one['updated']} of {one['sandboxes']} sandboxes have it{canaries}"),
        )
        if one["error"]:
            fix = "Fix the cause, or run `sandctl rollout undo`; `sandctl rollout resume` tries it again."
            out(styled(" " * 11 + f"{one['error']}\n{fix}".replace("\n", "\n" + " " * 11), "red"))


def status(
    context: typer.Context,
    config: options.Config = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Stay until it has finished, halted or been paused.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show how far each change has got. Exits with 1 where one is halted; after --wait, with 3 if one is unfinished.

    Example: sandctl rollout status --wait
    """
    from sandctl.reconcile.observe import Observer
    from sandctl.service.rollouts import progress

    with open_existing(context, config, writable=False) as controller:
        state = controller.state
        while True:
            targets = controller.policy.view()
            observed = Observer(controller.context, probe=False).active(targets)
            rollouts = progress(targets, observed, controller.context.clock.now())
            is_moving = rollouts and all(one["stage"] not in ("halted", "paused") for one in rollouts)
            if not (wait and is_moving and state.locks.leader().held_exclusively()):
                break
            controller.reporter.progress(
                "rolling out", ", ".join(f"{one['updated']} of {one['sandboxes']}" for one in rollouts)
            )
            time.sleep(_POLL)
        controller.reporter.progress("rolling out", None)
        applied = state.applied.find()
    undone_to = applied.undo.to if applied and applied.undo else None
    if as_json:
        emit(
            {
                "revision": applied and applied.revision,
                "undoneTo": undone_to,
                "paused": observed.book.paused,
                "rollouts": rollouts,
            }
        )
    else:
        show_rollouts(rollouts) if rollouts else say("No rollout is under way.")
        show_holds(undone_to, observed.book.paused)
    if wait and is_moving:
        tell("note", "cyan", "no watcher runs, so the rollout goes on only with `sandctl reconcile`")
    if any(one["stage"] == "halted" for one in rollouts):
        raise typer.Exit(1)
    if wait and rollouts:
        raise typer.Exit(options.PENDING)


def show_holds(undone_to: int | None, paused: bool) -> None:
    if undone_to:
        say(f"Revision {undone_to} stands in for the file, until the file or an image next changes.")
    if paused:
        say("Rollouts are paused, except for revocations. `sandctl rollout resume` lets them go on.")


def history(context: typer.Context, config: options.Config = None, as_json: options.Json = False) -> None:
    """List the revisions that are kept. Each is a policy with its images.

    Example: sandctl rollout history
    """
    from sandctl.service import rollouts

    with open_existing(context, config, writable=False) as controller:
        revisions = rollouts.history(controller.state.rollouts.read())
    if as_json:
        emit({"revisions": revisions})
    elif revisions:
        table(["REVISION", "AT", "OUTCOME", "IMAGES", "CHANGE"], list(map(_row, revisions)))
    else:
        say("No revision is recorded yet; `sandctl reconcile` records the first.")


def _row(revision: dict[str, Any]) -> list[tuple[str, str | None]]:
    return [
        (str(revision["revision"]), None),
        (time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(revision["atMs"] / 1000)), None),
        (revision["outcome"], _COLOURS.get(revision["outcome"])),
        (", ".join(short_id(found) for found in revision["images"].values() if found) or "-", None),
        (revision["change"], None),
    ]


def _tell_watcher(controller: "Controller") -> bool:
    """Has the watcher look again, and returns whether one runs.

    This is also called before a write, to refuse the first release's watcher, which would ignore the write.
    """
    from sandctl.service.control import LeaderSilent

    if controller.state.applied.find() is None:
        raise StateError("no policy has been applied yet; run `sandctl reconcile` first")
    with suppress(LeaderSilent):  # it reads what is stored when it wakes
        return (
            controller.core.run(controller.leadership.ask_watcher({"op": "look"}, _WATCHER_PATIENCE))
            is not None
        )
    return True


def pause(context: typer.Context, config: options.Config = None) -> None:
    """Hold back every change to containers, except those that take access away.

    Example: sandctl rollout pause
    """
    from sandctl.service import rollouts

    with open_existing(context, config, writable=True) as controller:
        _tell_watcher(controller)
        rollouts.pause(controller.context)
    show_holds(None, True)


def resume(context: typer.Context, config: options.Config = None) -> None:
    """End a pause, and try any halted rollout again.

    Example: sandctl rollout resume
    """
    from sandctl.service import rollouts

    with open_existing(context, config, writable=True) as controller:
        _tell_watcher(controller)
        rollouts.resume(controller.context)
        say(
            "Rollouts go on."
            if _tell_watcher(controller)
            else "Rollouts go on at the next `sandctl reconcile`."
        )


def undo(
    context: typer.Context,
    config: options.Config = None,
    to: Annotated[
        int | None,
        typer.Option(
            "--to", metavar="N", min=1, help="A revision. Default: the last before this that did not halt."
        ),
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Bring back an earlier revision's settings and images, until the file or an image next changes.

    Example: sandctl rollout undo --to 4 --force
    """
    from sandctl.reconcile.survey import survey_all
    from sandctl.service import rollouts

    with open_existing(context, config, writable=True) as controller:
        _tell_watcher(controller)
        if controller.source.path:  # or an edit that is not yet applied would end the undo at once
            controller.core.run(controller.refresh())
        undoing = rollouts.prepare_undo(controller.context, to)
        if not (force or as_json):
            plan = survey_all(controller.context, undoing.targets).plan
            show_plan(plan.to_json(), plan.unchanged)
        confirm(f"Go back to revision {undoing.undo.to}?", force)
        rollouts.undo(controller.context, undoing)
        controller.core.run(controller.leadership.ask_watcher({"op": "reload"}, _WATCHER_PATIENCE))
        finish(controller.core.run(controller.converge()), undoing.targets.policy, as_json)
    if not as_json:
        show_holds(undoing.undo.to, False)

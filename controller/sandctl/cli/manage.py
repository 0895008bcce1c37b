"""Commands that start, stop and remove sandboxes by hand."""

from typing import TYPE_CHECKING, Annotated

import typer

from sandctl.cli import options
from sandctl.cli.console import confirm, emit, say
from sandctl.cli.opening import open_existing, open_for, open_to_use
from sandctl.errors import SandboxNotFound
from sandctl.service.policy_source import Location, PolicySource
from sandctl_policy.errors import InvalidSelection

if TYPE_CHECKING:
    from sandctl.engine.protocol import Engine


def report_outcomes(outcomes: dict[str, str], as_json: bool) -> None:
    if as_json:
        emit({"sandboxes": [{"key": key, "outcome": outcome} for key, outcome in outcomes.items()]})
        return
    for key, outcome in outcomes.items():
        say(
            f"{key}: {'busy; this takes effect when its running work ends (--now ends it)' if outcome == 'deferred' else outcome}"
        )
    if not outcomes:
        say("No sandboxes.")


def start(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    as_json: options.Json = False,
) -> None:
    """Start a sandbox, creating it if need be. Counts as a use.

    Example: sandctl start --agent work --session review
    """
    from sandctl.service.selection import Selection

    with open_to_use(context, config) as controller:
        key = Selection(agent, session, user, chat).key(controller.state.applied.current().targets)
        controller.core.run(controller.bring_up(key))
    report_outcomes({key: "running"}, as_json)


def stop(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: options.User = None,
    chat: options.Chat = None,
    now: options.Now = False,
    as_json: options.Json = False,
) -> None:
    """Stop a sandbox until its next use. Its files are kept.

    Example: sandctl stop --agent work
    """
    from sandctl.service.selection import Selection

    with open_existing(context, config, writable=True) as controller:
        key = controller.known_key(Selection(agent, session, user, chat))
        stopped = controller.core.run(controller.stop(key, now=now))
    report_outcomes({key: "stopped" if stopped else "deferred"}, as_json)


def rm(
    context: typer.Context,
    config: options.Config = None,
    agent: options.Agent = None,
    session: options.Session = None,
    user: Annotated[
        str | None, typer.Option("--user", metavar="ID", help="A user. Without --chat, all their sandboxes.")
    ] = None,
    chat: options.Chat = None,
    purge: options.Purge = False,
    now: options.Now = False,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Remove a sandbox's container until its next use. Its files are kept, unless --purge.

    Example: sandctl rm --user alice --purge
    """
    from sandctl.service.selection import Selection

    selection = Selection(agent, session, user, chat)
    with open_existing(context, config, writable=True) as controller:
        if user is None or chat is not None:
            keys = [controller.known_key(selection)]
            if purge and session is not None and session != keys[0] and keys[0].count(":") < 2:
                raise InvalidSelection(
                    f"that session has no storage of its own; to purge all of {keys[0]}, pass --session {keys[0]}"
                )
        elif not (keys := controller.keys_to_remove(selection, purge=purge)):
            raise SandboxNotFound(f"user {user} has no sandbox")
        confirm(f"Remove {', '.join(keys)}{', and delete the private storage' if purge else ''}?", force)
        gone = controller.core.run(controller.remove_all(keys, purge=purge, now=now))
    report_outcomes(
        {key: ("purged" if purge else "removed") if gone[key] else "deferred" for key in keys}, as_json
    )


def down(
    context: typer.Context,
    config: options.Config = None,
    purge: options.Purge = False,
    now: options.Now = False,
    instance: Annotated[
        str | None,
        typer.Option("--instance", metavar="ID", help="Another instance, by the id that `doctor` shows."),
    ] = None,
    force: options.Force = False,
    as_json: options.Json = False,
) -> None:
    """Remove all of this instance's containers. Running work gets revokeTimeout to finish.

    Example: sandctl down --purge --force
    """
    from sandctl.service.doctor.neighbours import state_folder_of
    from sandctl.service.watcher_status import watcher_status

    opened = open_existing(context, config, writable=instance is None)
    if instance is not None:
        with opened as own:
            if (folder := state_folder_of(instance)) is None:
                _remove_leftovers(own.context.engine, instance, force, as_json)
                return
        opened = open_for(PolicySource({}), Location(folder, instance), writable=True)
    with opened as controller:
        state, keys = controller.state, []
        if not state.is_new:
            if state.applied.find() is None:
                controller.core.run(controller.refresh())
            storage = ", and delete all private storage" if purge else ""
            which = f"{state.instance.name} ({state.applied.current().policy.path or 'no file'})"
            confirm(f"Remove every container of instance {which}{storage}?", force)
            keys = controller.core.run(controller.down(purge=purge, now=now))
            if watcher_status(state) is not None:
                controller.reporter.info(
                    "the watcher still runs; a sandbox comes back on `sandctl start` or its next use"
                )
    report_outcomes(dict.fromkeys(keys, "purged" if purge else "removed"), as_json)


def _remove_leftovers(engine: "Engine", instance: str, force: bool, as_json: bool) -> None:
    """Removes the containers of an instance whose state is gone.

    Nothing tells whether they are busy, or where their storage is.
    """
    from sandctl.planning import labels

    found = engine.containers({labels.INSTANCE: instance})
    if not found and not engine.release(instance):
        raise SandboxNotFound(
            f"no container has the instance id {instance}; `sandctl doctor` lists the instances here"
        )
    if found:
        names = ", ".join(container.name for container in found)
        confirm(f"Remove {names}, with any work in them? Their files are kept.", force)
    for container in found:
        engine.remove(container.id)
    engine.release(instance)
    report_outcomes({container.labels[labels.KEY]: "removed" for container in found}, as_json)

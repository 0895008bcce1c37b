"""`sandctl events`."""

import json
import time
from contextlib import suppress
from datetime import datetime
from functools import cache
from itertools import islice
from typing import Annotated, get_args

import typer

from sandctl.cli import options
from sandctl.cli.console import emit, out, say, styled
from sandctl.cli.opening import open_existing
from sandctl.planning.drift import short_id
from sandctl.store.events import OUTCOMES, Event, EventKind
from sandctl_policy.identity import SandboxKey
from sandctl_policy.units import is_bare_number, parse_duration

_POLL = 0.2
_KINDS = get_args(EventKind)
_COLOURS = {
    "done": "green",
    "ok": "green",
    "refused": "yellow",
    "cancelled": "yellow",
    "started": "green",
    "running": None,
}


def events(
    context: typer.Context,
    config: options.Config = None,
    agent: options.OnlyAgent = None,
    session: options.Session = None,
    user: options.OnlyUser = None,
    chat: options.Chat = None,
    last: Annotated[
        int, typer.Option("--last", "-n", min=0, help="How many to start with; 0 for all.")
    ] = 200,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new ones.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --follow, one event a line.")
    ] = False,
    kind: Annotated[
        list[str] | None, typer.Option("--kind", metavar="KIND", help=f"Only these: {', '.join(_KINDS)}.")
    ] = None,
    outcome: Annotated[
        list[str] | None,
        typer.Option("--outcome", metavar="WORD", help="Only these, such as refused or failed."),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            "--since", metavar="TIME", help="Only from then on: 15m, 2026-03-01 or 2026-03-01T09:30."
        ),
    ] = None,
) -> None:
    """Show what the loop did and why, and what sandboxes ran, called and were refused.

    Example: sandctl events --agent work --kind command --since 1h
    """
    from sandctl.service.selection import Selection

    selection, start = Selection(agent, session, user, chat), _moment(since)
    kinds, outcomes = _words(kind, _KINDS, "--kind"), _words(outcome, OUTCOMES, "--outcome")
    with open_existing(context, config, writable=False) as controller, suppress(KeyboardInterrupt):
        state = controller.state

        @cache
        def is_selected(key: SandboxKey) -> bool:
            return selection == Selection() or (
                bool(key) and selection.matches(state.applied.current().targets, key)
            )

        def is_chosen(event: Event) -> bool:
            fits = (not kinds or event.kind in kinds) and (not outcomes or event.outcome in outcomes)
            return fits and event.at >= start and is_selected(event.sandbox)

        seen = state.events.latest()
        shown = [*islice(filter(is_chosen, state.events.backwards(seen)), last or None)][::-1]
        if as_json and not follow:
            emit({"events": [event.to_json() for event in shown]})
            return
        if not shown and not follow:
            applied = state.applied.find()
            is_off = kinds & {"command", "file"} and not (
                applied and applied.policy.controller["audit.commands"]
            )
            say("No events." + " To record commands, set controller.audit.commands to true." * bool(is_off))
        while True:
            for event in shown:
                typer.echo(json.dumps(event.to_json())) if as_json else _show(event)
            if not follow:
                return
            time.sleep(_POLL)
            found = state.events.after(seen)
            seen, shown = found[-1].number if found else seen, list(filter(is_chosen, found))


def _words(given: list[str] | None, known: tuple[str, ...], flag: str) -> set[str]:
    words = {word for text in given or () for word in text.lower().replace(",", " ").split()}
    if unknown := words.difference(known):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(known)}", param_hint=flag)
    return words


def _moment(text: str | None) -> float:
    if text is None:
        return 0
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).timestamp()
    with suppress(ValueError):
        if not is_bare_number(text):  # which could be seconds ago, or since 1970
            return time.time() - parse_duration(text.strip().removesuffix(" ago"))
    raise typer.BadParameter(
        "expected a duration such as 15m or 2d, or a time such as 2026-03-01T09:30", param_hint="--since"
    )


def _show(event: Event) -> None:
    took = "" if event.duration is None else f"{event.duration * 1000:.0f} ms"
    out(
        styled(time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.at)), dim=True, width=21),
        styled(event.kind, width=12),
        styled(f"{event.sandbox.owner or '-'}{' (browser)' * event.sandbox.is_browser}  ", width=22),
        # A sandbox chooses the name that it asks for, and must not forge a line with it.
        styled(event.name.replace("\n", "\\n") + "  ", width=22),
        styled(event.outcome, _COLOURS.get(event.outcome, "red"), width=11),
        styled(took, dim=True, width=10),
        styled(event.reason.partition("\n")[0]),
        styled(_details(event), dim=True),
    )


def _details(event: Event) -> str:
    if event.via:
        return f" ({'' if event.exit_code is None else f'exit {event.exit_code}, '}via {event.via})"
    # Every action records an image, but it is shown only when a container was made.
    if event.kind != "action" or event.name not in ("create", "recreate") or not event.image_id:
        return ""
    images = dict.fromkeys(map(short_id, filter(None, (event.previous_image_id, event.image_id))))
    return f" (revision {event.revision}, image {' -> '.join(images)})"

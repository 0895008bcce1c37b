"""What the leader does for those who ask: each queues keys with a wish, and waits for their syncs."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from sandctl.errors import SandboxBusy, SandboxFailed, SetupFailed, StateError
from sandctl.planning.actions import Ending
from sandctl.planning.serving import changes_to_come, fit_to_serve
from sandctl.reconcile import storage
from sandctl.reconcile.audience import audience
from sandctl.reconcile.context import Context
from sandctl.reconcile.dispatcher import Dispatcher
from sandctl.reconcile.forgetting import erase
from sandctl.reconcile.observe import Observer
from sandctl.reconcile.revisions import forget_history
from sandctl.reconcile.steering import steered_survey
from sandctl.reconcile.wishes import Look, Outcome, PutAway, Serving, Use
from sandctl.reporting import Reporter
from sandctl.store.records import Failure, Hold
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey
from sandctl_policy.units import format_duration

_MOST_TRIES = 5


def serving_of(look: Look) -> Serving | None:
    if (container := fit_to_serve(look.found, look.decision)) is None:
        return None
    return Serving(container, look.applied, not changes_to_come(look.decision), bool(look.found.old))


def warn_if_stale(look: Look, reporter: Reporter) -> None:
    if changes_to_come(look.decision) and look.found.record and (failure := look.found.record.failure):
        reporter.warning("the old container still serves", sandbox=look.found.key, error=failure.message)


class Requests:
    def __init__(self, context: Context, dispatcher: Dispatcher, reporter: Reporter) -> None:
        """`reporter` is the asker's."""
        self._context = context
        self._dispatcher = dispatcher
        self._reporter = reporter
        self._last: Look | None = None

    async def use(self, key: SandboxKey, wish: Use, *, watching: bool) -> Serving:
        """Brings the sandbox up. With no watcher, this also records the revision and advances any rollout."""
        if watching:
            return await self._use(key, wish)
        applied = self._context.state.applied.current()
        if applied.undo or applied.policy.controller["rollout.canary"]:
            await self._steer(key)
        try:
            return await self._use(key, wish)
        finally:
            book, done = self._context.state.rollouts.read(), self._last and self._last.decision.blueprint
            rollout = book.rollouts.get(done.template) if done else None
            is_known = rollout and rollout.wanted and rollout.proven and book.revision(applied.revision)
            if not is_known and (task := asyncio.current_task()) and not task.cancelling():
                await self._steer(key)

    async def _steer(self, key: SandboxKey) -> None:
        context = self._context
        with suppress(SandctlError, OSError):  # the use itself reports what is wrong
            await context.core.blocking(
                lambda: steered_survey(
                    context,
                    partial(Observer(context, probe=False).active, also=[key]),
                    patient=True,
                    asking=key,
                )
            )

    async def _use(self, key: SandboxKey, wish: Use) -> Serving:
        for _ in range(_MOST_TRIES):
            outcome = await self._dispatcher.ask(key, wish, self._reporter)
            self._last = outcome.last
            if (look := outcome.last) and (serving := serving_of(look)):
                warn_if_stale(look, self._reporter)
                return serving
            outcome.check()
            if look and look.found.record and (failure := look.found.record.failure):
                raise _still_failing(failure, self._context.clock.now())
        raise SandboxFailed(f"{key} does not stay up; see `sandctl status`")

    async def put_away(self, key: SandboxKey, *, removes: bool, now: bool, purge: bool) -> bool:
        """Stops or removes the sandbox and its browser.

        Returns False if either stays up until its running work ends.
        """
        hold: Hold = "removed" if removes else "stopped"
        wish = PutAway(hold, Ending(f"{hold} by hand", removes, 0 if now else None, purge))
        is_done = True
        for one in (key, *[key.browser] * self._context.state.claims.exists(key.browser)):
            (outcome := await self._dispatcher.ask(one, wish, self._reporter)).check()
            assert outcome.last is not None
            found = outcome.last.found
            if purge and found.containers:
                raise SandboxBusy(
                    f"the browser of {key} is in use, so its profile is kept; end that with --now"
                    if one.is_browser
                    else f"work has just started in {key}, so its storage is kept; try again"
                )
            is_done &= not (found.containers if removes else found.busy)
        return is_done

    async def down(self, *, now: bool, purge: bool, watching: bool) -> list[SandboxKey]:
        """Removes every container of the instance, and returns their keys. Running work gets `revokeTimeout`."""
        context, state = self._context, self._context.state
        applied = state.applied.current()
        observed = await context.core.blocking(
            lambda: Observer(context, probe=False).everything(applied.targets)
        )
        claimed = await context.core.blocking(lambda: [claim.key for claim in state.claims.all() if purge])
        deadline = context.clock.now() + (0 if now else applied.policy.controller["rollout.revokeTimeout"])

        async def take_down(key: SandboxKey) -> Outcome:
            # A watcher would bring a declared sandbox straight back, were its hold forgotten.
            forgets = not (watching and (key in applied.targets.declared or key.is_spare))
            wish = PutAway("removed", Ending("sandctl down", True, deadline, purge, forgets))
            return await self._dispatcher.ask(key, wish, self._reporter, _has_no_container)

        _check_all(await asyncio.gather(*map(take_down, dict.fromkeys([*observed.sandboxes, *claimed]))))
        await context.core.blocking(self._finish_down, claimed, purge)
        return [key for key, found in observed.sandboxes.items() if found.containers and not key.is_browser]

    def _finish_down(self, keys: list[SandboxKey], purge: bool) -> None:
        token = audience.set([self._reporter])
        try:
            if purge:
                storage.warn_of_strays(self._context)
                state = self._context.state
                state.tool_allowlists.keep_only(claim.key for claim in state.claims.all())
                erase(self._context, [*keys, *state.events.chats()])
            with suppress(StateError):  # the disk may be full, and `down` must still be able to clear it
                forget_history(self._context, purge=purge)
            self._context.engine.release(self._context.state.instance.id)
        finally:
            audience.reset(token)


def _has_no_container(outcome: Outcome) -> bool:
    return outcome.last is not None and not outcome.last.found.containers


def _check_all(outcomes: Iterable[Outcome]) -> None:
    for outcome in outcomes:
        outcome.check()


def _still_failing(failure: Failure, now: float) -> SandboxFailed:
    when = (
        ""
        if failure.retry_at is None
        else f" in {format_duration(max(round(failure.retry_at - now), 1))}, or"
    )
    message = f"{failure.message}\nIt is tried again{when} on a change of policy or `sandctl reconcile`."
    return SetupFailed(message, *failure.setup) if failure.setup else SandboxFailed(message)

"""What a leader does unasked: it turns edits, the engine's events and the passing of time into queued keys."""

import asyncio
import os
import sys
import time
import traceback
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from sandctl.errors import EngineUnavailable, StateError, TooManySandboxes, describe
from sandctl.planning.actions import Prune, Stop
from sandctl.reconcile.bookkeeper import enrol
from sandctl.reconcile.context import Context
from sandctl.reconcile.dispatcher import Dispatcher
from sandctl.reconcile.meter import Meter
from sandctl.reconcile.observe import Observer
from sandctl.reconcile.queue import WorkQueue
from sandctl.reconcile.steering import steered_survey
from sandctl.reconcile.survey import Survey, survey_all
from sandctl.reconcile.tidying import tidy
from sandctl.reconcile.wishes import EVICT, Outcome, Use, Wish
from sandctl.service.api_socket import ApiSocket
from sandctl.service.command_socket import hold_command_socket
from sandctl.service.engine_trigger import EngineTrigger
from sandctl.service.file_trigger import FileTrigger
from sandctl.service.fleet import Fleet
from sandctl.service.helping import HelperSwitch
from sandctl.service.loss_trigger import LossTrigger
from sandctl.service.policy_source import PolicySource
from sandctl.service.reload import Reloader
from sandctl.service.watcher_status import publish_status, withdraw_status
from sandctl.waiting import call_on_loop
from sandctl_policy.errors import PolicyError, SandctlError
from sandctl_policy.identity import SandboxKey

if TYPE_CHECKING:
    from sandctl.service.metrics import Metrics

Chore = Literal["policy", "resync", "active", "progress", "everything", "images", "pool"]
"""`active` surveys what is declared or running, and `everything` also what is stopped or pruned.
`progress` is `active` once a rollout's syncs have died down.
"""
_RETRY = 2.0
# Delays that let a burst of events merge, and let a new session's first commands have the machine to themselves.
_EVENTS_SETTLE, _REFILL_AFTER, _PLACES_SETTLE = 0.05, 0.1, 0.5
_CLOCK_JUMP = 60.0
# With more records than this, the full survey waits until an edit's first syncs have had a head start.
_SHORT_LEDGER = 200


class Watcher:
    def __init__(self, context: Context, source: PolicySource, end: Callable[[Exception], None]) -> None:
        self.dispatcher = Dispatcher(context, self._synced)
        self._context = context
        self._state = context.state
        self._reporter = context.reporter
        self._end = end
        self._loop = asyncio.get_running_loop()
        self._reloader = Reloader(source, self._state, self._reporter)
        self._meter = Meter(context, self.dispatcher.look_again)
        self._fleet = Fleet(context, self._meter)
        # Two lanes, so that an edit never waits for a slow engine.
        self._chores = WorkQueue[Chore, str](("files", "engine"), lambda lane: 1, self._do)
        self._reloaded: list[asyncio.Future[None]] = []
        self._files: FileTrigger | None = None
        self._events: EngineTrigger | None = None
        self._switch = HelperSwitch(context)
        self._api = ApiSocket(context, source.path, self._note_api)
        self._metrics: Metrics | None = None
        self._unusable_address: str | None = None
        self._revision = 0
        self._images: dict[str, str | None] = {}
        self._afresh = True
        self._has_surveyed = False
        self._clock_offset = context.clock.now() - time.monotonic()
        self._problems: dict[str, str | None] = {}
        self._unsound: str | None = None
        self._status: dict[str, Any] = {
            "pid": os.getpid(),
            "policyFile": source.path,
            "error": None,
            "startedAtMs": round(time.time() * 1000),
            "engine": context.engine.address,
        }
        self._commands = (
            asyncio.create_task(hold_command_socket(context, source.path)) if source.path else None
        )
        publish_status(self._state, self._status)
        self._losses = LossTrigger(self._on_loss, self._reporter) if sys.platform == "linux" else None
        context.sockets.start_watching(self._losses.watch if self._losses else None)
        self.dispatcher.queue.after_turn = self._chores.after_turn = self._note_rest
        self._reporter.info("watching", instance=self._state.instance.name, policy=source.path)
        self._add("policy")

    def _add(self, chore: Chore, delay: float = 0, postpone: bool = False) -> None:
        self._chores.add(chore, "files" if chore == "policy" else "engine", delay, postpone=postpone)

    def _on_loop(self, call: Callable[..., None]) -> Callable[..., None]:
        return partial(call_on_loop, self._loop, call)

    async def reload(self) -> PolicyError | None:
        """Puts the files in force, or gives the reason that they can't be. A save that is under way gets to finish."""
        self._reloaded.append(done := self._loop.create_future())
        if not self._chores.is_delayed("policy", "files"):
            self._add("policy")
        await done
        return self._reloader.error

    def look_afresh(self) -> None:
        self._afresh = True
        self._add("active")

    async def _do(self, chore: Chore, lane: str) -> None:
        try:
            self._state.require_present()
        except StateError as error:
            self._end(error)
            return
        problem = None
        try:
            await (self._follow_files() if chore == "policy" else self._follow_engine(chore))
        except (SandctlError, OSError) as error:
            problem = describe(error)
        except Exception:
            problem = traceback.format_exc()
        if problem:
            self._afresh = True
            self._add("policy" if chore == "policy" else "resync", _RETRY)
        if problem or chore not in ("images", "pool", "progress"):
            self._publish(lane, problem)

    async def _follow_files(self) -> None:
        waiting, self._reloaded = self._reloaded, []
        try:
            await self._context.core.blocking(self._reloader.reload)
        finally:
            for done in waiting:
                if not done.done():
                    done.set_result(None)
        applied = self._state.applied.current()
        if self._revision != applied.revision:
            self._revision, self._afresh, self._has_surveyed = applied.revision, True, False
            self._fleet.expect_change()
            self._context.sockets.follow()
            self._add("active")
            self._add("resync", applied.policy.controller["resync"])
        self._api.follow(applied.policy.controller)
        await self._context.core.blocking(self._keep_triggers)

    def _keep_triggers(self) -> None:
        controller = self._state.applied.current().policy.controller
        self._events = self._events or EngineTrigger(
            self._context, self._on_loop(self._on_event), self._on_loop(self._on_gap)
        )
        self._files = self._files or FileTrigger(
            self._on_loop(self._on_edit), self._on_loop(self._on_loss), self._reporter
        )
        self._files.follow(self._reloader.files, [self._state.claims.own_part(controller["ipcDir"])])
        self._serve_metrics(controller["metrics"])
        self._switch.arm()

    def _on_edit(self, delay: float) -> None:
        self._add("policy", delay, postpone=True)

    def _on_loss(self, path: str | None) -> None:
        """Handles the loss of something in the sockets' folder. `path` is None if a watched folder itself changed."""
        if path is None:
            self._add("policy", _EVENTS_SETTLE)  # which watches it again
            self._add("active", _EVENTS_SETTLE)
        elif key := self._context.sockets.key_at(path) or self._context.sockets.key_at(os.path.dirname(path)):
            self.dispatcher.look_again(key, _EVENTS_SETTLE)

    def _on_event(self, key: SandboxKey | None, is_update: bool) -> None:
        if key and is_update and self.dispatcher.queue.in_turn(key):
            return  # the event is most likely from that sync, which reads the limits back anyway
        if key:
            self.dispatcher.look_again(key, _EVENTS_SETTLE)
        else:
            self._add("images", _EVENTS_SETTLE)

    def _on_gap(self) -> None:
        """Surveys again, since the engine does not replay the events that were missed."""
        self._add("active")

    async def _follow_engine(self, chore: Chore) -> None:
        context, applied = self._context, self._state.applied.current()
        targets, blocking = applied.targets, context.core.blocking
        if chore == "pool":
            spares = [record.key for record in self._state.records.starting_with("spare:")]
            for key in (
                *await blocking(lambda: list(Observer(context).new_spares(targets, spares))),
                *self._fleet.missing(spares),
            ):
                self.dispatcher.queue.add(key, "rollout")
        elif chore == "images":
            if await blocking(
                lambda: any(context.engine.image_id(name) != had for name, had in self._images.items())
            ):
                self._afresh = True
                self._add("active")
        elif chore == "progress" and self.dispatcher.queue.has_waiting("rollout", "upkeep"):
            self._add("progress", _PLACES_SETTLE)  # a survey now would only slow the waiting syncs
        elif chore == "everything":
            self._follow(await blocking(survey_all, context, targets, watching=True), afresh=False)
            self._has_surveyed = applied.revision == self._revision
        else:
            if chore == "resync":
                self._begin_resync(applied.policy.controller["resync"])
            afresh, self._afresh = self._afresh, False
            observe = partial(Observer(context, probe=False).active, also=self._fleet.live)
            survey = await blocking(steered_survey, context, observe, patient=True)
            if self._state.applied.current().revision != applied.revision:  # as when an image has changed
                self._add("policy")
            await blocking(enrol, context, survey.plan)
            self._follow(survey, afresh=afresh)
            if afresh:
                self._add("everything", _PLACES_SETTLE * self._state.records.number_over(_SHORT_LEDGER))
            if (afresh or chore == "resync") and self._unsound != (
                unsound := await blocking(tidy, context, survey.observed)
            ):
                self._unsound = unsound
                if unsound:
                    self._reporter.error("sandboxes are not confined as declared", error=unsound)

    def _begin_resync(self, period: float) -> None:
        self._add("resync", period)
        self._add("policy")
        # The queue's clock stops while the machine sleeps, but deadlines use the wall clock, so a jump needs a fresh
        # survey.
        offset = self._context.clock.now() - time.monotonic()
        if abs(offset - self._clock_offset) > _CLOCK_JUMP:
            self._clock_offset, self._afresh = offset, True

    def _follow(self, survey: Survey, *, afresh: bool) -> None:
        self._images = dict(survey.observed.images)
        self._fleet.note_survey(survey)
        self.dispatcher.follow(survey.plan, afresh=afresh)
        self._status["lastPassAtMs"] = round(self._context.clock.now() * 1000)
        if self._metrics:
            self._metrics.passed(self._state.applied.current().policy.controller["resync"])

    def _synced(self, key: SandboxKey, wish: Wish, outcome: Outcome) -> None:
        self._fleet.note_sync(outcome)
        if isinstance(outcome.error, EngineUnavailable):
            self._add("active", _PLACES_SETTLE)  # the failed survey puts the error in `status`
        elif outcome.error and not isinstance(outcome.error, TooManySandboxes):
            self._reporter.error("sandbox failed", sandbox=key, error=outcome.message)
        if outcome.last and not outcome.postponed and self._state.rollouts.read().under_way:
            if outcome.error or outcome.last.decision.on_trial:
                self._add("active", _EVENTS_SETTLE)
            elif outcome.done or outcome.checked:
                self._add("progress", _PLACES_SETTLE, postpone=True)
        applied = self._state.applied.find()
        if applied and isinstance(wish, Use) and applied.targets.pool_for(key):
            self._add("pool", _REFILL_AFTER)
            if applied.targets.get(key).schedule.every:  # the spare that it took had no snapshot schedule
                self.dispatcher.look_again(key, _PLACES_SETTLE)
        # A place has come free, or a browser must follow its sandbox.
        if (
            self.dispatcher.left_out
            and wish != EVICT
            and any(isinstance(done, Stop | Prune) for done in outcome.done)
        ):
            self._add("active", _PLACES_SETTLE)
        blueprint = outcome.last and outcome.last.decision.blueprint
        if blueprint and blueprint.target.browser and (outcome.done or isinstance(wish, Use)):
            self.dispatcher.look_again(key.browser)

    def _note_rest(self) -> None:
        if self._has_surveyed and self.dispatcher.queue.idle and self._chores.idle:
            self._fleet.note_rest()
        if self._metrics:
            self._metrics.note_drift(self._fleet.pending)

    def _publish(self, lane: str, problem: str | None) -> None:
        self._problems[lane] = problem
        if (problem := next(filter(None, self._problems.values()), None)) != self._status["error"]:
            if problem:
                self._reporter.error("pass failed; nothing is removed meanwhile", error=problem)
            else:
                self._reporter.info("recovered")
        policy_error = self._reloader.error
        self._status |= {"error": problem, "policyError": policy_error and str(policy_error)}
        if self._metrics:
            self._metrics.turned(failed=bool(problem or self._unsound), policy_valid=policy_error is None)
        publish_status(self._state, self._status)

    def _note_api(self, address: str | None) -> None:
        if self._status.get("api") != address:
            self._status["api"] = address
            publish_status(self._state, self._status)

    def _serve_metrics(self, address: str | None) -> None:
        if self._metrics and self._metrics.address != address:
            self._metrics.close()
            self._metrics = None
        if address and not self._metrics:
            from sandctl.service.metrics import Metrics

            try:
                self._metrics, self._unusable_address = Metrics(self._state, address, self._fleet), None
                self._on_loop(self._add)("active")
            except OSError as error:  # sandboxes matter more, so the loop goes on
                if self._unusable_address != address:
                    fix = "free that port, or change controller.metrics"
                    self._reporter.error(
                        "can't serve metrics", address=address, fix=fix, error=describe(error)
                    )
                self._unusable_address = address

    async def close(self, syncs_over: Awaitable[None]) -> None:
        if self._commands:
            self._commands.cancel()
        await asyncio.gather(self._chores.drain(_RETRY), syncs_over)
        self._api.close()
        self._context.sockets.stop_watching()
        for part in (self._files, self._losses, self._events, self._metrics, self._switch, self._meter):
            if part:
                part.close()
        withdraw_status(self._state)
        self._reporter.info("stopped; sandboxes keep running")

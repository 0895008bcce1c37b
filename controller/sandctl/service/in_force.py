"""Keeps the applied policy in step with this process's files. While a watcher answers, it alone writes it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sandctl.errors import StateError
from sandctl.reconcile.context import Context
from sandctl.service.control import LeaderSilent
from sandctl.service.leadership import Leadership
from sandctl.service.policy_source import PolicySource, require_same_engine
from sandctl_policy.errors import PolicyError, SandctlError
from sandctl_policy.policy import Policy
from sandctl_policy.targets import Targets
from sandctl_policy.tree import Source

_WATCHER_PATIENCE = 3.0
_FILES_READ_FOR, _REFUSAL_STANDS_FOR = 0.25, 1.0


class InForce:
    def __init__(
        self, context: Context, leadership: Leadership, source: PolicySource, opened_for: Policy
    ) -> None:
        self.error: str | None = None
        """Why the files are not in force, as of the last look."""
        self._context = context
        self._state = context.state
        self._leadership = leadership
        self._source = source
        self._opened_for = opened_for
        self._read_again_at = time.monotonic() + _FILES_READ_FOR

    async def adopt(self, policy: Policy, *, insist: bool = False) -> None:
        """Puts the policy in force, through the watcher if one runs.

        With `insist`, a watcher that follows another file is an error.
        """
        try:
            reply = await self._leadership.ask_watcher({"op": "reload"}, _WATCHER_PATIENCE)
        except LeaderSilent:
            # A revocation can't wait for a frozen watcher. It reads the files itself when it wakes.
            if self._other_file(policy) or not self._source.differs_from(
                self._state.applied.current().declared
            ):
                return
            reply = None
        if reply is None:
            self.check(policy)
            await self._context.core.blocking(self._apply, policy)
            return
        watcher = f"the watcher (pid {reply['pid']})"
        if reply["policyError"]:
            raise PolicyError.at(Source(), f"{watcher} can't use its policy: {reply['policyError']}")
        if insist and (other := self._other_file(policy)):
            raise StateError(f"nothing of this file was applied: {watcher} follows {other}")
        if (theirs := self._state.applied.current().declared).root.plain() != policy.root.plain():
            self._context.reporter.warning(
                "the watcher's policy differs from yours, and is the one in force",
                **_difference(policy, theirs),
            )

    def _apply(self, policy: Policy) -> None:
        self._state.put_in_force(policy)
        self._source.remember(self._state.folder)
        self._context.sockets.follow()

    def check(self, policy: Policy) -> None:
        """Checks that the policy suits this instance, before it is planned or applied."""
        require_same_engine(self._opened_for, policy)
        if theirs := self._other_file(policy):
            fix = "give each file its own controller.name, unless this one is to replace it"
            self._context.reporter.warning(
                "this instance was last run from another file", file=theirs, fix=fix
            )

    async def refresh(self) -> Targets:
        """Applies any edit to the files, and returns what is in force. A bad edit leaves the last good policy."""
        if (applied := self._state.applied.find()) is None:
            await self.adopt(await self._context.core.blocking(self._source.load))
        # A policy given in code is not applied again, or two programs with different ones would take turns applying
        # them.
        elif self._source.path:
            with self._keeping_last_good():
                if self._source.differs_from(applied.declared):
                    self._read_again_at = time.monotonic() + _REFUSAL_STANDS_FOR
                    await self.adopt(await self._context.core.blocking(self._source.load))
                self.error = None
        if (current := self._state.applied.current()) is not applied:
            self._read_again_at = time.monotonic()
        return current.targets

    async def refresh_if_due(self) -> None:
        """Refreshes at most a few times a second, so that it is cheap enough for every call to a sandbox."""
        if (now := time.monotonic()) > self._read_again_at and not self._context.sockets.watching:
            self._read_again_at = now + _FILES_READ_FOR
            await self.refresh()

    def view(self) -> Targets:
        """What to compare sandboxes with: the edited files where they can be read, else the applied policy."""
        applied = self._state.applied.find()
        if applied is None:
            return Targets(self._source.load_without_variables())
        with self._keeping_last_good():
            if self._source.path is not None and self._source.differs_from(applied.declared):
                return self._state.targets_of(self._source.load())
            self.error = None
        return applied.targets

    @contextmanager
    def _keeping_last_good(self) -> Iterator[None]:
        try:
            yield
        except (SandctlError, OSError) as error:
            if self.error != str(error):
                self._context.reporter.warning("using the last good policy", error=str(error))
            self.error = str(error)

    def _other_file(self, policy: Policy) -> str | None:
        """The file that is in force, where it still exists and is not this one."""
        applied = self._state.applied.find()
        theirs = applied.policy.path if applied else None
        if theirs and policy.path and os.path.exists(theirs) and not os.path.samefile(theirs, policy.path):
            return theirs
        return None


def _difference(ours: Policy, theirs: Policy) -> dict[str, str]:
    if not (ours.path and theirs.path and os.path.realpath(ours.path) == os.path.realpath(theirs.path)):
        return {"its policy": theirs.path or "given in code"}

    def variables(policy: Policy) -> set[tuple[str, str]]:
        defaults = ((n.source.variable, n) for _, n in policy.root.leaves() if not n.source.template)
        return {*policy.variables.items(), *((name, str(node.value)) for name, node in defaults if name)}

    names = sorted({name for name, _ in variables(ours) ^ variables(theirs)})
    return {
        "variables that differ": ", ".join(names),
        "fix": "restart the watcher with yours, or put them in .env",
    }

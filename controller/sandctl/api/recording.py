"""`controller.audit.commands`: an event for each command and file call."""

import asyncio
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from sandctl.api.routing import Router
from sandctl.errors import describe
from sandctl.store.events import EventKind, Way
from sandctl_policy.environment import looks_secret
from sandctl_policy.errors import SandctlError
from sandctl_policy.identity import SandboxKey

# A long command is also recorded while it runs, since it may take hours, or its caller may be killed.
_NOTED_AS_RUNNING_AFTER = 5.0
_SHORTEST_SECRET = 4


@dataclass(frozen=True)
class Subject:
    """How a call appears in the record. If `via` is None, the router's own is used."""

    kind: EventKind
    words: Sequence[str]
    via: Way | None = None


class Entry:
    """One call's audit event. It is made on the core's loop, and writes nothing unless the policy asks for that."""

    def __init__(
        self,
        router: Router,
        key: SandboxKey,
        subject: Subject,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
    ) -> None:
        self._user = user
        self._router, self._key, self._subject, self._env = router, key, subject, env or {}
        self._began = time.monotonic()
        self._timer: asyncio.TimerHandle | None = None

    def note_if_long(self) -> None:
        if self._is_wanted():
            self._timer = asyncio.get_running_loop().call_later(_NOTED_AS_RUNNING_AFTER, self.note, "running")

    def _is_wanted(self) -> bool:
        with suppress(SandctlError, OSError):  # the call itself will say what is wrong with the state
            return self._router.state.applied.current().policy.controller["audit.commands"]
        return False

    def note(self, outcome: str, exit_code: int | None = None, reason: str = "") -> None:
        if self._timer:
            self._timer.cancel()
        if not self._is_wanted():
            return
        router, subject = self._router, self._subject
        reason = "; ".join(filter(None, (self._user and f"as {self._user}", reason)))
        # Secrets are masked first, since quoting could split one.
        *words, reason = self._masked([*subject.words, reason])
        took, via = time.monotonic() - self._began, subject.via or router.via
        router.state.events.add(
            router.context.clock.now(),
            subject.kind,
            self._key,
            as_typed(words),
            outcome,
            took,
            reason,
            exit_code=exit_code,
            via=via,
        )

    def note_error(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.note("error", reason=describe(error))
        else:
            self.note("cancelled")

    def _masked(self, texts: list[str]) -> list[str]:
        given = [value for name, value in self._env.items() if looks_secret(name, value)]
        return without_secrets(self._router, texts, given)


def as_typed(words: Sequence[str]) -> str:
    match words:
        case ["/bin/sh", "-c" | "-lc", text]:
            return text
    return shlex.join(words)


def without_secrets(router: Router, texts: Sequence[str], also: Sequence[str] = ()) -> list[str]:
    policy, vault = router.state.applied.current().policy, router.context.sockets.vault
    values = [value.decode() for one in policy.credentials.values() for value in vault.known(one, policy)]
    for secret in sorted([*values, *also], key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            texts = [text.replace(secret, "***") for text in texts]
    return [policy.redact(text) for text in texts]


@contextmanager
def file_call(router: Router, key: SandboxKey, *words: object, user: str | None = None) -> Iterator[None]:
    entry = Entry(router, key, Subject("file", [str(word) for word in words]), user=user)
    try:
        yield
    except BaseException as error:
        entry.note_error(error)
        raise
    entry.note("ok")

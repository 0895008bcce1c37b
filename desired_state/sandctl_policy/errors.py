"""Faults in a policy, each with its place, and the root of sandctl's errors."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from sandctl_policy.tree import Source


class SandctlError(Exception):
    """Base of every error that sandctl raises. The text says what is wrong and how to fix it."""


@dataclass(frozen=True)
class Fault:
    """Something wrong, or worth a warning, at one place in a policy."""

    source: Source
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in (self.source.place, self.source.key, self.message) if part)

    def to_json(self) -> dict[str, object]:
        return {**self.source.to_json(), "message": self.message}


def key_only(name: str) -> str:
    """A key as messages may show it. A mistyped one such as `TOKEN=abc` holds a value, which may be a secret."""
    return re.sub(r"(?s)([=:\s]).+", r"\1...", name)


class PolicyError(SandctlError):
    """The policy can't be used. `faults` holds everything that was found wrong."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = sorted(dict.fromkeys(faults), key=lambda f: (f.source.file or "", f.source.line or 0))
        super().__init__("\n".join(map(str, self.faults)))

    @classmethod
    def at(cls, source: Source, message: str) -> "PolicyError":
        return cls([Fault(source, message)])


class InvalidSelection(SandctlError):
    """The agent, session, user or chat that was asked for names no possible sandbox."""


class NotSandboxed(SandctlError):
    """The policy gives this agent or session no sandbox. `key` is the setting to change."""

    def __init__(self, reason: str, key: str, fix: str) -> None:
        super().__init__(f"{reason}. {fix}")
        self.reason = reason
        self.key = key

"""Who is calling a tool."""

from dataclasses import dataclass, field

from sandctl_policy.identity import Key


@dataclass(frozen=True)
class Caller:
    """The sandbox that a call came from. It is known from the socket, so an agent can't forge it."""

    sandbox: str
    agent: str | None
    session: str | None
    user: str | None
    chat: str | None
    container: str | None = field(default=None, init=False, compare=False)
    """The engine's id of the container that called. During a rollout, a sandbox has more than one."""


def caller_of(sandbox: str, container: str | None) -> Caller:
    key = Key.parse(sandbox) or Key()
    caller = Caller(str(sandbox), key.agent, key.session, key.user, key.chat)
    object.__setattr__(caller, "container", container)  # the public constructor must not change
    return caller

"""Waits for an engine that queues its containers to start one."""

from collections.abc import Callable

from sandctl.engine.protocol import Container
from sandctl.errors import NoRoom, SandboxFailed
from sandctl.reconcile.context import Context
from sandctl_policy.identity import SandboxKey
from sandctl_policy.units import format_duration

_SLOW = 5.0


def await_start(
    context: Context,
    key: SandboxKey,
    container: Container,
    tick: Callable[[float], None],
    *,
    crowded: bool = False,
) -> None:
    """`tick` gets the seconds waited once the start is slow, and 0 until then.

    With `crowded`, a lack of room raises NoRoom at once.
    """
    clock, subject = context.clock, f"starting {key}"
    began, patience = clock.now(), context.state.applied.current().policy.controller["rollout.startTimeout"]
    try:
        while (details := context.engine.inspect(container.id)).status == "starting":
            waited = clock.now() - began
            if details.outlook == "no room" and crowded:
                raise NoRoom(details.reason)
            if details.outlook == "hopeless":
                raise SandboxFailed(f"the container can't start: {details.reason}")
            if waited > patience:
                late = f"{format_duration(patience)} (controller.rollout.startTimeout)"
                raise SandboxFailed(f"the container did not start within {late}: {details.reason}")
            if waited > _SLOW:
                context.reporter.progress(subject, details.reason)
            tick(waited if waited > _SLOW else 0)
            clock.sleep(min(0.1 + waited / 20, 1))
    finally:
        context.reporter.progress(subject, None)
    if details.status == "stopped" and details.exit_code is None:
        raise SandboxFailed(f"the container can't start: {details.reason}")

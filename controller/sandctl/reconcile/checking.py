"""Runs a health check. It takes no lease, and counts as no use."""

from collections.abc import Callable
from contextlib import suppress

from sandctl.engine.capture import capture
from sandctl.engine.protocol import Container
from sandctl.errors import ContainerGone, EngineError, EngineUnavailable, StateError
from sandctl.planning.desired import Blueprint
from sandctl.reconcile import probe
from sandctl.reconcile.context import Context
from sandctl.reconcile.outfitting import command_env
from sandctl.store.health import Health
from sandctl_policy.identity import SandboxKey
from sandctl_policy.policy import Policy
from sandctl_policy.spec import OWN_IMAGE, HealthCheck
from sandctl_policy.units import format_duration

_SHOWN_LINES, _SHOWN_CHARACTERS = 15, 2000
_HEALTHY_AGAIN_AFTER = 600.0
_OWN_IMAGES_CHECK = HealthCheck(
    "python3 -I -S -c 'import json, selectors, subprocess'", probe.PATIENCE, None, 1
)
# The engine can't end an exec, so a check that hangs is ended from inside, with all that it started.
_BOUNDED = 'if command -v timeout >/dev/null; then exec timeout -s KILL "$0" sh -c "$1"; fi; exec sh -c "$1"'


def quoted(policy: Policy, output: str) -> str:
    lines = policy.redact(output)[-_SHOWN_CHARACTERS:].strip().splitlines()[-_SHOWN_LINES:]
    return ":" + "".join(f"\n  | {line}" for line in lines) if lines else ""


def fault_of_own_image(
    context: Context, policy: Policy, container: Container, blueprint: Blueprint
) -> str | None:
    """Returns a fault if one of sandctl's own images can't run Python, which sandctl needs for commands.

    An image that has passed once is not checked again.
    """
    spec, rollout = blueprint.target.spec, context.state.rollouts.read().rollouts.get(blueprint.template)
    is_own = OWN_IMAGE.fullmatch(spec.image) and (spec.recipe is None or spec.recipe.parent)
    if not is_own or spec.browser or (rollout and rollout.proven) or container.image_id in context.proven:
        return None
    fault = _run(
        context, policy, container, blueprint, _OWN_IMAGES_CHECK, "the image's python3", lambda _: None
    )
    if fault is None and context.engine.capabilities().holds_images:  # elsewhere an id is only a name
        context.proven.add(container.image_id)
    return fault


def check(
    context: Context,
    policy: Policy,
    key: SandboxKey,
    container: Container,
    blueprint: Blueprint,
    tick: Callable[[float], None],
) -> str | None:
    """Returns the check's fault, or None. A new container's failure is not stored, since it never serves."""
    if (wanted := blueprint.spec.check) is None:
        return None
    fault = _run(context, policy, container, blueprint, wanted, "healthCheck.command", tick)
    now, identity = context.clock.now(), wanted.identity(context.state.instance.salt)
    before = context.state.healths.of(key) or Health("", "", 0)
    if container.phase == "pending":
        replaced = before.replaced + 1 if before.failures >= wanted.failures else 0
        with suppress(StateError):  # it is then checked once more
            if fault is None:
                context.state.healths.note(key, Health(container.id, identity, now, replaced=replaced))
        return fault
    failures = before.failures if (before.container, before.check) == (container.id, identity) else 0
    has_recovered = fault is None and now > container.created_at + _HEALTHY_AGAIN_AFTER
    health = Health(
        container.id,
        identity,
        now,
        failures + 1 if fault else 0,
        fault or "",
        0 if has_recovered else before.replaced,
    )
    context.state.healths.note(key, health)
    if fault:
        context.state.events.add(
            now, "action", key, "check", "failed", reason=fault, image_id=container.image_id
        )
    return fault


def _run(
    context: Context,
    policy: Policy,
    container: Container,
    blueprint: Blueprint,
    wanted: HealthCheck,
    name: str,
    tick: Callable[[float], None],
) -> str | None:
    argv = ["sh", "-c", _BOUNDED, str(round(wanted.timeout) + 1), wanted.command]
    try:
        result = capture(
            context.engine,
            container.id,
            argv,
            wanted.timeout,
            env=command_env(context, container, blueprint.target),
            tick=tick,
        )
    except (EngineUnavailable, ContainerGone):
        raise
    except EngineError as error:
        return f"{name} could not be run: {error}"
    if result.exit_code == 0:
        return None
    late = f"was still running after {format_duration(wanted.timeout)}"
    return f"{name} {late if result.timed_out else f'exited with code {result.exit_code}'}{quoted(policy, result.output)}"

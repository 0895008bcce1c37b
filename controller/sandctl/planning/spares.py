"""What to do about a spare. Pure. It holds nobody's work, so one that is out of date is thrown away whole."""

from sandctl.planning.actions import Create, Decision, Prune, Recreate, Status
from sandctl.planning.observed import ObservedSandbox, ObservedState
from sandctl_policy.identity import SandboxKey
from sandctl_policy.targets import Targets


def surplus(targets: Targets, observed: ObservedState) -> set[SandboxKey]:
    """The spares beyond their agent's `pool`. Those that exist already are the first to be kept."""
    room = {name: agent.settings["pool"] for name, agent in targets.policy.agents.items()}
    extra = set()
    spares = (found for key, found in observed.sandboxes.items() if key.pool in room and not found.spent)
    for found in sorted(
        spares, key=lambda found: (found.current is None, not found.containers, found.record is None)
    ):
        agent = found.key.pool or ""
        room[agent] -= 1
        if room[agent] < 0:
            extra.add(found.key)
    return extra


def as_a_spare(decision: Decision, found: ObservedSandbox) -> Decision:
    """Turns a decision that would replace or put away its container into one that removes all of it."""
    blueprint, reason = decision.blueprint, None
    if blueprint is None:
        reason = decision.status.reason
    elif not decision.intent.admitted:
        reason = "the pool is smaller, or maxContainers is reached"
    elif found.current and found.initialised != blueprint.live["docker.initCommand"]:
        reason = "docker.initCommand changed"
    elif (
        found.current
        and found.record
        and found.record.settings
        and found.record.had("seed") != blueprint.spec.seed
    ):
        reason = "seed changed"
    elif found.current and found.root not in (None, blueprint.target.storage_root):
        reason = "workspaceRoot changed"
    elif outdated := next((action for action in decision.actions if isinstance(action, Recreate)), None):
        reason = outdated.reason
    if reason is None:
        return decision
    ended = Decision(
        found.key, Status("draining", reason), None, decision.intent, forget=not found.containers
    )
    if found.containers:
        containers = tuple(seen.container for seen in found.containers)
        ended.actions.append(Prune(key=found.key, reason=reason, containers=containers))
    if blueprint and decision.intent.admitted:
        ended.blueprint, ended.status = blueprint, Status("stale", reason)
        ended.actions.append(
            Create(key=found.key, reason=f"pool is {blueprint.target.settings['pool']}", blueprint=blueprint)
        )
    return ended

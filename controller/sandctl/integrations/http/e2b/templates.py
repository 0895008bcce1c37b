"""What a template's name stands for: one of the key's snapshots, or else an agent."""

from fastapi import HTTPException

from sandctl.integrations.http.e2b.renting import Renting
from sandctl.store.rentals import Rental
from sandctl_policy.api_keys import ApiKey

_DEFAULTS = ("base", "code-interpreter-v1")


def tagged(name: str) -> str:
    return name if ":" in name else f"{name}:default"


def snapshot_id(snapshot: Rental) -> str:
    """A name is the id too, so that it stays the same when a later snapshot takes that name."""
    return tagged(snapshot.name) if snapshot.name else snapshot.id


def snapshots_named(renting: Renting, key: ApiKey, wanted: str) -> list[Rental]:
    """The newest is first."""
    found = [one for one in renting.of(key, snapshots=True) if tagged(snapshot_id(one)) == tagged(wanted)]
    return sorted(found, key=lambda one: -one.started_at)


def resolve(renting: Renting, key: ApiKey, template: str) -> tuple[str, Rental | None]:
    """The agent, and the snapshot to start from."""
    policy, agent = renting.state.applied.current().policy, template
    if origin := next(iter(snapshots_named(renting, key, template)), None):
        agent = origin.agent
    elif agent in _DEFAULTS and agent not in policy.agents:
        agent = next(iter(key.agents)) if key.agents and len(key.agents) == 1 else policy.default_agent.id
    if agent not in policy.agents or not key.reaches(agent):
        known = ", ".join(filter(key.reaches, policy.agents))
        raise HTTPException(
            404, f"template {template[:64]} was not found; a template is an agent's id: {known}"
        )
    return agent, origin

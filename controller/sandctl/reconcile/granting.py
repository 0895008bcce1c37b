"""Keeps each container's grant in step with the policy, until a change revokes the container."""

import os
from contextlib import suppress
from dataclasses import replace

from sandctl.errors import StateError
from sandctl.ids import ContainerId
from sandctl.planning import labels
from sandctl.planning.observed import ObservedContainer
from sandctl.reconcile.wishes import Look
from sandctl.store.grants import Grant, terms_of
from sandctl.store.state import State
from sandctl_policy.identity import SandboxKey
from sandctl_policy.targets import Target


def grant(state: State, key: SandboxKey, name: str, target: Target, container: ContainerId | None) -> None:
    spec, reach = terms_of(target, state.instance.salt)
    if (given := Grant(container, spec, reach, state.tool_allowlists.of(key))) != state.grants.get(key, name):
        state.grants.put(key, name, given)


def by_socket_name(containers: tuple[ObservedContainer, ...]) -> dict[str, list[ContainerId]]:
    """Groups the containers by socket folder. Only those that sandctl's first release made can share one."""
    found: dict[str, list[ContainerId]] = {}
    for seen in containers:
        if folder := labels.socket_folder(seen.container.labels):
            found.setdefault(os.path.basename(folder), []).append(seen.container.id)
    return found


def follow(state: State, look: Look) -> None:
    """Updates the containers' grants.

    One that can't be written stays as it was, so a revoked container gains nothing.
    """
    key, record, blueprint = look.found.key, look.found.record, look.decision.blueprint
    # If the policy has changed since the look, the look can't tell what is revoked.
    if blueprint is None or look.applied.revision != state.applied.current().revision:
        return
    for name, containers in by_socket_name(look.found.containers).items():
        with suppress(StateError, OSError):
            if look.revoked.isdisjoint(containers):
                grant(state, key, name, blueprint.target, containers[0])
            elif (had := state.grants.get(key, name)) is None:
                # The first release kept no grants, but its ledger knows what the container last followed.
                reach = record.settings if record and record.container in containers else None
                state.grants.put(
                    key, name, Grant(containers[0], None, reach or {}, state.tool_allowlists.of(key))
                )
            elif had.spec:
                state.grants.put(key, name, replace(had, spec=None))

"""Showing a policy that a sandbox may have written. Nothing here acts on it."""

from collections.abc import Mapping
from typing import Any

from sandctl.cli.console import say
from sandctl.service.policy_source import PolicySource
from sandctl.store.registry import Registry
from sandctl.store.state import State
from sandctl_policy.policy import Policy
from sandctl_policy.tree import short_path


def awaiting(files: Mapping[str, bytes | None]) -> dict[str, Any]:
    """What to add to a report: the files that await trust, where there are any."""
    paths = [exposure.path for exposure in Registry().read().approvals.unapproved(files)]
    return {"awaitsTrust": paths} if paths else {}


def say_awaiting(report: Mapping[str, Any]) -> None:
    if paths := report.get("awaitsTrust"):
        say(
            f"This awaits trust, since a sandbox can write {', '.join(map(short_path, paths))}. "
            "None of it is applied until you run `sandctl trust`."
        )


def stays_in_its_instance(source: PolicySource, policy: Policy) -> bool:
    """Whether the policy keeps its instance and engine.

    Only then may an unapproved policy be compared with the engine, since reaching another engine could run a login
    program that the policy names.
    """
    folder = policy.controller["stateDir"]
    if source.registry.read().instances.get(source.path or "") != folder:
        return False
    applied = State(folder, policy.controller["name"], writable=False).applied.find()
    return applied is not None and applied.policy.engine_choice == policy.engine_choice

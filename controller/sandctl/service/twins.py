"""Tells a policy file from a copy of it. Both name one state folder, so the copy would act on the original's sandboxes."""

import os
import shlex

from sandctl.errors import StateError
from sandctl.service.policy_source import PolicySource
from sandctl.store.applied import AppliedPolicy
from sandctl.store.disk import same_file
from sandctl.store.locks import Locks
from sandctl_policy.errors import PolicyError
from sandctl_policy.tree import Source


def refuse_copied_policy(source: PolicySource, state_folder: str, *, may_replace: bool) -> None:
    """Raises if the file is a copy of the one in force.

    With `may_replace`, a copy may take the original's place, as when a new release is deployed. A policy that lies in
    its agent's workspace never may.
    """
    path = source.path
    applied = AppliedPolicy(state_folder, Locks(state_folder)).find() if path else None
    if not (path and applied and (theirs := applied.policy.path)):
        return
    is_copy = (
        os.path.basename(theirs) == os.path.basename(path)
        and os.path.exists(theirs)
        and not same_file(theirs, path)
        # If the state folder was copied too, its own records tell it from the original.
        and same_file(applied.policy.controller["stateDir"], state_folder)
        and _still_names(PolicySource(theirs, source.environ, source.name), state_folder)
    )
    if not is_copy:
        return
    workspaces = (agent.workspace.value for agent in applied.policy.agents.values())
    is_project = any(same_file(workspace, os.path.dirname(theirs)) for workspace in workspaces)
    if may_replace and not is_project:
        return
    key = "name= in SandboxManager" if source.name else "controller.name"
    if applied.policy.controller.source("stateDir") != Source():
        key = "controller.stateDir"
    replace = "delete or rename that file" if is_project else "run `sandctl reconcile`"
    raise StateError(
        f"{path} names the same instance as {theirs}, whose containers and files it must not touch; "
        f"to make it an instance of its own, give it another {key}. To use those sandboxes, pass "
        f"--config {shlex.quote(theirs)}. To have it replace that file, first {replace}"
    )


def _still_names(original: PolicySource, state_folder: str) -> bool:
    """Whether the original file still names this state folder. After a move, another project may lie at its path."""
    try:
        return same_file(original.locate().folder, state_folder)
    except PolicyError:
        return True

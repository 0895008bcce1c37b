"""The way in: from a file or a mapping to a Policy, or to all of its faults."""

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

from sandctl_policy import complete
from sandctl_policy.api_keys import api_faults
from sandctl_policy.cluster import cluster_faults
from sandctl_policy.consistency import contradictions
from sandctl_policy.credential_faults import credential_faults, without_foreign_section
from sandctl_policy.errors import Fault, PolicyError
from sandctl_policy.openclaw import dialect
from sandctl_policy.openclaw.faults import openclaw_faults
from sandctl_policy.policy import EMPTY, Policy, is_set_anywhere
from sandctl_policy.programs import LARGEST_SCRIPT, program_faults
from sandctl_policy.reading.files import Files
from sandctl_policy.reading.includes import Includer, tree_of
from sandctl_policy.reading.variables import Variables
from sandctl_policy.recipe import read_context
from sandctl_policy.refusals import MountRules, refusals
from sandctl_policy.schema.check import Checker, folder_of
from sandctl_policy.schema.keys import POLICY
from sandctl_policy.schema.parts import Schema
from sandctl_policy.sections import ControllerSettings
from sandctl_policy.tree import Node, Source, Unresolved, merge
from sandctl_policy.trust import Approvals

Origin = str | Mapping[str, Any]
"""An absolute path, or the policy itself as Python values."""

_CONTROLLER_ONLY: Schema = {
    "type": "object",
    "properties": {name: POLICY["properties"][name] for name in ("controller", "env", "plugins")},
}


class Loader:
    """Loads one policy. Afterwards, even after a failure, `files.seen` holds what it depends on."""

    def __init__(
        self,
        origin: Origin,
        environ: Mapping[str, str],
        files: Files | None = None,
        *,
        keep_unset: bool = False,
        name: str | None = None,
        folder_of: Callable[[Source], str] = folder_of,
    ) -> None:
        self._origin = origin
        self._path = origin if isinstance(origin, str) else None
        self._environ = environ
        self._keep_unset = keep_unset
        self._name = name
        self._folder_of = folder_of
        self._warnings: list[Fault] = []
        self.files = files or Files()

    def policy(self) -> Policy:
        root, checker, variables = self._checked(*self._expanded(POLICY))
        if dialect.is_served(root):
            root = dialect.with_defaults(root, self._path, self._environ)
            checker.unused = [source for source in checker.unused if source not in checker.only_served]
        root = complete.with_environment(root, self._environ, checker)
        root = complete.with_agents(root, Source(self._path), self._folder_of, checker.faults)
        root = without_foreign_section(root, checker)
        root = complete.with_folders(root, self._path)
        root = complete.with_program_folders(root, self._folder_of)
        root = self._with_contexts(root, checker.faults)
        warnings = (*self._warnings, *checker.warnings)
        policy = Policy(self._path, root, self.files.seen, variables.used, warnings, tuple(checker.unused))
        faults = (
            checker.faults + self._read_profiles(policy) + contradictions(policy) + cluster_faults(policy)
        )
        faults += openclaw_faults(policy)
        faults += [] if checker.faults else api_faults(policy)
        # A key that was left out for its own fault would look missing.
        faults += [] if checker.faults else program_faults(policy.host_tools, policy.servers)
        try:
            faults += [] if checker.faults else credential_faults(policy, variables, self._keep_unset)
            self._keep_scripts(policy)
            faults += refusals(policy, self._environ)
        except PolicyError as error:  # a profile that is not text
            faults += error.faults
        if faults:
            raise PolicyError(faults)
        return policy

    def controller(self) -> ControllerSettings:
        """Only the instance's name and folder: the rest may be wrong, or lack its variables."""
        root, faults = self._expanded(_CONTROLLER_ONLY)
        if isinstance(root.value, dict):
            section = root.get("controller") or EMPTY
            if isinstance(section.value, dict):
                section = Node(
                    {name: node for name, node in section.value.items() if name in ("name", "stateDir")}
                )
            root = Node({"controller": section, "env": root.get("env") or EMPTY})
        root, checker, _ = self._checked(root, faults)
        for key in ("controller.name", "controller.stateDir"):
            root = complete.with_environment(root, self._environ, checker, key)
        if checker.faults:
            raise PolicyError(checker.faults)
        return Policy(self._path, complete.with_folders(root, self._path), {}, {}).controller

    def _expanded(self, schema: Schema) -> tuple[Node, list[Fault]]:
        includer = Includer(self.files, self._warnings)
        if self._path is None:
            root = includer.expand(tree_of(self._origin), schema, ("",))
        else:
            root = includer.expand(
                includer.read(self._path, Source()), schema, (os.path.realpath(self._path),)
            )
        chain = (os.path.realpath(self._path) if self._path else "",)
        root = dialect.with_own_keys(root, lambda own: includer.expand(own, schema, chain))
        if self._name is not None and isinstance(root.value, dict):
            root = merge(root, tree_of({"controller": {"name": self._name}}))
        return root, includer.faults

    def _checked(self, root: Node, faults: list[Fault]) -> tuple[Node, Checker, Variables]:
        dotenv = os.path.join(os.path.dirname(self._path), ".env") if self._path else None
        variables = Variables(self._environ, dotenv, root.get("env"), self.files)
        checker = Checker(variables, self._folder_of, self._keep_unset)
        checker.faults += faults
        checked = checker.check(root, POLICY)
        if checked is None:
            raise PolicyError(checker.faults)
        return checked, checker, variables

    def _with_contexts(self, root: Node, faults: list[Fault]) -> Node:
        contexts = {}
        for agent in (
            Policy(self._path, root, {}, {}).agents.values()
            if is_set_anywhere(root, "docker", "build")
            else ()
        ):
            if agent.managed and (context := agent.settings["docker.build.context"]):
                try:
                    contexts[context] = read_context(agent.settings, self.files)
                except PolicyError as error:
                    faults += [fault for fault in error.faults if fault not in faults]
        return merge(root, Node({"buildContexts": Node(contexts)})) if contexts else root

    def _keep_scripts(self, policy: Policy) -> None:
        """Adds programs' scripts to the files that are watched and approved with the policy.

        Other files that a command names are added only if a sandbox can write them.
        """
        mounts = MountRules(policy, None).mounts if policy.programs else []
        writable = Approvals(
            frozenset(os.path.realpath(found.mount.source) for found in mounts if found.mount.writable)
        )
        for program in policy.programs:
            for index, path in program.files():
                if writable.exposure(path) or (
                    program.is_script(index) and not path.startswith(("/usr/", "/bin/"))
                ):
                    self.files.keep(path, LARGEST_SCRIPT)

    def _read_profiles(self, policy: Policy) -> list[Fault]:
        """A profile is part of the policy: it is hashed, watched and approved with it."""
        faults = []
        for agent in policy.agents.values():
            node = agent.settings.nodes["docker.seccompProfile"]
            if node.value in (None, "unconfined") or isinstance(node.value, Unresolved):
                continue
            try:
                text = self.files.text(node.value, node.source) if node.value not in self.files.seen else None
                if text is not None and not isinstance(json.loads(text), dict):
                    raise ValueError
            except PolicyError as error:
                faults += error.faults
            except (ValueError, RecursionError):
                faults.append(
                    Fault(node.source, f"{node.value} is not a seccomp profile; expected a JSON object")
                )
        return faults


def load_policy(origin: Origin, environ: Mapping[str, str] | None = None) -> Policy:
    return Loader(origin, os.environ if environ is None else environ).policy()

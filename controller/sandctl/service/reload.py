"""Keeps the applied policy in step with its files. A bad edit leaves the last good policy in force."""

import os
import time

from sandctl.reporting import Reporter
from sandctl.service.policy_source import PolicySource, require_same_engine
from sandctl.store.state import State
from sandctl_policy.advice import advice
from sandctl_policy.errors import PolicyError
from sandctl_policy.policy import Policy
from sandctl_policy.trust import UntrustedPolicy


class Reloader:
    def __init__(self, source: PolicySource, state: State, reporter: Reporter) -> None:
        self._source = source
        self._state = state
        self._reporter = reporter
        self.error: PolicyError | None = None

    @property
    def files(self) -> set[str]:
        """The files of both the policy on disk and the one in force, since a fix to either must be noticed."""
        applied, path = self._state.applied.find(), self._source.path
        files = self._source.depends_on | (set(applied.declared.files) if applied else set())
        files |= {os.path.join(os.path.dirname(path), ".env")} if path else set()
        return files | ({self._source.registry.path} if isinstance(self.error, UntrustedPolicy) else set())

    def reload(self) -> None:
        try:
            policy = self._source.load()
            self._require_same_instance(policy)
        except PolicyError as error:
            if str(error) != str(self.error):
                self._reporter.error("policy refused; keeping the last good one", error=str(error))
                self._state.events.add(time.time(), "policy", "", "reload", "refused", reason=str(error))
            self.error = error
            return
        changed, self.error = self._state.put_in_force(policy), None
        self._source.remember(self._state.folder)
        if changed:
            self._reporter.info("policy applied", revision=self._state.applied.current().revision)
            for warning in advice(policy):
                self._reporter.warning("policy warning", warning=str(warning))

    def _require_same_instance(self, policy: Policy) -> None:
        if applied := self._state.applied.find():
            require_same_engine(applied.policy, policy)
        controller = policy.controller
        if os.path.realpath(controller["stateDir"]) != os.path.realpath(self._state.folder):
            source = controller.source("stateDir" if controller.source("stateDir").key else "name")
            raise PolicyError.at(
                source,
                f"this names another instance than the watcher's, {self._state.instance.name}; to move, put the old "
                "value back, stop the watcher, run `sandctl down`, and then change it",
            )

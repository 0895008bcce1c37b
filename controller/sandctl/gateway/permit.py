"""What one container may reach at one moment."""

from dataclasses import dataclass
from functools import cached_property

from sandctl.store.grants import Grant, terms_of
from sandctl_policy.access import Kind, Verdict, verdict
from sandctl_policy.credentials import Credential
from sandctl_policy.egress import Address, Egress
from sandctl_policy.programs import SEPARATOR
from sandctl_policy.targets import Target
from sandctl_policy.tools import first_match, rules_of
from sandctl_policy.tree import Source

WITHHELD = "it was allowed after this container was revoked"


@dataclass(frozen=True)
class Permit:
    """Whatever the policy in force allows, but no more than `ceiling` where the container has been revoked."""

    target: Target
    allowlist: list[str] | None
    ceiling: Grant | None
    salt: str

    def tool(self, name: str, kind: Kind) -> Verdict:
        found = verdict(self.target.agents, name, kind, self.allowlist)
        if found.allowed and self.ceiling and not self._had_tool(self.ceiling, name, kind):
            return Verdict(False, WITHHELD, Source(), "call it from the sandbox's new container")
        return found

    def _had_tool(self, ceiling: Grant, name: str, kind: Kind) -> bool:
        def matches(field: str) -> list[bool]:
            """Whether each agent's list matches the tool. A shared sandbox has several agents."""
            lists = (rules for key, rules in ceiling.reach.items() if key.startswith(field))
            return [bool(first_match(rules_of(rules), name)) for rules in lists]

        if ceiling.allowlist is not None and not first_match(rules_of(ceiling.allowlist), name):
            return False
        # A pattern that it had may match a program that has been defined, or changed, since.
        programs = f"hostTools.{name}", f"mcpServers.{name.partition(SEPARATOR)[0]}"
        if kind == "file" and not all(map(self._is_unchanged, programs)):
            return False
        needs_no_rule = kind == "python" and ceiling.reach.get("unlistedPythonTools")
        return not any(matches("tools.deny")) and (needs_no_rule or all(matches("tools.allow") or [False]))

    def _is_unchanged(self, field: str) -> bool:
        now = terms_of(self.target, self.salt)[1]
        return self.ceiling is None or self.ceiling.reach.get(field) == now.get(field)

    def has_browser(self) -> bool:
        """A revoked container loses its browser if the browser's settings have changed.

        It shares the browser with its successor, and could use any access that has been added.
        """
        is_allowed = self.target.browser is not None and self.tool("browser", "built-in").allowed
        return is_allowed and self._is_unchanged("browser")

    @cached_property
    def credentials(self) -> list[Credential]:
        return [
            credential
            for credential in self.target.credentials
            if self.ceiling is None or all(map(self._is_unchanged, credential.fields(self.salt)))
        ]

    @property
    def allow_key(self) -> str:
        return self.target.settings.source("egress.allow").key or "agents.defaults.sandbox.egress.allow"

    def _hosts(self) -> list[Egress]:
        if self.ceiling is None:
            return [self.target.egress]
        recipients = [host for credential in self.credentials for host in credential.settings["hosts"]]
        return [self.target.egress, Egress([*self.ceiling.reach.get("egress.allow", ()), *recipients])]

    def allows_any_request(self, host: str, port: int) -> bool:
        """Whether `egress.allow` lists the host, so that requests need not match a credential's rules."""
        had = [Egress(self.ceiling.reach.get("egress.allow", ()))] if self.ceiling else []
        return all(hosts.allows_name(host, port) for hosts in (self.target.listed_egress, *had))

    def allows_name(self, host: str, port: int) -> bool:
        return all(hosts.allows_name(host, port) for hosts in self._hosts())

    def allows_address(self, address: Address, port: int) -> bool:
        return all(hosts.allows_address(address, port) for hosts in self._hosts())

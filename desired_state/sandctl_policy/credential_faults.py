"""Errors and warnings about credentials, above all a value that a sandbox could simply read."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace

from sandctl_policy.credentials import Credential
from sandctl_policy.errors import Fault
from sandctl_policy.paths import host_beneath
from sandctl_policy.policy import Agent, Policy, is_set_anywhere
from sandctl_policy.reading.variables import Variables
from sandctl_policy.refusals import HostMount, MountRules
from sandctl_policy.schema.check import Checker
from sandctl_policy.tree import Node, Unresolved

_ORIGINS = ("from.env", "from.file", "from.command")
_ONLY_FOR_COMMANDS = ("from.refresh", "from.timeout", "from.cwd", "from.dangerouslyUseSandboxFiles")
_SCRIPTS = ("docker.setupCommand", "docker.initCommand", "healthCheck.command")
_NEEDED_VARIABLES = ("PATH", "HOME", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE")


def without_foreign_section(root: Node, checker: Checker) -> Node:
    """The first release ignored a top-level `credentials`, so a file may keep YAML anchors or the like there."""
    found = [fault for fault in checker.faults if re.match(r"credentials($|[.\[])", fault.source.key or "")]
    if not found or is_set_anywhere(root, "credentials"):
        return root
    checker.faults[:] = [fault for fault in checker.faults if fault not in found]
    why = f"{found[0].message}. No sandbox lists a credential, so the whole section is ignored"
    checker.warnings.append(Fault(found[0].source, why))
    return replace(root, value={name: node for name, node in root.value.items() if name != "credentials"})


def credential_faults(policy: Policy, variables: Variables, keep_unset: bool) -> list[Fault]:
    """This also looks up the variables that credentials come from, so that the policy holds their values."""
    faults = [fault for agent in policy.agents.values() for fault in _of_grants(policy, agent)]
    mounts = MountRules(policy, None).mounts if policy.credentials else []
    for credential in policy.credentials.values():
        faults += _of_definition(credential)
        faults += _of_origin(credential, variables, mounts, keep_unset)
    return faults


def _of_definition(credential: Credential) -> Iterator[Fault]:
    settings = credential.settings
    if sum(bool(settings.plain(key)) for key in _ORIGINS) != 1:
        yield Fault(
            credential.source, "give `from` exactly one of env, file and command, as in {file: ./key}"
        )
    elif not credential.variable:
        yield Fault(credential.source, "name the variable that holds its stand-in, as in `variable: API_KEY`")
    if credential.variable.upper() in _NEEDED_VARIABLES:
        yield Fault(credential.source, f"commands need {credential.variable}; choose another variable")
    if not settings["hosts"]:
        yield Fault(settings.source("hosts"), "is empty; list the hosts that it may be sent to")
    if settings.source("requests").key and not settings["requests"]:
        yield Fault(settings.source("requests"), "is empty; list some, or remove it to allow any")
    for key in () if credential.program else _ONLY_FOR_COMMANDS:
        if settings.source(key).key:
            yield Fault(settings.source(key), "has a meaning only beside command; remove it")


def _of_origin(
    credential: Credential, variables: Variables, mounts: list[HostMount], keep_unset: bool
) -> Iterator[Fault]:
    settings = credential.settings
    paths, source, fix = [settings["from.file"]], settings.source("from.file"), "move the file"
    if name := settings["from.env"]:
        source, fix = settings.source("from.env"), "take the value out of that file, and export the variable"
        if source.template:
            yield Fault(source, f"takes the variable's name alone; write {source.variable}")
        elif variables.get(name) is None and not keep_unset:
            # Text that does not look like a name may be the secret itself, so it is not shown.
            named = name if name.isupper() and "_" in name else "that variable"
            yield Fault(source, f"{named} is not set; export it, or put it in .env beside the policy")
        paths = [*variables.files_holding(name)]
    for path in (path for path in paths if path and not isinstance(path, Unresolved)):
        real = os.path.realpath(path)
        for found in mounts:
            if (folder := os.path.realpath(found.mount.source)) == real or host_beneath(real, folder):
                named = path if os.path.exists(path) else "that file"
                yield Fault(source, f"a sandbox can read {named}, since {found.source} mounts it; {fix}")
                return


def _of_grants(policy: Policy, agent: Agent) -> Iterator[Fault]:
    settings, taken = agent.settings, dict[str, str]()
    for node in settings.nodes["credentials"].value:
        if (credential := policy.credentials.get(node.value)) is None:
            if not isinstance(node.value, Unresolved):
                known = f", or use one of {', '.join(policy.credentials)}" if policy.credentials else ""
                yield Fault(
                    node.source, f"names no credential; define it under the top-level `credentials`{known}"
                )
        elif taken.setdefault(credential.variable, credential.name) != credential.name:
            other = taken[credential.variable]
            yield Fault(node.source, f"uses the same variable as {other}; give one of them another")
        elif plain := settings.nodes["docker.env"].value.get(credential.variable):
            yield Fault(plain.source, f"would put in the sandbox what {credential.key} keeps out; remove it")


def credential_advice(policy: Policy) -> Iterator[Fault]:
    sandboxed = [agent for agent in policy.agents.values() if agent.sandboxed] if policy.credentials else []
    granted = {name for agent in sandboxed for name in agent.settings["credentials"]}
    for name, credential in policy.credentials.items():
        settings = credential.settings
        if sandboxed and name not in granted:
            yield Fault(
                credential.source, "no sandbox may use it; add it to agents.defaults.sandbox.credentials"
            )
        # The path is not shown, since it may be the secret itself.
        if (path := settings["from.file"]) and not os.path.isfile(path):
            yield Fault(
                settings.source("from.file"),
                "names no file; requests that need the credential fail until the file exists",
            )
        value = policy.variables.get(settings["from.env"] or "")
        for nodes in (agent.settings.nodes for agent in sandboxed if value):
            for node in (*nodes["docker.env"].value.values(), *(nodes[key] for key in _SCRIPTS)):
                if value in (node.value or ""):
                    fix = f"in a script, write ${credential.variable} with no braces, which is the stand-in"
                    yield Fault(
                        node.source, f"holds the value of {credential.key}, so a sandbox can read that; {fix}"
                    )

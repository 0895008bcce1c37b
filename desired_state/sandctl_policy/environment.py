"""A sandbox's variables: which of them grant something, and those written as though a shell would read them."""

import re
from collections.abc import Iterator, Mapping

from sandctl_policy.errors import Fault
from sandctl_policy.paths import SANDBOX_HOME
from sandctl_policy.sections import Settings
from sandctl_policy.tree import Node

USUAL_PATH = f"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:{SANDBOX_HOME}/.local/bin"
"""The PATH of the base image."""

_OWN_PATH = ("$PATH", "${PATH}", "${containerEnv:PATH}")
_HOME_START = re.compile(r"(?:^|(?<=:))(~|\$HOME|\$\{HOME\})(?=/|:|$)")
_SECRET_NAME = re.compile(
    r"(?i)secret|passw|passphrase|credential|(token|apikey|keys?|cookies?|pwd|authorization)(?![a-z])"
    r"|(?<![a-z])(auth|pass|pw|pat|creds?|dsn|jwt|bearer|private|session|webhook|pgpass)(?![a-z])"
)
# A password in an address, a key in PEM, a header's value, or a long run of mixed letters and digits.
_SECRET_VALUE = re.compile(
    r"://[^/\s@]{1,500}@|-----BEGIN|^(Bearer|Basic) |(?i:(password|pwd|token|secret|key)=)"
    r"|(?<![A-Za-z0-9])(?=[A-Za-z]{0,200}\d)(?=\d{0,200}[A-Za-z])[A-Za-z0-9]{16}"
)


def granting_variables(settings: Settings) -> dict[str, str]:
    """The variables that look like secrets or come from the host, each with the `${VAR}` text that fills it."""
    return {
        name: node.source.template or ""
        for name, node in settings.nodes["docker.env"].value.items()
        if node.source.template or looks_secret(name, node.value)
    }


def looks_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def _extends_path(value: str) -> bool:
    """Whether `$PATH` must be filled in.

    A value that also lists /bin or /usr/bin works as written, and must keep its hash.
    """
    entries = {entry.rstrip("/") for entry in value.split(":")}
    return any(own in value for own in _OWN_PATH) and not entries & {"/bin", "/usr/bin"}


def container_env(env: Mapping[str, str]) -> dict[str, str]:
    """The container's variables. `$PATH` within PATH is filled in, or no program could be found."""
    if not _extends_path(path := env.get("PATH", "")):
        return dict(env)
    for own in _OWN_PATH:
        path = path.replace(own, USUAL_PATH)
    return {**env, "PATH": _HOME_START.sub(lambda _: env.get("HOME", SANDBOX_HOME), path)}


def env_advice(settings: Settings) -> Iterator[Fault]:
    nodes: dict[str, Node] = settings.nodes["docker.env"].value
    for name, node in nodes.items():
        if name == "PATH" and _extends_path(node.value):
            if not settings["docker.image"].startswith("sandctl-base"):
                yield Fault(
                    node.source,
                    f"$PATH stands for {USUAL_PATH}; if the image has a PATH of its own, write that in its place",
                )
        elif message := _slip(name, node, nodes):
            yield Fault(node.source, message)


def _slip(name: str, node: Node, env: Mapping[str, Node]) -> str | None:
    """A warning for a value that expects a shell to read it. It never quotes the value, which may be a secret."""
    template, value = node.source.template or "", node.value
    own = {"PATH": USUAL_PATH, "HOME": SANDBOX_HOME, "PWD": "the workdir, such as /workspace"}
    for variable, instead in own.items():
        if f"${{{variable}}}" in template.replace("$${", ""):
            return f"${{{variable}}} is this machine's; for the sandbox's, write {instead} in its place"
        if re.search(rf"\${variable}\b", value) and not name.startswith("PS"):
            return f"no shell reads this, so ${variable} stays as written; write {instead} in its place"
    if re.search(r"(^|:)~(/|$)", value):
        return f"no shell reads this, so ~ stays as written; write {SANDBOX_HOME} in its place"
    if name == "PATH" and not {"/bin", "/usr/bin"} & {entry.rstrip("/") for entry in value.split(":")}:
        return "replaces the image's PATH, so even `ls` may not be found; end it with :$PATH"
    if re.search(rf"\${re.escape(name)}\b", value) and value != f"${name}":
        return f"no shell reads this, so ${name} stays as written; write the image's value in its place, or take it out"
    if found := re.fullmatch(r"\$([A-Z][A-Z_]*[0-9]?)(/.*)?", value):
        instead = (
            "its value" if found[1] in env and found[1] != name else f"${{{found[1]}}}, for this machine's,"
        )
        return f"no shell reads this, so ${found[1]} stays as written; write {instead} in its place"
    if found := re.search(r"\$\{([A-Z_][A-Z0-9_]*):?[-?]", value):
        return f"stays as written; write ${{{found[1]}}}, and give any default under a top-level `env:`"
    return None

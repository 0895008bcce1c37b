"""Reads logins and proxies from Docker's config file. A fault in that file never blocks the pull of a public image."""

import json
import subprocess
from dataclasses import dataclass, field
from typing import Any

from docker import auth
from docker.utils.config import find_config_file, load_general_config
from docker.utils.proxy import ProxyConfig

HELPER_PATIENCE = 60.0  # a keychain may be asking the user
_MISSHAPEN = (AttributeError, KeyError, TypeError, ValueError)


class _HelperFailed(Exception):
    pass


@dataclass
class Logins:
    """`found` is by server, as the engine takes them. `faults` says why any was left out."""

    found: dict[str, dict[str, Any]] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)


def logins_for(images: list[str]) -> Logins:
    """The logins for these images' registries only, so that no other helper is run and no other secret is sent."""
    logins, config = Logins(), load_general_config()
    for registry in {auth.resolve_index_name(auth.split_repo_name(image)[0]) for image in images}:
        server = auth.INDEX_URL if registry == auth.INDEX_NAME else registry
        for source in (_from_helper, _from_file):
            try:
                if login := source(config, registry, server):
                    logins.found[server] = login
                    break
            except _HelperFailed as error:
                logins.faults.append(f"{error}; correct credsStore or credHelpers in {find_config_file()}")
            except _MISSHAPEN:
                logins.faults.append(f"the login for {registry} in {find_config_file()} can't be read")
    return logins


def build_proxies(address: str) -> dict[str, str]:
    try:
        proxies = load_general_config()["proxies"]
        return dict(ProxyConfig.from_dict(proxies.get(address) or proxies["default"]).get_environment())
    except _MISSHAPEN:
        return {}


def _entry(section: dict[str, Any] | None, registry: str) -> Any:
    return next(
        (entry for name, entry in (section or {}).items() if auth.resolve_index_name(name) == registry), None
    )


def _from_file(config: dict[str, Any], registry: str, server: str) -> dict[str, Any] | None:
    entry = _entry(config.get("auths", config), registry) or {}
    given = {key: value for key, value in entry.items() if value}
    return auth.parse_auth({server: given})[server] or None


def _from_helper(config: dict[str, Any], registry: str, server: str) -> dict[str, Any] | None:
    """Runs the credential helper. docker-py would wait for it for ever, and let it write to the terminal."""
    if not (name := _entry(config.get("credHelpers"), registry) or config.get("credsStore")):
        return None
    program = f"docker-credential-{name}"
    try:
        ran = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=HELPER_PATIENCE, check=False
        )
        if ran.returncode and b"credentials not found" in ran.stdout:
            return None
        ran.check_returncode()
        answer = json.loads(ran.stdout)
        user, secret = answer["Username"], answer["Secret"]
    except FileNotFoundError:
        why = "is not on PATH"
    except OSError as error:
        why = f"can't be run ({error.strerror})"
    except subprocess.TimeoutExpired:
        why = "did not answer in time"
    except subprocess.CalledProcessError as error:  # what it printed could hold a secret
        why = f"failed with status {error.returncode}"
    except _MISSHAPEN:
        why = "gave an answer that can't be read"
    else:
        login = (
            {"identitytoken": secret}
            if user == auth.TOKEN_USERNAME
            else {"username": user, "password": secret}
        )
        return {**login, "serveraddress": server} if secret else None
    raise _HelperFailed(f"the credential helper {program} {why}")

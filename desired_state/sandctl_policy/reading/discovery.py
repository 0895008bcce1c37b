"""Which file is the policy, when none is named."""

import os
from collections.abc import Iterator, Mapping

from sandctl_policy.paths import absolute, config_folders
from sandctl_policy.tree import working_folder

OWN_NAMES = ("sandctl.yaml", "sandctl.yml", "sandctl.json")
_PEERS = ("openclaw", "clawdbot", "moltbot", "moldbot")


def find_policy(named: str | None, environ: Mapping[str, str]) -> str | None:
    """A file that was named is returned whether or not it exists: there is no falling back from it."""
    cwd = working_folder.get() or os.getcwd()
    if named := named or environ.get("SANDCTL_CONFIG"):
        return absolute(named, cwd)
    own = (os.path.join(folder, name) for folder in (cwd, *config_folders()) for name in OWN_NAMES)
    if found := next(filter(os.path.lexists, own), None):
        return found
    if named := environ.get("OPENCLAW_CONFIG_PATH") or environ.get("CLAWDBOT_CONFIG_PATH"):
        return absolute(named, cwd)
    return next(filter(os.path.lexists, (absolute(path, cwd) for path in _peer_files(environ))), None)


def openclaws_file(environ: Mapping[str, str]) -> str:
    """The config file that OpenClaw reads, or would read if it existed."""
    if named := environ.get("OPENCLAW_CONFIG_PATH"):
        return absolute(named, os.getcwd())
    paths = [absolute(path, os.getcwd()) for path in _peer_files(environ)]
    return next(
        filter(os.path.lexists, paths[: len(_PEERS)] if environ.get("OPENCLAW_STATE_DIR") else paths),
        paths[0],
    )


def _peer_files(environ: Mapping[str, str]) -> Iterator[str]:
    home = environ.get("OPENCLAW_HOME") or "~"
    override = environ.get("OPENCLAW_STATE_DIR") or environ.get("CLAWDBOT_STATE_DIR")
    for folder in filter(None, [override, *(f"{home}/.{peer}" for peer in _PEERS)]):
        yield from (f"{folder}/{peer}.json" for peer in _PEERS)

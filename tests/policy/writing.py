"""Short ways to write a policy in the working folder, and to load it."""

import json
from pathlib import Path

import pytest

from sandctl_policy.access import verdict
from sandctl_policy.errors import PolicyError
from sandctl_policy.load import load_policy
from sandctl_policy.targets import Targets

SANDBOX = "agents.defaults.sandbox"


def write(content, name="sandctl.yaml"):
    """`content` is bytes, text, or values to be written as JSON, which is also YAML."""
    path = Path(name).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=1, ensure_ascii=False)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def load(content, name="sandctl.yaml", **environ):
    return load_policy(write(content, name), environ)


def faults(content, name="sandctl.yaml", **environ):
    with pytest.raises(PolicyError) as raised:
        load(content, name, **environ)
    return [str(fault) for fault in raised.value.faults]


def fault(content, name="sandctl.yaml", **environ):
    (only,) = faults(content, name, **environ)
    return only


def sandbox(*agents, **keys):
    """A policy with these sandbox defaults, and these agents if any."""
    listed = {"list": list(agents)} if agents else {}
    return {"agents": {"defaults": {"sandbox": {"mode": "all", **keys}}, **listed}}


def docker(**keys):
    return sandbox(docker=keys)


def agent(name, **keys):
    return {"id": name, "sandbox": keys}


def tools(**lists):
    return {"tools": {"sandbox": {"tools": lists}}}


def sandbox_yaml(*lines):
    """YAML text in which the first of `lines` is line 4."""
    return "agents:\n  defaults:\n    sandbox:\n" + "".join(f"      {line}\n" for line in lines)


def allows(agent, tool):
    return verdict([agent], tool, "built-in").allowed


def setting(policy, key, name=None):
    return (policy.agents[name] if name else policy.default_agent).settings[key]


def spec(policy, key="agent:main"):
    return Targets(policy).get(key).spec

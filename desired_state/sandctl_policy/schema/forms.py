"""The `format`s of the schema. Each checks a value and gives its one canonical spelling."""

import ipaddress
import json
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for

from sandctl_policy.egress import Entry, authority, split_authority
from sandctl_policy.paths import SANDBOX_HOME, absolute
from sandctl_policy.request_rules import RequestRule
from sandctl_policy.units import parse_duration, parse_size

_LEAST_MEMORY = 6 * 1024 * 1024
_ULIMITS = "core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime sigpending stack"
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# Docker Desktop's hints, which change nothing.
_IGNORED_BIND_OPTIONS = {"cached", "delegated", "consistent", "rprivate"}
_MODES = {"readonly": "ro", "read-only": "ro", "read_only": "ro"}
_MOUNT_FIELDS = {name: name for name in ("type", "source", "target", "consistency")}
_MOUNT_FIELDS |= {"src": "source", "dst": "target", "destination": "target"}
NO_VOLUMES = "sandctl has no named volumes, so mount a folder, as in ./cache:/cache, or use the sandbox's home, which is kept"


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value.strip(), re.ASCII):
            raise ValueError(f"expected {expected}")
        return value.strip()

    return check


_text = _matching(r"[^\x00-\x1f\x7f]+", "one line of text that is not blank")
_name = _matching(r"[A-Za-z0-9][\w.-]{0,63}", "up to 64 letters, digits, dots, dashes and underscores")
_network_name = _matching(r"(container:)?[A-Za-z0-9][\w.-]*", "none, bridge, or the name of a network")
_capability_name = _matching(r"[A-Za-z_]+", "ALL, or a capability such as NET_RAW")


def _keyword(value: str, *words: str) -> str:
    """Lower-cased if it is one of `words`, so that no spelling of one slips past a refusal."""
    return value.strip().lower() if value.strip().lower() in words else value.strip()


def _network(value: str) -> str:
    value = re.sub(r"(?i)^container:", "container:", _keyword(value, "none", "host", "bridge"))
    return _network_name(value)


def _user(value: str) -> str:
    parts = _matching(r"\w[\w.-]{0,31}(:\w[\w.-]{0,31})?", "uid:gid, such as 1000:1000, or a name")(
        value
    ).split(":")
    if any(part.isdigit() and int(part) >= 2**31 for part in parts):
        raise ValueError("expected ids below 2147483648")
    return ":".join("0" if part == "root" else str(int(part)) if part.isdigit() else part for part in parts)


def _target(value: str) -> str:
    value = re.sub(r"^\s*(~|\$HOME)(?=/|$)", SANDBOX_HOME, value)
    path = "/" + posixpath.normpath(_text(value)).lstrip("/")
    if not value.strip().startswith("/") or path == "/":
        raise ValueError("expected an absolute path in the container, other than /")
    return path


def _tmpfs(value: str) -> str:
    path, _, options = value.partition(":")
    kept = [option.strip().removeprefix("tmpfs-") for option in options.split(",") if option.strip()]
    if size := next((option for option in kept if option[0].isdigit()), None):
        raise ValueError(f"expected options with names; write size={size}")
    kept = [f"size={parse_size(o[5:])}" if o.startswith("size=") and not o.endswith("%") else o for o in kept]
    return _target(path) + (":" + ",".join(sorted(kept)) if kept else "")


def _memory(value: str | float) -> int:
    if (size := parse_size(value)) < _LEAST_MEMORY:
        raise ValueError("expected at least 6m; a bare number is bytes")
    return size


def lifts_limit(value: object) -> bool:
    return re.fullmatch(r"unlimited|max|-1|0+(\.0*)?\s*([kmgt]i?)?b?", str(value).strip().lower()) is not None


def _swap(value: str | float) -> int:
    """As for Docker, 0 leaves it unset."""
    if lifts_limit(value):
        return 0 if str(value).strip().startswith("0") else -1
    return _memory(value)


def _platform(value: str) -> str:
    parts = (
        _matching(r"(linux/)?[a-z0-9_]+(/v\d)?", "a platform such as linux/amd64 or linux/arm64")(
            value.lower()
        )
        .removeprefix("linux/")
        .split("/")
    )
    return "/".join(["linux", _ARCHITECTURES.get(parts[0], parts[0]), *parts[1:]])


def _interval(value: str | float) -> float:
    if (seconds := parse_duration(value)) < 0.1:
        raise ValueError("expected at least 100ms")
    return seconds


def _ulimit(value: Any) -> str:
    if isinstance(value, dict):
        value = f"{value.get('soft', value.get('hard'))}:{value.get('hard', value.get('soft'))}"
    spelled = str(value).strip().lower().replace("unlimited", "-1")
    match = re.fullmatch(r"(-1|\d{1,19})(?::(-1|\d{1,19}))?", spelled)
    if match is None:
        raise ValueError('expected a number, "soft:hard", or {soft, hard}')
    soft, hard = int(match[1]), int(match[2] or match[1])
    if max(soft, hard) >= 2**63:
        raise ValueError("expected limits below 2^63, or -1 for none")
    if hard != -1 and not 0 <= soft <= hard:
        raise ValueError("expected a soft limit no higher than the hard one")
    return f"{soft}:{hard}"


def _ulimits(value: dict[str, Any]) -> dict[str, Any]:
    if unknown := set(value) - set(_ULIMITS.split()):
        raise ValueError(f"{min(unknown)} is not one of {_ULIMITS.replace(' ', ', ')}")
    return value


def _address(value: str) -> str:
    try:
        return str(ipaddress.ip_address(value.strip().strip("[]")))
    except ValueError:
        raise ValueError("expected an IP address") from None


def _host(value: str) -> str:
    match = re.fullmatch(r"([\w.-]+)[:=](.+)", value.strip(), re.ASCII)
    if match is None:
        raise ValueError("expected name:address")
    return f"{match[1]}:{match[2] if match[2] == 'host-gateway' else _address(match[2])}"


def _listen(value: str) -> str:
    text = value.strip()
    with suppress(ValueError):
        host, port = split_authority(f"127.0.0.1:{text.lstrip(':')}" if text.lstrip(":").isdigit() else text)
        if port:
            return authority(host, port)
    raise ValueError("expected an address and a port, such as 127.0.0.1:9464")


def _url(value: str) -> str:
    try:
        parts = urlsplit(value.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return _text(value)
    except ValueError:
        pass
    raise ValueError("expected an address such as https://example.org/mcp")


def _proxy(value: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(value.strip() if "://" in value else f"http://{value.strip()}")
        if parts.scheme == "http" and parts.path in ("", "/") and not (parts.query or parts.fragment):
            split_authority(parts.netloc.rpartition("@")[2])
            return f"http://{_text(parts.netloc)}"
    raise ValueError(
        "expected an HTTP proxy such as http://proxy.example.org:3128, with any password percent-encoded"
    )


def _recipient(value: str) -> str:
    entry = Entry.parse(value)
    if entry.network or (entry.host.startswith("*") and entry.host.count(".") < 2):
        raise ValueError(
            "expected a host such as api.example.org or *.example.org, since a wider entry covers strangers' hosts"
        )
    return str(entry)


def _ignore(value: str) -> str:
    from sandctl_policy.snapshots import patterns_for

    text = re.sub(r"^(!?)\./", r"\1/", _text(value))
    patterns_for("home", [text])
    return text


def _schema(value: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(value, allow_nan=False)
        validator_for(value, Draft202012Validator).check_schema(value)
    except SchemaError as error:
        raise ValueError(f"expected a JSON Schema, but at {error.json_path}: {error.message[:200]}") from None
    except (TypeError, ValueError, AttributeError):
        raise ValueError("expected a JSON Schema") from None
    if value.get("type", "object") != "object":
        raise ValueError("expected a schema of type object, since a tool's arguments have names")
    return value


def _path(value: str, base: str) -> str:
    return absolute(_text(value), base)


def _endpoint(value: str, base: str) -> str:
    if value.endswith(":0"):  # the system chooses
        return _listen(f"{value[:-1]}1")[:-1] + "0"
    return _path(value, base) if "/" in value and "://" not in value else _listen(value)


def _bind(value: str | dict[str, Any], base: str) -> str:
    if isinstance(value, str) and re.match(r"\s*(type|source|src|target|dst|destination)=[^:]*,", value):
        value = _mount_flag(value)
    source, target, typed = _short_bind(value) if isinstance(value, str) else _long_bind(value)
    relabel = typed & {"z", "Z"}
    modes = {_MODES.get(mode := option.lower(), mode) for option in typed - relabel} - _IGNORED_BIND_OPTIONS
    if modes not in ({"ro"}, {"rw"}, set()) or len(relabel) > 1:
        raise ValueError("expected the mode ro or rw, and for SELinux one of z and Z, as in ro,z")
    if ":/" in _target(target):
        raise ValueError("expected a target in which no folder's name ends with a colon")
    return f"{_path(source, base)}:{_target(target)}:{','.join([*(modes or ['rw']), *relabel])}"


def _short_bind(value: str) -> tuple[str, str, set[str]]:
    parts = value.split(":")
    if len(parts) not in (2, 3) or not parts[0].strip():
        alone = "; for a folder that is not the host's, use docker.tmpfs" if len(parts) == 1 else ""
        raise ValueError(f"expected source:target, or source:target:ro{alone}")
    return parts[0], parts[1], {option.strip() for option in parts[2].split(",")} if parts[2:] else set()


def _long_bind(value: dict[str, Any]) -> tuple[str, str, set[str]]:
    if (kind := value.get("type", "bind")) == "tmpfs":
        raise ValueError(
            "expected type bind; list its target in docker.tmpfs instead, as path or path:size=64m"
        )
    if kind != "bind":
        raise ValueError(f"expected type bind; {NO_VOLUMES}")
    if not (value.get("source") and value.get("target")):
        raise ValueError("expected it to have source and target")
    modes = {"ro" if value[name] else "rw" for name in ("read_only", "readOnly") if name in value}
    return value["source"], value["target"], modes | set(filter(None, [value.get("bind", {}).get("selinux")]))


def _mount_flag(text: str) -> dict[str, Any]:
    """As in `docker run --mount` and devcontainer.json."""
    fields: dict[str, Any] = {}
    for name, _, given in (field.strip().partition("=") for field in text.split(",")):
        if name in ("readonly", "ro") and given in ("", "true", "1", "false", "0"):
            fields["read_only"] = given not in ("false", "0")
        elif name in _MOUNT_FIELDS:
            fields[_MOUNT_FIELDS[name]] = given
        elif fields.get("type", "bind") == "bind":
            raise ValueError("expected only type=bind, source=, target= and readonly")
    return fields


def _seccomp(value: str, base: str) -> str:
    return "unconfined" if value.strip().lower() == "unconfined" else _path(value, base)


_FORMS: dict[str, Callable[[Any], Any]] = {
    "address": _address,
    # No package's name may start with a dash. Nor may this end in one, which apt takes as an order to remove it.
    "apt": _matching(
        r"[a-z0-9][a-z0-9+.-]*[a-z0-9+](:[a-z0-9]+)?(=[0-9][\w.+:~-]*\w)?", "a Debian package, such as ffmpeg"
    ),
    "npm": _matching(
        r"(@\w[\w.-]*/)?\w[\w.-]*(@[\w^~<>=][\w.^~<>=*+-]*)?", "a Node package, such as typescript@5"
    ),
    "pip": _matching(
        r"[A-Za-z0-9][\w.-]*(\[[\w., -]+\])?( ?(==|>=|<=|~=|!=|<|>) ?[\w.*+!-]+,?)*",
        "a Python package, such as pandas==2.2.3",
    ),
    "capability": lambda value: _capability_name(value).upper().removeprefix("CAP_"),
    "duration": parse_duration,
    "egress": lambda value: str(Entry.parse(value)),
    "host": _host,
    "ignore": _ignore,
    "login": _matching(r"[\w*][\w.*$-]{0,63}", "a user's name or id, such as root, or a pattern with *"),
    "image": _matching(
        r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?",
        "an image such as example.org/team/agent:1, with its name in lower case",
    ),
    "interval": _interval,
    "apiKey": _matching(
        r"[!-~]{16,256}", "16 to 256 letters, digits or signs; `openssl rand -hex 24` makes one"
    ),
    "listen": _listen,
    "memory": _memory,
    "name": _name,
    "namespace": _matching(
        r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", "up to 63 lower-case letters, digits and dashes"
    ),
    "network": _network,
    "patience": lambda value: "never" if _keyword(str(value), "never") == "never" else parse_duration(value),
    "platform": _platform,
    "prefix": _matching(r"[A-Za-z0-9][\w.-]{0,39}", "up to 40 letters, digits, dots, dashes and underscores"),
    "profile": lambda value: _keyword(_text(value), "unconfined"),
    "proxy": _proxy,
    "recipient": _recipient,
    "request": lambda value: str(RequestRule.parse(value)),
    "schema": _schema,
    "script": lambda value: ("\n".join(value) if isinstance(value, list) else value).strip(),
    "swap": _swap,
    "target": _target,
    "text": _text,
    "tmpfs": _tmpfs,
    "ulimit": _ulimit,
    "ulimits": _ulimits,
    "url": _url,
    "user": _user,
    "variable": _matching(
        r"[A-Za-z_]\w{0,127}", "a variable's name, such as MODEL_API_KEY, with no $ or value"
    ),
    "word": lambda value: _text(value).lower(),
}
_PATH_FORMS: dict[str, Callable[[Any, str], str]] = {
    "path": _path,
    "endpoint": _endpoint,
    "bind": _bind,
    "seccomp": _seccomp,
}
DURATION_FORMS = ("duration", "interval", "patience")


def canonical(form: str | None, value: Any, base: str = "/") -> Any:
    """Raises ValueError, saying what was expected. Relative paths start at `base`."""
    if form is None:
        return value
    return _PATH_FORMS[form](value, base) if form in _PATH_FORMS else _FORMS[form](value)

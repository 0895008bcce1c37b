"""Which hosts a sandbox with no network may reach. Pure: nothing here resolves or connects."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address
DEFAULT_PORTS = (80, 443)
_NAME = re.compile(r"([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}")
# IPv6 addresses whose last four bytes are the IPv4 address that they lead to.
_WRAPPERS = tuple(map(ip_network, ("64:ff9b::/96", "::/96", "::ffff:0:0:0/96")))
# Older Pythons call these global.
_ALSO_LOCAL = tuple(map(ip_network, ("64:ff9b:1::/48", "fec0::/10", "192.0.0.0/24")))
_EXPECTED = (
    "expected a host such as example.org, *.example.org or db.example.org:5432, with no scheme or path"
)


def address_in(host: str) -> Address | None:
    with suppress(ValueError):
        found = ip_address(host)
        return (found.ipv4_mapped or found) if isinstance(found, IPv6Address) else found
    return None


def split_authority(text: str) -> tuple[str, int | None]:
    """A host in its one spelling, and its port. Raises ValueError."""
    match = re.fullmatch(
        r"\[([0-9a-fA-F:.]+)\](?::([0-9]{1,5}))?|([^:\[\]%]+)(?::([0-9]{1,5}))?|([0-9a-fA-F:.]+)", text
    )
    if match is None:
        raise ValueError(_EXPECTED)
    host, port = match[1] or match[3] or match[5], match[2] or match[4]
    if port is not None and not 0 < int(port) < 65536:
        raise ValueError("expected a port from 1 to 65535")
    if address := address_in(host):
        return str(address), int(port) if port else None
    with suppress(UnicodeError):
        name = _in_ascii(host.removesuffix(".")).lower()
        if len(name) <= 253 and _NAME.fullmatch(name):
            return name, int(port) if port else None
    raise ValueError(_EXPECTED)


def _in_ascii(name: str) -> str:
    if name.isascii():
        return name
    import idna  # Python's own codec follows an older standard, by which some names are other people's

    return idna.encode(name, uts46=True).decode()


def authority(host: str, port: int | None) -> str:
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


@dataclass(frozen=True)
class Entry:
    """`host` may be `*`, or start with `*.` for every name beneath one."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Entry":
        text = text.strip()
        if text == "*" or text.startswith("*:"):
            return cls("*", split_authority(f"any{text[1:]}")[1])
        host, port = split_authority(text.removeprefix("*."))
        if text.startswith("*.") and address_in(host):
            raise ValueError(_EXPECTED)
        return cls(f"*.{host}" if text.startswith("*.") else host, port)

    def __str__(self) -> str:
        return authority(self.host, self.port)

    def has_port(self, port: int) -> bool:
        return port == self.port or (self.port is None and port in DEFAULT_PORTS)

    def matches(self, host: str) -> bool:
        beneath = self.host.startswith("*.") and host.endswith(self.host[1:]) and address_in(host) is None
        return self.host in ("*", host) or beneath


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        if any(address in wrapper for wrapper in _WRAPPERS):
            return is_public(IPv4Address(address.packed[-4:]))
        if inner := address.ipv4_mapped or address.sixtofour:
            return is_public(inner)
    return (
        address.is_global and not address.is_multicast and not any(address in local for local in _ALSO_LOCAL)
    )


class Egress:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [Entry.parse(entry) for entry in entries]

    def lists(self, host: str) -> bool:
        """By that very name, at any port."""
        return any(entry.host == host for entry in self._entries)

    def allows_name(self, host: str, port: int) -> bool:
        return any(entry.matches(host) and entry.has_port(port) for entry in self._entries)

    def allows_address(self, address: Address, port: int) -> bool:
        """For one that an allowed name led to. Whoever owns a name can point it at this machine or its network."""
        spelled = str(address_in(str(address)))
        return is_public(address) or any(
            entry.host == spelled and entry.has_port(port) for entry in self._entries
        )

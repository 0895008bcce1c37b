"""Which hosts a sandbox with no network may reach. Pure: nothing here resolves or connects."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
DEFAULT_PORTS = (80, 443)
_NAME = re.compile(r"([a-z0-9_][a-z0-9_-]{0,62}\.)*[a-z0-9_][a-z0-9_-]{0,62}")
# IPv6 addresses whose last four bytes are the IPv4 address that they lead to.
_WRAPPERS = tuple(map(ip_network, ("64:ff9b::/96", "::/96", "::ffff:0:0:0/96")))
# Older Pythons call these global.
_ALSO_LOCAL = tuple(map(ip_network, ("64:ff9b:1::/48", "fec0::/10", "192.0.0.0/24")))
# This machine, and clouds' metadata services. A wider range does not allow these; an entry must name them.
_BY_NAME_ONLY = tuple(
    map(
        ip_network,
        (
            "0.0.0.0/8",
            "127.0.0.0/8",
            "169.254.0.0/16",
            "100.100.100.200",
            "::/127",
            "fe80::/10",
            "fd00:ec2::/32",
        ),
    )
)
_RANGE = re.compile(
    r"\[([0-9a-fA-F:.]+/\d{1,3})\](:\d+)?|([0-9.]+/[0-9.]+|[0-9a-fA-F:.]*:[0-9a-fA-F:.]*/\d{1,3})(:\d+)?"
)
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
    """`host` may be `*`, start with `*.` for every name beneath one, or be a range of addresses."""

    host: str
    port: int | None

    @classmethod
    def parse(cls, text: str) -> "Entry":
        text = text.strip()
        if text == "*" or text.startswith("*:"):
            return cls("*", split_authority(f"any{text[1:]}")[1])
        if found := _RANGE.fullmatch(text):
            return cls(_range(found[1] or found[3]), split_authority(f"any{found[2] or found[4] or ''}")[1])
        host, port = split_authority(text.removeprefix("*."))
        if text.startswith("*.") and address_in(host):
            raise ValueError(_EXPECTED)
        return cls(f"*.{host}" if text.startswith("*.") else host, port)

    def __str__(self) -> str:
        return authority(self.host, self.port)

    def has_port(self, port: int) -> bool:
        return port == self.port or (self.port is None and port in DEFAULT_PORTS)

    @cached_property
    def network(self) -> Network | None:
        return ip_network(self.host) if "/" in self.host else None

    def names(self, host: str) -> bool:
        """Whether the entry names the host exactly, or covers it with a range. A wildcard does not count."""
        if self.network is None or (address := address_in(host)) is None:
            return self.host == host
        first, last = self.network[0], self.network[-1]
        guarded = (special for special in _BY_NAME_ONLY if _unwrapped(address) in special)
        return address in self.network and all(first in special and last in special for special in guarded)

    def matches(self, host: str) -> bool:
        beneath = self.host.startswith("*.") and host.endswith(self.host[1:]) and address_in(host) is None
        return self.host == "*" or beneath or self.names(host)


def _range(text: str) -> str:
    try:
        network = ip_network(text, strict=False)
    except ValueError:
        raise ValueError("expected a range such as 10.0.0.0/8, or 10.0.0.0/8:5432") from None
    if ip_address(first := text.partition("/")[0]) != network[0]:
        raise ValueError(f"expected a range's first address; write {network}, or {first} for that host alone")
    return str(network)


def _unwrapped(address: Address) -> Address:
    if isinstance(address, IPv4Address) or address.is_loopback:
        return address
    if any(address in wrapper for wrapper in _WRAPPERS):
        return IPv4Address(address.packed[-4:])
    return address.ipv4_mapped or address.sixtofour or address


def is_public(address: Address) -> bool:
    address = _unwrapped(address)
    return (
        address.is_global and not address.is_multicast and not any(address in local for local in _ALSO_LOCAL)
    )


class Egress:
    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = [Entry.parse(entry) for entry in entries]

    def lists(self, host: str) -> bool:
        """Whether an entry names the host exactly or covers it with a range, whatever the port."""
        return any(entry.names(host) for entry in self._entries)

    def allows_name(self, host: str, port: int) -> bool:
        return any(entry.matches(host) and entry.has_port(port) for entry in self._entries)

    def allows_address(self, address: Address, port: int) -> bool:
        """Checks an address that an allowed name resolved to, since a name's owner can point it at a private network."""
        spelled = str(address_in(str(address)))
        return is_public(address) or any(
            entry.names(spelled) and entry.has_port(port) for entry in self._entries
        )

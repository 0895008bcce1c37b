"""From a name that a sandbox asks for to a connection that its policy allows."""

import asyncio
import socket
import time
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_network
from itertools import chain, zip_longest

from sandctl.gateway.egress.company_proxy import KEY, CompanyProxy
from sandctl.gateway.egress.refusal import Refusal
from sandctl.gateway.egress.wires import PlainWire
from sandctl.gateway.gate import Gate
from sandctl.gateway.permit import WITHHELD, Permit
from sandctl_policy.egress import DEFAULT_PORTS, Address, address_in, authority

_LOOKUP_PATIENCE, _CONNECT_PATIENCE, _LEAST_FOR_AN_ADDRESS = 20.0, 30.0, 2.0
_FIRST_TRIES = 10.0
# Behind a company's proxy, outside names often get no answer at all.
_LOOKUP_PATIENCE_BEHIND_A_PROXY = 1.0
# Some VPNs answer every lookup from this range, with another address each time.
_STAND_IN_ADDRESSES = ip_network("198.18.0.0/15")


@dataclass(frozen=True)
class Line:
    """A connection to a host.

    `address` is None if a company's proxy chose it. `relay` is that proxy, if it takes each request itself instead of
    opening a tunnel.
    """

    wire: PlainWire
    address: Address | None
    relay: CompanyProxy | None = None


async def resolve(host: str, threads: Executor) -> list[Address]:
    async with asyncio.timeout(_LOOKUP_PATIENCE):
        found = await asyncio.get_running_loop().run_in_executor(
            threads, socket.getaddrinfo, host, None, 0, socket.SOCK_STREAM
        )
    return list(dict.fromkeys(filter(None, (address_in(str(entry[4][0])) for entry in found))))


def _entry(host: str, port: int) -> str:
    return authority(host, None if port in DEFAULT_PORTS else port)


async def dial(gate: Gate, host: str, port: int, *, as_tunnel: bool) -> Line:
    permit, named = gate.permit(), authority(host, port)
    # The name is checked before it is looked up, since even a lookup can carry data out.
    if permit is None or not permit.target.egress.allows_name(host, port):
        key = permit.allow_key if permit else "agents.defaults.sandbox.egress.allow"
        raise Refusal(403, f"{named} is not allowed; add it to {key}", entry=_entry(host, port))
    if not permit.allows_name(host, port):
        raise Refusal(403, f"{named} is not allowed here: {WITHHELD}")
    proxy = CompanyProxy.on_the_way_to(host, port, gate.policy.controller["upstreamProxy"])
    if proxy is None:
        # Connect to the very address that was checked, since a second lookup could give another.
        return await _open_any(_usable(permit, await _addresses(gate, host), host, port), port, named)
    with suppress(OSError):
        async with asyncio.timeout(_LOOKUP_PATIENCE_BEHIND_A_PROXY):
            literal = address_in(host)
            _usable(permit, [literal] if literal else await resolve(host, gate.waiting), host, port)
    wire = (await _open_any(await _addresses(gate, proxy.host, KEY), proxy.port, KEY)).wire
    try:
        async with asyncio.timeout(_CONNECT_PATIENCE):
            wire.unread = await proxy.tunnel(wire.socket, named) if as_tunnel else b""
    except BaseException as error:
        wire.socket.close()
        if isinstance(error, TimeoutError):
            raise Refusal(502, f"{KEY} did not answer for {named}") from None
        raise
    return Line(wire, address_in(host), None if as_tunnel else proxy)


async def _addresses(gate: Gate, host: str, shown: str = "") -> list[Address]:
    try:
        return [literal] if (literal := address_in(host)) else await resolve(host, gate.waiting)
    except OSError as error:
        raise Refusal(502, f"can't resolve {shown or host} ({error.strerror or 'no answer'})") from None


def _usable(permit: Permit, found: list[Address], host: str, port: int) -> list[Address]:
    usable = [address for address in found if permit.allows_address(address, port)]
    if found and not usable:
        entry = _entry(str(_STAND_IN_ADDRESSES if found[0] in _STAND_IN_ADDRESSES else found[0]), port)
        text = f"{host} is at a local or private address; to allow that, add {entry} to {permit.allow_key}"
        raise Refusal(403, text, entry=entry)
    return usable


async def _open_any(addresses: list[Address], port: int, named: str) -> Line:
    # The two families take turns, since one of them is often broken as a whole.
    first = [address for address in addresses if address.version == addresses[0].version]
    ordered = list(filter(None, chain(*zip_longest(first, (a for a in addresses if a not in first)))))
    problem, give_up_at = "no address", time.monotonic() + _CONNECT_PATIENCE
    for address in ordered:
        share = max(_FIRST_TRIES / len(ordered), _LEAST_FOR_AN_ADDRESS)
        try:
            # A slow link would fail every short try, so the last gets the whole time.
            async with asyncio.timeout(_FIRST_TRIES if address is ordered[-1] else share):
                return Line(PlainWire(await _open(address, port)), address)
        except OSError as error:
            problem = type(error).__name__
        if time.monotonic() > give_up_at:
            break
    raise Refusal(502, f"can't connect to {named} ({problem})")


async def _open(address: Address, port: int) -> socket.socket:
    far = socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6)
    try:
        far.setblocking(False)
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        far.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        await asyncio.get_running_loop().sock_connect(far, (str(address), port))
    except BaseException:
        far.close()
        raise
    return far

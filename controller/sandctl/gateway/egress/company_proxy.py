"""`controller.upstreamProxy`: a proxy that this machine must itself go through."""

import base64
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import ip_network
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import h11

from sandctl.gateway.credentials.rewriting import Headers, Masks, spellings, uncompressed
from sandctl.gateway.egress.refusal import Refusal
from sandctl.gateway.egress.wires import Peer, PlainWire
from sandctl_policy.egress import address_in, authority, split_authority

KEY = "controller.upstreamProxy"


def _goes_direct(host: str, port: int) -> bool:
    address, listed = address_in(host), os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if host.rpartition(".")[2] == "localhost" or (address and address.is_loopback):
        return True
    entries = [entry.removeprefix("*.") for entry in listed.replace(",", " ").split()]
    for entry in entries if address else ():
        with suppress(ValueError):
            if address in ip_network(entry, strict=False):
                return True
    return "*" in entries or bool(proxy_bypass_environment(authority(host, port), {"no": ",".join(entries)}))


@dataclass(frozen=True)
class CompanyProxy:
    host: str
    port: int
    headers: Headers = field(repr=False)

    @classmethod
    def on_the_way_to(cls, host: str, port: int, url: str | None) -> "CompanyProxy | None":
        if url is None or _goes_direct(host, port):
            return None
        login, _, place = urlsplit(url).netloc.rpartition("@")
        own_host, own_port = split_authority(place)
        token = base64.b64encode(unquote_to_bytes(login if ":" in login else f"{login}:"))
        return cls(own_host, own_port or 80, [(b"Proxy-Authorization", b"Basic " + token)] if login else [])

    def logged_in(self, headers: Headers, masks: Masks) -> tuple[Headers, Masks]:
        """Adds the proxy's login to a plain HTTP request, and masks it, since the proxy's error pages may quote it."""
        if not self.headers:
            return headers, masks
        own = dict.fromkeys(spellings(self.headers[0][1].removeprefix(b"Basic ").rstrip(b"=")), b"***")
        return uncompressed([*headers, *self.headers]), {**masks, **own}

    async def tunnel(self, connection: socket.socket, named: str) -> bytes:
        """Opens a tunnel through the proxy. Returns any bytes that the far host has already sent."""
        peer = Peer(PlainWire(connection), h11.CLIENT)
        headers = [(b"Host", named.encode()), *self.headers]
        try:
            await peer.send(h11.Request(method="CONNECT", target=named, headers=headers), h11.EndOfMessage())
            while isinstance(answer := await peer.next(), h11.InformationalResponse):
                pass
        except (OSError, h11.ProtocolError):
            answer = None
        if not isinstance(answer, h11.Response):
            raise Refusal(502, f"{KEY} gave no valid answer for {named}")
        if answer.status_code >= 300:
            fix = "; put a user and password in its URL" if answer.status_code == 407 else ""
            raise Refusal(502, f"{KEY} answered {answer.status_code} for {named}{fix}")
        return peer.http.trailing_data[0]

"""Serves one connection to the proxy.

It is a tunnel, one request for a URL, or a series of requests to a host that has a credential.
"""

import asyncio
import re
import socket
import time
from dataclasses import dataclass

import h11

from sandctl.errors import StateError, describe
from sandctl.gateway.credentials.rewriting import Headers, Masks
from sandctl.gateway.credentials.swapping import Swapper
from sandctl.gateway.credentials.vault import Vault
from sandctl.gateway.egress.dialing import Line, dial
from sandctl.gateway.egress.exchange import Exchange, end_to_end, header
from sandctl.gateway.egress.refusal import Refusal
from sandctl.gateway.egress.wires import Peer, PlainWire
from sandctl.gateway.gate import Gate
from sandctl.gateway.relay import hang_up, only_while, refusal_text, relay, send
from sandctl_policy.egress import authority, split_authority

_HEAD_PATIENCE = 30.0
# A server may have closed its end while a credential's command ran for longer.
_STALE_AFTER = 0.5
_ESTABLISHED = b"HTTP/1.1 200 Connection established\r\n\r\n"
_TLS_HANDSHAKE = b"\x16"
_USAGE = "this proxy takes CONNECT host:port, or a request for an http:// or https:// URL"


@dataclass(frozen=True)
class _Destination:
    """`path` is None for a tunnel."""

    host: str
    port: int
    path: str | None
    is_secure: bool

    @classmethod
    def of(cls, request: h11.Request) -> "_Destination":
        """Raises ValueError."""
        target = request.target.decode("ascii")
        if request.method == b"CONNECT":
            host, port = split_authority(target)
            return cls(host, port or 443, None, False)
        if not (match := re.fullmatch(r"(?i)http(s?)://([^/?#]+)([^#]*)", target)):
            raise ValueError(target)
        host, port = split_authority(match[2])
        path = match[3] if match[3].startswith("/") else f"/{match[3]}"
        return cls(host, port or (443 if match[1] else 80), path, bool(match[1]))


class Proxy:
    _to: _Destination
    _swapper: Swapper
    _line: Line
    _server: Peer | None

    def __init__(self, client: socket.socket, gate: Gate, vault: Vault) -> None:
        self._socket = client
        self._gate = gate
        self._vault = vault
        self._client = Peer(PlainWire(client), h11.SERVER)
        self._named = ""

    async def run(self) -> None:
        try:
            await self._serve()
        except Refusal as refusal:
            await self._note(refusal)
            await self._client.wire.send(refusal_text(refusal.status, str(refusal)))
            await self._client.wire.finish()
            await hang_up(self._socket)

    async def _note(self, refusal: Refusal) -> None:
        outcome = "refused" if refusal.status < 500 else "error"
        if refusal.credential:
            self._gate.note("credential", refusal.credential, outcome, reason=refusal.cause)
        else:
            self._gate.note("egress", self._named, outcome, reason=refusal.cause, entry=refusal.entry)
        if refusal.entry:  # the command line looks for it as soon as the command has failed
            await self._gate.store_notes()

    async def _serve(self) -> None:
        try:
            async with asyncio.timeout(_HEAD_PATIENCE):
                if not isinstance(request := await self._client.next(), h11.Request):
                    return
            to = self._to = _Destination.of(request)
        except (h11.ProtocolError, ValueError):
            raise Refusal(400, _USAGE) from None
        self._named, began = authority(to.host, to.port), time.monotonic()
        self._swapper = Swapper(self._gate, self._vault, to.host, to.port)
        await self._dial()
        self._gate.note("egress", self._named, "ok", time.monotonic() - began)
        try:
            with only_while(self._gate, self._is_allowed, self._note_revoked):
                if not self._is_allowed():  # the policy may have changed while it connected
                    self._note_revoked()
                elif to.path is not None:
                    await self._exchange(request, to.path, is_secure=to.is_secure)
                elif self._swapper.is_needed():
                    await self._converse()
                else:
                    await self._tunnel()
        finally:
            self._line.wire.socket.close()

    async def _dial(self) -> None:
        to = self._to
        self._line = await dial(self._gate, to.host, to.port, as_tunnel=to.path is None or to.is_secure)
        self._server = None

    def _is_allowed(self) -> bool:
        permit, to, address = self._gate.permit(), self._to, self._line.address
        return (
            permit is not None
            and permit.allows_name(to.host, to.port)
            and (address is None or permit.allows_address(address, to.port))
            and self._swapper.may_go_on(permit)
        )

    def _note_revoked(self) -> None:
        self._gate.note("egress", self._named, "closed", reason="it is no longer allowed")

    async def _tunnel(self) -> None:
        far = self._line.wire
        self._swapper.pass_unread()
        await send(self._socket, _ESTABLISHED + far.unread)
        await send(far.socket, self._client.http.trailing_data[0])
        await relay(self._socket, far.socket)

    async def _greet_server(self, is_secure: bool) -> Peer:
        if not is_secure:
            return Peer(self._line.wire, h11.CLIENT)
        from sandctl.gateway.egress.tls import verified

        return Peer(await verified(self._line.wire, self._to.host, self._gate.waiting), h11.CLIENT)

    async def _outgoing(self, request: h11.Request, path: str, is_secure: bool) -> tuple[Headers, Masks]:
        is_private = is_secure or bool(self._line.address and self._line.address.is_loopback)
        return await self._swapper.outgoing(request, path, end_to_end(request), is_private=is_private)

    async def _exchange(self, request: h11.Request, path: str, *, is_secure: bool) -> Peer:
        to, began, status = self._to, time.monotonic(), None
        headers, masks = await self._outgoing(request, path, is_secure)
        try:
            if time.monotonic() > began + _STALE_AFTER:
                self._line.wire.socket.close()
                await self._dial()
                if not is_secure:  # plain HTTP may carry a credential only to loopback, so check again
                    headers, masks = await self._outgoing(request, path, is_secure)
            is_reused = self._server is not None
            server = self._server = self._server or await self._greet_server(is_secure)
            # Send the host that was checked, or the sandbox could ask a shared server for another site.
            host = authority(to.host, None if to.port == (443 if is_secure else 80) else to.port)
            if company := self._line.relay:
                path, (headers, masks) = f"http://{host}{path}", company.logged_in(headers, masks)
            exchange = Exchange(self._client, server, request, masks, keep=to.path is None)
            try:
                is_answered = await exchange.run(path, [(b"Host", host.encode()), *headers])
            finally:
                status = exchange.status
        finally:
            self._swapper.ended(status, time.monotonic() - began)
        # A server may close a kept connection just as it is used. Clients then try again, which they would not after a 502.
        if not (is_answered or is_reused):
            raise Refusal(502, f"{self._named} gave no valid answer")
        return server

    async def _converse(self) -> None:
        is_secure = await self._step_in()
        while is_secure is not None and (request := await self._next_request(self._server)):
            if not request.target.startswith(b"/") or request.method == b"CONNECT":
                raise Refusal(400, f"a request to {self._named} must be for a path")
            if not self._agrees(header(request, b"host"), 443 if is_secure else 80):
                raise Refusal(421, f"the Host header must name {self._named}, which was connected to")
            server = await self._exchange(request, request.target.decode(), is_secure=is_secure)
            peers = self._client.http, server.http
            if any(state is not h11.DONE for peer in peers for state in peer.states.values()):
                if self._client.http.our_state is not h11.SEND_BODY:  # or the answer was cut short
                    await self._client.wire.finish()
                await hang_up(self._socket)
                return
            for peer in peers:
                peer.start_next_cycle()

    def _agrees(self, host_header: bytes | None, usual_port: int) -> bool:
        try:
            host, port = split_authority((host_header or b"").decode("ascii"))
        except ValueError:
            return False
        return (host, port or usual_port) == (self._to.host, self._to.port)

    async def _step_in(self) -> bool | None:
        """Answers the CONNECT in the server's place.

        Returns whether the client speaks TLS, or None if its handshake failed.
        """
        from sandctl.gateway.credentials.authority import authority_of
        from sandctl.gateway.egress.tls import SecureWire

        try:
            context = authority_of(self._gate.state_folder).context_for(self._to.host)
        except (StateError, OSError) as error:
            raise Refusal(
                502, f"no certificate can be made for {self._named}", cause=describe(error)
            ) from None
        wire = PlainWire(self._socket, self._client.http.trailing_data[0])
        await wire.send(_ESTABLISHED)
        async with asyncio.timeout(_HEAD_PATIENCE):
            wire.unread = await wire.receive()
        if not wire.unread.startswith(_TLS_HANDSHAKE):  # Node tunnels plain HTTP too
            self._client = Peer(wire, h11.SERVER)
            return False
        try:
            self._client = Peer(await SecureWire.over(wire, context), h11.SERVER)
        except OSError:
            reason = "the sandbox's program asked for another name in TLS, or does not trust $SSL_CERT_FILE"
            self._gate.note("egress", self._named, "error", reason=reason)
            return None
        return True

    async def _next_request(self, server: Peer | None) -> h11.Request | None:
        """None once either side has hung up, or the server has spoken out of turn."""
        if server and server.http.trailing_data[0]:
            return None
        tasks = [asyncio.create_task(self._client.next())]
        tasks += [asyncio.create_task(server.wire.receive())] if server else []
        try:
            patience = None if server else _HEAD_PATIENCE
            await asyncio.wait(tasks, timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            request, *unasked = await asyncio.gather(*tasks, return_exceptions=True)
        if isinstance(request, h11.ProtocolError):
            raise Refusal(400, f"the request to {self._named} is not valid HTTP/1.1")
        is_quiet = all(isinstance(said, asyncio.CancelledError) for said in unasked)
        return request if is_quiet and isinstance(request, h11.Request) else None

"""One request and its answer, passed on as they come, and each framed afresh."""

import asyncio

import h11

from sandctl.gateway.credentials.rewriting import Headers, Masker, Masks, masked
from sandctl.gateway.egress.wires import Peer, PlainWire
from sandctl.gateway.relay import CHUNK, HalfOpen, pass_on, widen

# A client that has stopped writing has most likely gone.
_ABANDONED_AFTER = 10.0
_LONGEST_GATHERED = 64 * 1024
_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-authorization",
    b"proxy-connection",
    b"te",
    b"upgrade",
    b"host",
    b"sec-websocket-extensions",  # compression would hide a value from the masks
}
_CLOSE = [(b"Connection", b"close")]
_UPGRADE = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
_Answer = h11.Response | h11.InformationalResponse
_Head = h11.Request | _Answer


def header(message: _Head, name: bytes) -> bytes | None:
    return next((value for found, value in message.headers if found == name), None)


def end_to_end(message: _Head) -> Headers:
    # With both, the two ends could disagree on where the body stops.
    dropped = _HOP_BY_HOP | ({b"content-length"} if header(message, b"transfer-encoding") else set())
    return [(name, value) for name, value in message.headers.raw_items() if name.lower() not in dropped]


class Exchange:
    """With `keep`, both connections may carry another exchange afterwards."""

    def __init__(self, client: Peer, server: Peer, request: h11.Request, masks: Masks, *, keep: bool) -> None:
        self._client, self._server, self._request, self._masks = client, server, request, masks
        self._keep = keep
        self._wants_websocket = (header(request, b"upgrade") or b"").lower() == b"websocket"
        self._half_open = HalfOpen(_ABANDONED_AFTER)
        self.status: int | None = None

    async def run(self, target: str, headers: Headers) -> bool:
        """False where the server gave no valid answer, and the client has been sent none."""
        hop = _UPGRADE if self._wants_websocket else [] if self._keep else _CLOSE
        await self._passed_on(h11.Request(method=self._request.method, target=target, headers=headers + hop))
        is_invalid = False

        async def upload() -> None:
            try:
                await self._upload()
            except (OSError, h11.ProtocolError):
                answering.cancel()

        async def answer() -> None:
            nonlocal is_invalid
            try:
                await self._answer()
            except (OSError, h11.ProtocolError):
                is_invalid = True
            finally:
                uploading.cancel()

        async with self._half_open.deadline, asyncio.TaskGroup() as group:
            uploading, answering = group.create_task(upload()), group.create_task(answer())
        if self._client.http.our_state is h11.SWITCHED_PROTOCOL:
            from sandctl.gateway.egress.websocket import carry

            await carry(self._client, self._server, self._masks)
        return not (is_invalid and self._client.http.our_state is h11.SEND_RESPONSE)

    async def _passed_on(self, event: h11.Event) -> bool:
        try:
            await self._server.send(event)
        except OSError:  # the server may have refused a large body, and still have an answer
            return False
        return True

    async def _upload(self) -> None:
        client = self._client
        while isinstance(event := await client.next(), h11.Data):
            if not await self._passed_on(event):
                return
        # Trailers are dropped when a credential is in use: they were not checked, and some servers treat them as
        # headers.
        await self._passed_on(h11.EndOfMessage() if self._masks else event)
        while data := await client.wire.receive():
            if self._keep or self._wants_websocket:
                client.http.receive_data(data)
                return
        self._half_open.begin()

    def _masked(self, headers: Headers) -> Headers:
        return [(masked(name, self._masks), masked(text, self._masks)) for name, text in headers]

    def _masked_head(self, answer: _Answer, hop: Headers, length: int | None = None) -> _Answer:
        headers = self._masked(end_to_end(answer))
        if length is not None:
            headers = [
                (name, b"%d" % length if name.lower() == b"content-length" else text)
                for name, text in headers
            ]
        reason = masked(answer.reason, self._masks)
        return type(answer)(status_code=answer.status_code, reason=reason, headers=headers + hop)

    async def _answer(self) -> None:
        while isinstance(answer := await self._server.next(), h11.InformationalResponse):
            self.status = answer.status_code
            await self._client.send(self._masked_head(answer, _UPGRADE if self.status == 101 else []))
            if self.status == 101:
                return
        if not isinstance(answer, h11.Response):
            raise ConnectionResetError
        self.status, hop = answer.status_code, [] if self._can_keep(answer) else _CLOSE
        length = None if header(answer, b"transfer-encoding") else header(answer, b"content-length")
        is_whole = self._request.method != b"HEAD" and self.status not in (204, 206, 304)
        # A mask changes the length. A short body is measured again, and in a long one the mask is cut to fit.
        if self._masks and is_whole and length and int(length) <= _LONGEST_GATHERED:
            body = masked(await self._whole_body(), self._masks)
            await self._client.send(
                self._masked_head(answer, hop, len(body)), h11.Data(body), h11.EndOfMessage()
            )
        else:
            await self._client.send(self._masked_head(answer, hop))
            if not (is_whole and length and await self._passed_in_bulk(int(length))):
                await self._pass_body_on(Masker(self._masks, same_length=length is not None))

    async def _passed_in_bulk(self, length: int) -> bool:
        """Lets the kernel move a long body that needs no change. Returns False, having done nothing, for any other.

        h11 does not see those bytes, so neither connection can be kept.
        """
        source, sink = self._server.wire, self._client.wire
        if self._masks or self._keep or not (isinstance(source, PlainWire) and isinstance(sink, PlainWire)):
            return False
        arrived = self._server.http.trailing_data[0] + source.unread
        if (left := length - len(arrived)) < CHUNK:
            return False
        widen(sink.socket)
        await sink.send(arrived)
        while left and (count := await pass_on(source.socket, sink.socket, min(left, CHUNK), is_bulk=True)):
            left -= count
            self._half_open.progress()
        return True

    async def _pass_body_on(self, masker: Masker) -> None:
        while isinstance(event := await self._server.next(), h11.Data):
            if data := masker.feed(bytes(event.data)):
                await self._client.send(h11.Data(data))
            self._half_open.progress()
        rest = masker.finish()
        trailers = event.headers.raw_items() if self._request.http_version >= b"1.1" else []
        await self._client.send(
            *([h11.Data(rest)] if rest else []), h11.EndOfMessage(headers=self._masked(trailers))
        )

    async def _whole_body(self) -> bytes:
        body = bytearray()
        while isinstance(event := await self._server.next(), h11.Data):
            body += event.data
            self._half_open.progress()
        return bytes(body)

    def _can_keep(self, answer: h11.Response) -> bool:
        request = self._request
        # A body that the server left unread would become the start of the next request, and take its headers along.
        has_body = header(request, b"transfer-encoding") or int(header(request, b"content-length") or 0)
        was_read = request.method in (b"POST", b"PUT", b"PATCH") and answer.status_code < 300
        is_closing = (
            answer.http_version < b"1.1" or b"close" in (header(answer, b"connection") or b"").lower()
        )
        return self._keep and (was_read or not has_body) and not is_closing

"""Passes one HTTP request to a port on a sandbox's loopback."""

from collections.abc import AsyncIterator

import h11
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from sandctl.api.forwarding import dial
from sandctl.api.sandbox import AsyncSandbox
from sandctl.errors import InvalidArgument, ProtocolError

METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_OF_ONE_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"upgrade", b"te", b"trailer", b"expect"}
_OURS = (b"authorization", b"x-api-key", b"x-access-token", b"e2b-", b"host", b"proxy-")


class Relayed(Response):
    """The sandbox sees no key or token."""

    def __init__(self, box: AsyncSandbox, port: int, request: Request, target: bytes) -> None:
        super().__init__()
        if not 0 < port < 2**16:
            raise InvalidArgument("a port is a number from 1 to 65535")
        self._box, self._port, self._request, self._target = box, port, request, target

    async def _asking(self) -> AsyncIterator[h11.Event]:
        request, query = self._request, self._request.scope["query_string"]
        headers = [
            pair
            for pair in request.headers.raw
            if pair[0] not in _OF_ONE_HOP and not pair[0].startswith(_OURS)
        ]
        headers += [(b"host", b"localhost:%d" % self._port), (b"connection", b"close")]
        if "transfer-encoding" in request.headers:
            headers = [
                *(pair for pair in headers if pair[0] != b"content-length"),
                (b"transfer-encoding", b"chunked"),
            ]
        yield h11.Request(
            method=request.method, target=self._target + (b"?" + query if query else b""), headers=headers
        )
        async for chunk in request.stream():
            yield h11.Data(chunk) if chunk else h11.EndOfMessage()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        talk = h11.Connection(h11.CLIENT)
        lease, far = await dial(self._box._router, self._box._key, self._port)
        async with lease:
            try:
                async for asked in self._asking():
                    await far.write(talk.send(asked) or b"")
                while not isinstance(event := talk.next_event(), h11.EndOfMessage):
                    if event is h11.NEED_DATA:
                        talk.receive_data(((await far.read()) or (0, b""))[1])
                    elif isinstance(event, h11.Response):
                        headers = [pair for pair in event.headers if pair[0] not in _OF_ONE_HOP]
                        # So that its page has no say over this origin.
                        headers.append((b"content-security-policy", b"sandbox"))
                        await send(
                            {"type": "http.response.start", "status": event.status_code, "headers": headers}
                        )
                    elif isinstance(event, h11.Data):
                        await send(
                            {"type": "http.response.body", "body": bytes(event.data), "more_body": True}
                        )
                    elif not isinstance(event, h11.InformationalResponse):
                        raise h11.RemoteProtocolError("it ended early")
            except h11.ProtocolError:
                raise ProtocolError(f"what listens on port {self._port} gave no whole HTTP answer") from None
            finally:
                await far.cancel(abandon=True)
        await send({"type": "http.response.body"})

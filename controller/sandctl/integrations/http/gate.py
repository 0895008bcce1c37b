"""What holds for every request: it has a key, its body is bounded, and its work ends with its client or its key."""

import asyncio
import hmac
from collections.abc import Callable, Sequence
from hashlib import sha256

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandctl.integrations.http.problems import problem
from sandctl_policy.api_keys import ApiKey

MOST_JSON = 16 * 1024 * 1024
_PATIENCE, _LOOK_EVERY = 60.0, 0.25


def _key_in(headers: Headers, keys: Sequence[ApiKey]) -> ApiKey | None:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = bearer.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
    # Digests, so that the time taken does not tell a key's length either.
    digest = sha256(given.encode()).digest()
    found = [key for key in keys if hmac.compare_digest(digest, sha256(key.secret.encode()).digest())]
    return found[0] if found else None


class _Exchange:
    """It alone reads from the client, so that it sees the client go while the route is busy."""

    def __init__(self, receive: Receive, send: Send, room: float) -> None:
        self.has_answered = self.has_finished = False
        self._receive, self._send, self._room = receive, send, room
        self._unread = asyncio.Queue[Message](1)
        self._has_whole_body = False

    async def until_gone(self) -> None:
        while (message := await self._receive())["type"] != "http.disconnect":
            await self._unread.put(message)

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout(None if self._has_whole_body else _PATIENCE):
                message = await self._unread.get()
        except TimeoutError:
            raise HTTPException(408, f"no more of the body came for {_PATIENCE:.0f} s") from None
        self._has_whole_body, self._room = (
            not message.get("more_body"),
            self._room - len(message.get("body", b"")),
        )
        if self._room < 0:
            raise HTTPException(
                413, f"a JSON body is at most {MOST_JSON >> 20} MiB; send more than that as a file"
            )
        return message

    async def send(self, message: Message) -> None:
        self.has_answered = True
        self.has_finished = message["type"] == "http.response.body" and not message.get("more_body")
        async with asyncio.timeout(_PATIENCE):
            await self._send(message)


class Gate:
    def __init__(self, app: ASGIApp, keys: Callable[[], Sequence[ApiKey]]) -> None:
        self._app = app
        self._keys = keys

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if scope["path"] == "/healthz":
            await self._app(scope, receive, send)
        elif (key := _key_in(headers, self._keys())) is None:
            await problem(401, "send a key as `Authorization: Bearer` or `X-API-Key`").response()(
                scope, receive, send
            )
        elif "origin" in headers:
            await problem(403, "a web page may not call this API; call it from your server").response()(
                scope, receive, send
            )
        else:
            is_file = scope["method"] == "PUT" and scope["path"].endswith("/files")
            exchange = _Exchange(receive, send, float("inf") if is_file else MOST_JSON)
            if not await self._serve({**scope, "auth": key}, exchange) and not exchange.has_answered:
                await problem(401, "the key was changed or removed").response()(scope, receive, send)

    def _still_holds(self, had: ApiKey) -> bool:
        return any(key.secret == had.secret and key.covers(had) for key in self._keys())

    async def _serve(self, scope: Scope, exchange: _Exchange) -> bool:
        """False where it was cut short."""
        work = asyncio.ensure_future(self._app(scope, exchange.receive, exchange.send))
        gone = asyncio.create_task(exchange.until_gone())
        try:
            while not (work.done() or gone.done()) and self._still_holds(scope["auth"]):
                await asyncio.wait([work, gone], timeout=_LOOK_EVERY, return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            if not exchange.has_finished:
                work.cancel()
            await asyncio.wait([work])
        if not work.cancelled():
            work.result()
        return not work.cancelled()

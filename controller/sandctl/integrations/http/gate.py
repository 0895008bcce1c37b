"""What holds for every request: it has a key, its body is bounded, and its work ends with its client or its key."""

import asyncio
import hmac
from collections.abc import Callable, Sequence
from hashlib import sha256

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from sandctl.integrations.http.e2b import apps
from sandctl.integrations.http.problems import answer
from sandctl_policy.api_keys import ApiKey
from sandctl_policy.errors import SandctlError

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

    def __init__(self, receive: Receive, send: Send, room: float, patience: float | None) -> None:
        self.has_answered = self.has_finished = False
        self._receive, self._send, self._room = receive, send, room
        self._patience = patience
        self._unread = asyncio.Queue[Message](1)
        self._has_whole_body = False

    async def until_gone(self) -> None:
        while (message := await self._receive())["type"] != "http.disconnect":
            await self._unread.put(message)

    async def receive(self) -> Message:
        try:
            async with asyncio.timeout(None if self._has_whole_body else self._patience):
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
    def __init__(self, own: ASGIApp, e2b: apps.E2b, keys: Callable[[], Sequence[ApiKey]]) -> None:
        self._own = own
        self._e2b = e2b
        self._keys = keys

    def _admit(self, request: Request, is_own: bool) -> ASGIApp:
        """It adds the key to the request's scope. A sandbox's token is good for as long as its owner's key."""
        if apps.is_for_a_sandbox(request):
            rental, app = self._e2b.admit(request)
            request.scope["rental"] = rental
            key = next(
                (key for key in self._keys() if key.name == rental.owner and key.reaches(rental.agent)), None
            )
        else:
            key, app = _key_in(request.headers, self._keys()), self._own if is_own else self._e2b.control
        if key is None:
            raise HTTPException(401, "send a key as `Authorization: Bearer` or `X-API-Key`")
        if "origin" in request.headers:
            raise HTTPException(403, "a web page may not call this API; call it from your server")
        request.scope["auth"] = key
        return app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope), scope["path"]
        is_own = (path == "/healthz" or path.startswith("/v1/")) and not apps.is_for_a_sandbox(request)
        if is_own and path == "/healthz":
            await self._own(scope, receive, send)
            return
        is_file = (request.method, path) == ("POST", "/files") or (
            request.method == "PUT" and path.endswith("/files")
        )
        # A command's input is passed on as it comes, and may fall silent for as long as the command runs.
        is_input = path == "/process.Process/StreamInput"
        room = float("inf") if is_file or is_input else MOST_JSON
        exchange = _Exchange(receive, send, room, None if is_input else _PATIENCE)
        try:
            if (
                not await self._serve(self._admit(request, is_own), scope, exchange)
                and not exchange.has_answered
            ):
                raise HTTPException(401, "the key was changed or removed")
        except (HTTPException, SandctlError) as error:
            if exchange.has_answered:
                raise
            await (await (answer if is_own else apps.answer)(request, error))(scope, receive, send)

    def _still_holds(self, had: ApiKey) -> bool:
        return any(key.secret == had.secret and key.covers(had) for key in self._keys())

    async def _serve(self, app: ASGIApp, scope: Scope, exchange: _Exchange) -> bool:
        """False where it was cut short."""
        work = asyncio.ensure_future(app(scope, exchange.receive, exchange.send))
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

"""E2B's three servers, and who may call into a sandbox."""

import base64
import errno
import hmac
import re
import time
from hashlib import sha256

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp

from sandctl.errors import FileError, IsAFolder, NotAFolder, PortUnavailable, SandboxNotFound
from sandctl.integrations.http.e2b import contents, control, folders, interpreter, processes, watches
from sandctl.integrations.http.e2b.connect import code_of
from sandctl.integrations.http.e2b.renting import Renting, gone
from sandctl.integrations.http.e2b.runs import Runs
from sandctl.integrations.http.e2b.visit import Visiting
from sandctl.integrations.http.ports import METHODS, Relayed
from sandctl.integrations.http.problems import ANSWERED, any_problem
from sandctl.integrations.http.v1.shapes import Lenient
from sandctl.store.rentals import Rental

_ENVD, _INTERPRETER = "49983", "49999"
_HOST = re.compile(r"(\d{1,5})-([0-9a-f]{20})\..+")
_ports = APIRouter()


def _addressee(request: Request) -> tuple[str, str] | None:
    """The port and the sandbox, from the SDKs' headers or from the name that `get_host` gives."""
    if wanted := request.headers.get("e2b-sandbox-id"):
        return request.headers.get("e2b-sandbox-port", _ENVD), wanted
    found = _HOST.fullmatch(request.headers.get("host", ""))
    return (found[1], found[2]) if found else None


def _is_signed(request: Request) -> bool:
    return request.scope["path"] == "/files" and "signature" in request.query_params


def is_for_a_sandbox(request: Request) -> bool:
    return bool(_addressee(request)) or _is_signed(request)


@_ports.api_route("/{rest:path}", methods=METHODS)
async def _relay(request: Request, visit: Visiting) -> Response:
    port = (_addressee(request) or ("",))[0]
    return Relayed(
        visit.box, int(port) if re.fullmatch("[0-9]{1,5}", port) else 0, request, request.scope["raw_path"]
    )


async def answer(request: Request, error: Exception) -> Response:
    problem = any_problem(error)
    status, message = problem.status, problem.detail
    if isinstance(error, IsAFolder | NotAFolder):
        status = 400
    if isinstance(error, FileError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        status = 507
    if is_for_a_sandbox(request) and isinstance(error, SandboxNotFound | PortUnavailable):
        status, message = (
            502,
            f"the port is not open: {message}" if isinstance(error, PortUnavailable) else message,
        )
    is_connect = request.scope["path"].startswith(("/process.", "/filesystem."))
    return JSONResponse(
        {"code": code_of(status, error) if is_connect else status, "message": message}, status
    )


class E2b:
    def __init__(self, renting: Renting) -> None:
        self._renting = renting
        self._runs = Runs()
        self._watchers: dict[str, watches.Polled] = {}
        self.control = self._app(control.routes)
        self._ports = self._app(_ports)
        self._services = {
            _ENVD: self._app(processes.routes, folders.routes, watches.routes, contents.routes),
            _INTERPRETER: self._app(interpreter.routes),
        }

    def _app(self, *parts: APIRouter) -> FastAPI:
        app = FastAPI(
            openapi_url=None,
            redirect_slashes=False,
            default_response_class=Lenient,
            exception_handlers=dict.fromkeys(ANSWERED, answer),
        )
        app.state.renting, app.state.runs, app.state.watchers = self._renting, self._runs, self._watchers
        for part in parts:
            app.include_router(part)
        return app

    def keeps_anything(self) -> bool:
        """That a client may come back for."""
        return bool(self._runs) or not all(one.task.done() for one in self._watchers.values())

    def _signer(self, request: Request) -> Rental:
        """A signed URL does not name its sandbox."""
        query = request.query_params
        words = [
            query.get("path", ""),
            "read" if request.method == "GET" else "write",
            query.get("username", ""),
        ]
        until, given = query.get("signature_expiration"), query["signature"].encode()
        for rental in self._renting.all():
            digest = sha256(
                ":".join([*words, self._renting.token(rental.id), *filter(None, [until])]).encode()
            ).digest()
            if hmac.compare_digest(b"v1_" + base64.b64encode(digest).rstrip(b"="), given):
                if until and not (re.fullmatch("[0-9]{1,12}", until) and int(until) >= time.time()):
                    raise HTTPException(401, "signature is already expired")
                return rental
        raise HTTPException(401, "invalid signature")

    def _has_token(self, request: Request, port: str, wanted: str) -> bool:
        """The traffic token runs no code and reads no file. The SDKs send nothing else to manage contexts."""
        tokens = {"x-access-token": self._renting.token(wanted)}
        is_for_contexts = port == _INTERPRETER and request.scope["path"].startswith("/contexts")
        if is_for_contexts or port not in self._services:
            tokens["e2b-traffic-access-token"] = self._renting.traffic_token(wanted)
        return any(
            hmac.compare_digest(request.headers.get(name, "").encode(), token.encode())
            for name, token in tokens.items()
        )

    def admit(self, request: Request) -> tuple[Rental, ASGIApp]:
        if _is_signed(request) and (_addressee(request) or (_ENVD,))[0] == _ENVD:
            port, wanted = _ENVD, self._signer(request).id
        else:
            port, wanted = _addressee(request) or ("", "")
            if not self._has_token(request, port, wanted):
                raise HTTPException(401, "send the sandbox's token as X-Access-Token")
        if (rental := self._renting.find(wanted)) is None or rental.snapshot_of:
            raise gone(wanted)
        return rental, self._services.get(port, self._ports)

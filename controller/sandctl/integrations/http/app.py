"""Puts the routes together, with their document and their errors."""

from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from starlette.exceptions import HTTPException

from sandctl.api.manager import AsyncSandboxManager
from sandctl.integrations.http.problems import MEDIA_TYPE, Problem, problem, problem_of
from sandctl.integrations.http.v1 import commands, files, sandboxes, snapshots
from sandctl_policy.errors import SandctlError

_PROBLEM = {
    "description": "A problem.",
    "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


async def _answer(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = problem(error.status_code, error.detail).response()
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        # Never the value, which may be a secret.
        faults = (
            f"{'.'.join(map(str, fault['loc']))[:100]}: {fault['msg']}" for fault in error.errors()[:10]
        )
        return problem(400, "; ".join(faults), "InvalidArgument").response()
    assert isinstance(error, SandctlError)
    return problem_of(error).response()


def _document(app: FastAPI) -> dict[str, Any]:
    document = get_openapi(title="sandctl", version=version("sandctl"), routes=app.routes)
    document["components"]["schemas"]["Problem"] = Problem.model_json_schema()
    document["components"]["securitySchemes"] = _SCHEMES
    return document | {"security": [{name: []} for name in _SCHEMES]}


def build_app(manager: AsyncSandboxManager) -> FastAPI:
    app = FastAPI(
        openapi_url="/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError, SandctlError), _answer),
    )
    app.state.manager = manager
    app.openapi = cache(partial(_document, app))  # type: ignore[method-assign]
    for part in (sandboxes, commands, files, snapshots):
        app.include_router(part.routes, prefix="/v1", responses={"default": _PROBLEM})

    @app.get("/healthz", include_in_schema=False)
    async def health() -> Response:
        return Response("ok\n", media_type="text/plain")

    return app

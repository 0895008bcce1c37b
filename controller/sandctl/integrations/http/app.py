"""Puts the routes together, with their document and their errors."""

from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi

from sandctl.api.manager import AsyncSandboxManager
from sandctl.integrations.http.problems import ANSWERED, MEDIA_TYPE, Problem, answer
from sandctl.integrations.http.v1 import commands, files, instance, sandboxes, snapshots, streams
from sandctl.integrations.http.v1.shapes import Lenient

_PROBLEM = {
    "description": "A problem.",
    "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "key": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
}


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
        default_response_class=Lenient,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys(ANSWERED, answer),
    )
    app.state.manager, app.state.streams = manager, {}
    app.openapi = cache(partial(_document, app))  # type: ignore[method-assign]
    for part in (sandboxes, commands, streams, files, snapshots, instance):
        app.include_router(part.routes, prefix="/v1", responses={"default": _PROBLEM})

    @app.get("/healthz", include_in_schema=False)
    async def health() -> Response:
        return Response("ok\n", media_type="text/plain")

    return app

"""Errors, as RFC 9457 problems."""

from http import HTTPStatus

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sandctl import errors
from sandctl_policy.errors import InvalidSelection, NotSandboxed, SandctlError

MEDIA_TYPE = "application/problem+json"
_STATUSES: dict[type, int] = {
    **dict.fromkeys((errors.InvalidArgument, InvalidSelection), 400),
    **dict.fromkeys((NotSandboxed, errors.UserRefused, errors.FileDenied), 403),
    **dict.fromkeys(
        (errors.SandboxNotFound, errors.ProcessNotFound, errors.SnapshotNotFound, errors.FileMissing), 404
    ),
    errors.FileTooLarge: 413,
    errors.TooManySandboxes: 429,
    **dict.fromkeys((errors.EngineUnavailable, errors.StateError, errors.ManagerClosed), 503),
}
_OTHERWISE = 409
ANSWERED = (HTTPException, RequestValidationError, SandctlError, OSError)


class Problem(BaseModel):
    title: str
    status: int
    detail: str
    code: str = Field(description="The name of the Python API's error, or else of the status.")

    def response(self) -> Response:
        headers = {"WWW-Authenticate": "Bearer"} if self.status == HTTPStatus.UNAUTHORIZED else None
        return Response(self.model_dump_json(), self.status, headers, MEDIA_TYPE)


def problem(status: int, detail: str, code: str | None = None) -> Problem:
    title = HTTPStatus(status).phrase
    detail = detail.encode(errors="replace").decode()
    return Problem(title=title, status=status, detail=detail, code=code or title.title().replace(" ", ""))


def problem_of(error: SandctlError) -> Problem:
    status = next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), _OTHERWISE)
    return problem(status, str(error), type(error).__name__)


def any_problem(error: Exception) -> Problem:
    """Of one of `ANSWERED`."""
    if isinstance(error, HTTPException):
        return problem(error.status_code, error.detail)
    if isinstance(error, RequestValidationError):
        # Never the value, which may be a secret.
        faults = (
            f"{'.'.join(map(str, fault['loc']))[:100]}: {fault['msg']}" for fault in error.errors()[:10]
        )
        return problem(400, "; ".join(faults), "InvalidArgument")
    if isinstance(error, SandctlError):
        return problem_of(error)
    return problem(503, errors.describe(error))  # as when the host's disk is full


async def answer(request: object, error: Exception) -> Response:
    response = any_problem(error).response()
    response.headers.update(getattr(error, "headers", None) or {})
    return response

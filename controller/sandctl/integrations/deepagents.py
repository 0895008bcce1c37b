"""A sandbox as a backend for deepagents: `create_deep_agent(model, backend=SandctlBackend(box))`."""

# ruff: noqa: E402  (the check must come before the framework's imports)
from sandctl.integrations.extras import require_extra

require_extra("deepagents", "deepagents")

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from sandctl.api.arguments import BashText
from sandctl.api.sandbox import AsyncSandbox, Sandbox, as_blocking
from sandctl.errors import (
    FileDenied,
    FileError,
    FileMissing,
    InvalidArgument,
    IsAFolder,
    NotAFolder,
    WorkInterrupted,
)

__all__ = ["SandctlBackend"]
_CODES = {
    FileMissing: "file_not_found",
    FileDenied: "permission_denied",
    IsAFolder: "is_directory",
    NotAFolder: "invalid_path",
    InvalidArgument: "invalid_path",
}


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise InvalidArgument("deepagents' paths are absolute")
    return path


class SandctlBackend(BaseSandbox):
    """`timeout` applies to commands for which the agent gives none."""

    def __init__(self, box: Sandbox | AsyncSandbox, *, timeout: float | None = 600) -> None:
        self._box = as_blocking(box) if isinstance(box, AsyncSandbox) else box
        self._timeout = timeout

    @property
    def id(self) -> str:
        return self._box.key

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout or None
        try:
            ran = self._box.exec(BashText(command), timeout=seconds)
        except (WorkInterrupted, InvalidArgument) as error:  # the model can act on these
            return ExecuteResponse(str(error))
        notes = [*map(str, ran.limits), *[f"The command was ended after {seconds} s."] * ran.timed_out]
        return ExecuteResponse("\n".join([ran.stdout + ran.stderr, *notes]), ran.exit_code, ran.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = [FileUploadResponse(path) for path, _ in files]
        for response, (path, content) in zip(responses, files, strict=True):
            try:
                self._box.write_file(_absolute(path), content)
            except (FileError, InvalidArgument) as error:
                response.error = _CODES.get(type(error), str(error))
        return responses

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = list(map(FileDownloadResponse, paths))
        for response in responses:
            try:
                response.content = self._box.read_file(_absolute(response.path))
            except (FileError, InvalidArgument) as error:
                response.error = _CODES.get(type(error), str(error))
        return responses

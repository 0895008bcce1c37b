"""The errors that the controller raises. Each one's text says what is wrong and what to do."""

import errno
import json
import os

from sandctl_policy.errors import SandctlError


class EngineError(SandctlError):
    """The container engine refused or failed a request."""


class EngineUnavailable(EngineError):
    """The engine can't be reached, or did not answer in time. A write may still have happened."""


class Refused(EngineError):
    """The engine answered with an error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"the engine refused: {message}")
        self.status = status
        self.message = message

    @staticmethod
    def message_in(content: bytes, status: int) -> str:
        try:
            return str(json.loads(content)["message"]).strip()
        except (ValueError, KeyError, TypeError):
            return content.decode(errors="replace").strip()[:500] or f"status {status}"


class NoRoom(EngineError):
    """The engine has no place for another container."""


class ContainerGone(EngineError):
    """The container no longer exists."""


class ImageError(EngineError):
    """An image could not be pulled or built."""


class StateError(SandctlError):
    """The state folder, or sandctl's records for this user, can't be used."""


class SandboxNotFound(SandctlError):
    """No sandbox has this key."""


class ProcessNotFound(SandctlError):
    """The sandbox has no background process with this id."""


class SnapshotNotFound(SandctlError):
    """The sandbox has no snapshot with this id or name."""


class StorageError(SandctlError):
    """A snapshot, restore, fork, export or import can't be done."""


class UserRefused(SandctlError):
    """The policy does not let a call run as that user, or the sandbox has no such user."""


class SandboxBusy(SandctlError):
    """Running work is in the way."""


class TooManySandboxes(SandctlError):
    """`controller.maxContainers` sandboxes are running, and none can give way."""


class SandboxFailed(SandctlError):
    """The sandbox could not be brought up. `attempts` caps the watcher's tries, until something changes."""

    def __init__(self, message: str, *, attempts: int | None = None) -> None:
        super().__init__(message)
        self.attempts = attempts


class SetupFailed(SandboxFailed):
    """`setupCommand` or `initCommand` failed. `exit_code` is None where it ran out of time."""

    def __init__(self, message: str, exit_code: int | None, output: str) -> None:
        super().__init__(message)
        self.exit_code = exit_code
        self.output = output


class InvalidArgument(SandctlError, ValueError):
    """A call was given something that can't be a command, a path or a limit."""


class ManagerClosed(SandctlError):
    """The manager was closed, or was opened in another process."""


class PortUnavailable(SandctlError):
    """The host's port is taken, or nothing listens on the sandbox's."""


class ToolError(SandctlError):
    """Raise it in a tool to fail the call. Its text goes to the agent; any other error's stays in the log."""


class WorkInterrupted(SandctlError):
    """A command or transfer was cut off. `reason` says why. It is never run again for you."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class OutcomeUnknown(WorkInterrupted):
    """Contact was lost, so the work may or may not have been done."""


class ProtocolError(OutcomeUnknown):
    """The sandbox sent something that the protocol does not allow."""


class FileError(SandctlError, OSError):
    """A file call failed. Each is also the built-in error for its `errno`, such as FileNotFoundError."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}"


class FileMissing(FileError, FileNotFoundError):
    """There is no such file or folder."""


class FileDenied(FileError, PermissionError):
    """The sandbox's user may not do that, or the folder is read-only."""


class FileInTheWay(FileError, FileExistsError):
    """Something else has that name."""


class IsAFolder(FileError, IsADirectoryError):
    """The call needs a file."""


class NotAFolder(FileError, NotADirectoryError):
    """The call needs a folder."""


class FileTooLarge(FileError):
    """It is over the call's limit."""


_FILE_ERRORS = {
    "ENOENT": FileMissing,
    **dict.fromkeys(("EACCES", "EPERM", "EROFS"), FileDenied),
    "EEXIST": FileInTheWay,
    "EISDIR": IsAFolder,
    "ENOTDIR": NotAFolder,
    "EFBIG": FileTooLarge,
}


def file_error(name: str, path: str, detail: str = "") -> FileError:
    """The error for an errno's `name`. The name comes from a sandbox, so it may be unknown."""
    number = next((number for number, known in errno.errorcode.items() if known == name), errno.EIO)
    return _FILE_ERRORS.get(name, FileError)(number, detail or os.strerror(number), path)


def describe(error: Exception) -> str:
    """One message for sandctl's own errors and for the operating system's."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)

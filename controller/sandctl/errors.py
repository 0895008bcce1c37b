"""The errors that the controller raises. Each one's text says what is wrong and what to do."""

from sandctl_policy.errors import SandctlError


class EngineError(SandctlError):
    """The container engine refused or failed a request."""


class EngineUnavailable(EngineError):
    """The engine can't be reached, or did not answer in time. A write may still have happened."""


class ContainerGone(EngineError):
    """The container no longer exists."""


class ImageError(EngineError):
    """An image could not be pulled or built."""


class StateError(SandctlError):
    """The state folder, or sandctl's records for this user, can't be used."""


class SandboxNotFound(SandctlError):
    """No sandbox has this key."""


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


def describe(error: Exception) -> str:
    """One message for sandctl's own errors and for the operating system's."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)

"""Keeps AI-agent sandboxes in the state that one policy file declares.

The names here are the public ones. They load on first use, so that a command imports only what it needs.
"""

TYPE_CHECKING = False  # importing `typing` would take a tenth of a thin command's time

if TYPE_CHECKING:
    from sandctl.api.background import AsyncProcess, Process
    from sandctl.api.browsing import AsyncBrowser, Browser
    from sandctl.api.code_results import CodeError, CodeResult
    from sandctl.api.forwarding import AsyncForward, Forward
    from sandctl.api.manager import AsyncSandboxManager, SandboxManager
    from sandctl.api.output import ExecResult, Output
    from sandctl.api.sandbox import AsyncSandbox, Sandbox
    from sandctl.api.streaming import AsyncStream, Stream
    from sandctl.api.terminals import AsyncTerminal, Terminal
    from sandctl.api.watching import AsyncWatch, Watch
    from sandctl.channel.entries import FileInfo
    from sandctl.channel.limits import LimitHit
    from sandctl.errors import (
        EngineError,
        EngineUnavailable,
        FileDenied,
        FileError,
        FileInTheWay,
        FileMissing,
        FileTooLarge,
        ImageError,
        InvalidArgument,
        IsAFolder,
        ManagerClosed,
        NotAFolder,
        OutcomeUnknown,
        PortUnavailable,
        ProcessNotFound,
        ProtocolError,
        SandboxBusy,
        SandboxFailed,
        SandboxNotFound,
        SetupFailed,
        SnapshotNotFound,
        StateError,
        StorageError,
        ToolError,
        TooManySandboxes,
        UserRefused,
        WorkInterrupted,
    )
    from sandctl.gateway.tools.caller import Caller
    from sandctl.planning.listing import SandboxInfo
    from sandctl.service.usage import Usage
    from sandctl.trees.results import FileChange, Snapshot
    from sandctl_policy.errors import InvalidSelection, NotSandboxed, PolicyError, SandctlError

_HOMES = {
    "api.background": ("AsyncProcess", "Process"),
    "api.browsing": ("AsyncBrowser", "Browser"),
    "api.code_results": ("CodeError", "CodeResult"),
    "api.terminals": ("AsyncTerminal", "Terminal"),
    "api.watching": ("AsyncWatch", "Watch"),
    "api.forwarding": ("AsyncForward", "Forward"),
    "api.manager": ("AsyncSandboxManager", "SandboxManager"),
    "api.output": ("ExecResult", "Output"),
    "api.sandbox": ("AsyncSandbox", "Sandbox"),
    "api.streaming": ("AsyncStream", "Stream"),
    "channel.entries": ("FileInfo",),
    "gateway.tools.caller": ("Caller",),
    "channel.limits": ("LimitHit",),
    "planning.listing": ("SandboxInfo",),
    "service.usage": ("Usage",),
    "trees.results": ("FileChange", "Snapshot"),
}

__all__ = [
    "AsyncBrowser",
    "AsyncForward",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncSandboxManager",
    "AsyncStream",
    "AsyncTerminal",
    "AsyncWatch",
    "Browser",
    "Caller",
    "CodeError",
    "CodeResult",
    "EngineError",
    "EngineUnavailable",
    "ExecResult",
    "FileChange",
    "FileDenied",
    "FileError",
    "FileInTheWay",
    "FileInfo",
    "FileMissing",
    "FileTooLarge",
    "Forward",
    "ImageError",
    "InvalidArgument",
    "InvalidSelection",
    "IsAFolder",
    "LimitHit",
    "ManagerClosed",
    "NotAFolder",
    "NotSandboxed",
    "OutcomeUnknown",
    "Output",
    "PolicyError",
    "PortUnavailable",
    "Process",
    "ProcessNotFound",
    "ProtocolError",
    "Sandbox",
    "SandboxBusy",
    "SandboxFailed",
    "SandboxInfo",
    "SandboxManager",
    "SandboxNotFound",
    "SandctlError",
    "SetupFailed",
    "Snapshot",
    "SnapshotNotFound",
    "StateError",
    "StorageError",
    "Stream",
    "Terminal",
    "TooManySandboxes",
    "ToolError",
    "Usage",
    "UserRefused",
    "Watch",
    "WorkInterrupted",
]


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # hidden, or a type checker would accept any name

    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in ("errors", *__all__):
            errors = {**vars(import_module("sandctl_policy.errors")), **vars(import_module("sandctl.errors"))}
            home = next((home for home, names in _HOMES.items() if name in names), None)
            return getattr(import_module(f"sandctl.{home}"), name) if home else (errors | globals())[name]
        raise AttributeError(f"module 'sandctl' has no attribute {name!r}")

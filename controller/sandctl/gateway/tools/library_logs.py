"""Keeps the MCP library's logs from the user. They describe its internals, and may quote secrets or a sandbox."""

import logging
import threading

# The library's client session logs as plain `client`. httpx2 logs each URL, which may hold a token.
_LIBRARIES = {"mcp", "client", "httpx2", "httpcore2"}
_here = threading.local()


def _is_elsewhere(record: logging.LogRecord) -> bool:
    return not getattr(_here, "silenced", False)


def silence_on_this_thread() -> None:
    """Silences only this thread, since a program that embeds sandctl may use these libraries itself."""
    _here.silenced = True
    # A logger's filter does not apply to its children.
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] in _LIBRARIES:
            logging.getLogger(name).addFilter(_is_elsewhere)

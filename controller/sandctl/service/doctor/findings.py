"""What `sandctl doctor` reports."""

from dataclasses import dataclass
from typing import Literal

from sandctl.errors import describe


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "problem"]
    detail: str
    fix: str = ""


def failed(check: str, error: Exception) -> Finding:
    """Splits an error into a finding. sandctl's own messages are a cause, a semicolon and a fix."""
    detail, _, fix = describe(error).partition("; ")
    return Finding(check, "problem", detail, fix or "correct that, and run `sandctl doctor` again")

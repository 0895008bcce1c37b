"""Sizes and durations, read as people write them and printed in their shortest form."""

import math
import re

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_SIZE = re.compile(_NUMBER + r"\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_SIZE_UNITS = {"t": 1024**4, "g": 1024**3, "m": 1024**2, "k": 1024}
_DURATION_PART = re.compile(_NUMBER + r"\s*([a-z]+)\s*")
_SECONDS = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_LARGEST_SIZE = 2**62
_LONGEST_DURATION = 100 * 365 * 86400


def parse_size(value: str | float) -> int:
    """Bytes. Every unit is a power of 1024, as for Docker."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value.strip())
        if match is None:
            raise ValueError("expected a size such as 512m or 1.5g")
        value = float(match[1]) * _SIZE_UNITS.get((match[2] or "").lower(), 1)
    if not 0 <= value < _LARGEST_SIZE:
        raise ValueError("expected a size such as 512m or 1.5g")
    return int(value)


def format_size(size: int) -> str:
    for unit, factor in _SIZE_UNITS.items():
        if size > 0 and size % factor == 0:
            return f"{size // factor}{unit}"
    return str(size)


def is_bare_number(value: str | float) -> bool:
    return not isinstance(value, str) or re.fullmatch(_NUMBER, value.strip()) is not None


def parse_duration(value: str | float) -> float:
    """Seconds. A bare number is seconds already."""
    seconds = math.nan
    if is_bare_number(value):
        seconds = float(value) if isinstance(value, str) else value
    elif len(text := str(value).strip().lower()) < 100 and not _DURATION_PART.sub("", text):
        parts = _DURATION_PART.findall(text)
        seconds = sum(float(n) * _SECONDS.get(unit, math.nan) for n, unit in parts) if parts else math.nan
    if not 0 <= seconds <= _LONGEST_DURATION:
        raise ValueError("expected a duration such as 30s, 15m or 1h30m")
    return float(seconds)


def format_duration(seconds: float) -> str:
    """Exact, as a policy would spell it."""
    text = ""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        count, seconds = divmod(seconds, size)
        text += f"{count:.0f}{unit}" if count else ""
    return text + (f"{round(seconds, 3):g}s" if seconds or not text else "")


def format_age(seconds: float) -> str:
    """Rounded down to one unit, for tables."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"

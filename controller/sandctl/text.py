"""Text from files, engines and sandboxes, made safe for a terminal."""

import codecs
import math
from collections.abc import Mapping

_LONGEST_CUT = 3


def unfinished_character(data: bytes) -> bytes:
    """The start of a UTF-8 character that `data` ends in, if it does."""
    (decoder := codecs.getincrementaldecoder("utf-8")("replace")).decode(data[-_LONGEST_CUT:])
    return decoder.getstate()[0]


def whole_characters(data: bytes) -> bytes:
    return data.removesuffix(unfinished_character(data))


def printable(text: str) -> str:
    """Control characters and direction overrides are shown as escapes; line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else " " if c == "\t" else ascii(c)[1:-1] for c in text)


def sentence(event: str, fields: Mapping[str, object]) -> str:
    """A report as one line: its details in brackets, and then its cause."""
    details = "; ".join(f"{name}: {value}" for name, value in fields.items() if name != "error")
    return (
        event
        + (f" ({details})" if details else "")
        + (f": {cause}" if (cause := fields.get("error")) else "")
    )


def size_text(count: int) -> str:
    """Roughly, in a policy's units."""
    if count >= 2**30:
        return f"{count / 2**30:.1f}g"
    return f"{count / 2**20:.0f}m" if count >= 2**20 else f"{math.ceil(count / 2**10)}k"

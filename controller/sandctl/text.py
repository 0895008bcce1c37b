"""Text from files, engines and sandboxes, made safe for a terminal."""


def printable(text: str) -> str:
    """Control characters and direction overrides are shown as escapes; line breaks stay."""
    return "".join(c if c.isprintable() or c == "\n" else " " if c == "\t" else ascii(c)[1:-1] for c in text)

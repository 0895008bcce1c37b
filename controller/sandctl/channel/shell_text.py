"""Gets shell text to its shell where it can't be, or should not be, an argument.

Linux takes no argument or variable of 128 KiB. Longer text goes ahead of the command's own input,
and the shell reads exactly that much. So it needs no file, and no room in /tmp.
"""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from secrets import token_hex

_LONGEST_ARGUMENT = 120_000
_SHELLS = {"sh", "bash", "dash", "ash", "ksh", "zsh"}
_TAKES_TEXT = re.compile(r"-[A-Za-z]*c[A-Za-z]*")
_TEXT = "_sandctl_text"
_BASH_OR_SH = 'command -v bash >/dev/null && exec bash -c "$0"; exec /bin/sh -c "$0"'


@dataclass(frozen=True)
class Delivery:
    """`preamble` must be the first input that the command gets."""

    argv: Sequence[str]
    env: dict[str, str] = field(default_factory=dict)
    preamble: bytes = b""


def deliver(argv: Sequence[str], *, has_stdin: bool, prefers_bash: bool) -> Delivery:
    """Decides how the shell text in `argv` reaches its shell.

    With `prefers_bash`, the text is the last argument. It is then kept out of every command line, where `pkill -f`
    would match it.
    """
    at = len(argv) - 1 if prefers_bash else _long_text_at(argv)
    if at is None:
        return Delivery(argv)
    if len(text := argv[at].encode(errors="surrogateescape")) <= _LONGEST_ARGUMENT:
        loader, env, preamble = f'eval "unset {_TEXT}; ${_TEXT}"', {_TEXT: argv[at]}, b""
    else:
        preamble = text + (end := token_hex(8)).encode()
        loader, env = _reader(len(preamble), end, has_stdin), {}
    if prefers_bash:
        return Delivery(["/bin/sh", "-c", _BASH_OR_SH, loader], env, preamble)
    return Delivery([*argv[:at], loader, *argv[at + 1 :]], env, preamble)


def _long_text_at(argv: Sequence[str]) -> int | None:
    for at, word in enumerate(argv[2:], 2):
        if (
            len(word.encode(errors="surrogateescape")) > _LONGEST_ARGUMENT
            and _TAKES_TEXT.fullmatch(argv[at - 1])
            and _SHELLS.intersection(map(posixpath.basename, argv[: at - 1]))
        ):
            return at
    return None


def _reader(size: int, end: str, has_stdin: bool) -> str:
    """Shell code that reads the text from stdin, and runs it only if its `end` mark arrived.

    It is one line, so that the text keeps its line numbers.
    """
    return (
        # Not `head -c`, which in busybox reads ahead.
        f"{_TEXT}=$(command -p dd bs={size} count=1 iflag=fullblock 2>/dev/null) || :; "
        f"case ${_TEXT} in *{end}) ;; *) "
        'echo "sandctl: the command did not arrive whole; one this long needs dd in the image" >&2; exit 126;; esac; '
        + ("" if has_stdin else "exec </dev/null; ")
        + f'eval "unset {_TEXT}; ${{{_TEXT}%{end}}}"'
    )

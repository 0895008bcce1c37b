"""Puts credentials' values into a request's headers, and masks them in the answer. It does no I/O."""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from urllib.parse import quote_from_bytes

Headers = list[tuple[bytes, bytes]]
Masks = Mapping[bytes, bytes]
"""What a sandbox must not see, and what it gets instead."""

_BASIC = re.compile(rb"(?i)(basic +)([a-z0-9+/]+)=*")


def _login_in(text: bytes) -> bytes:
    with suppress(ValueError):
        if found := _BASIC.fullmatch(text):
            return base64.b64decode(found[2] + b"==")
    return b""


def times_in(headers: Headers, stand_in: bytes) -> int:
    return sum(text.count(stand_in) + _login_in(text).count(stand_in) for _, text in headers)


def swapped(headers: Headers, values: Mapping[bytes, bytes]) -> tuple[Headers, dict[bytes, bytes]]:
    """Replaces each stand-in with its value from `values`.

    It also returns masks for the Basic logins that it has made.
    """
    result, masks = [], {}
    for name, text in headers:
        if (real := masked(login := _login_in(text), values)) != login:
            scheme, token = text.split()[0], base64.b64encode(real)
            # Also mask the token without its padding, which a server may drop.
            masks[token.rstrip(b"=")] = text.split()[1].rstrip(b"=")
            masks[token] = text.split()[1]
            result.append((name, scheme + b" " + token))
        else:
            result.append((name, masked(text, values)))
    return result, masks


def uncompressed(headers: Headers) -> Headers:
    """A compressed answer could hide a secret from the masks."""
    return [
        *(pair for pair in headers if pair[0].lower() != b"accept-encoding"),
        (b"Accept-Encoding", b"identity"),
    ]


def spellings(value: bytes) -> Iterator[bytes]:
    """The forms in which a server might repeat the value: in plain text, in JSON and in a URL."""
    in_json = json.dumps(value.decode())[1:-1].encode()
    yield from (value, in_json, in_json.replace(b"/", b"\\/"), quote_from_bytes(value, safe="").encode())


def masked(data: bytes, masks: Masks, *, same_length: bool = False) -> bytes:
    if not (present := [secret for secret in masks if secret in data]):
        return data
    return _any_of(present).sub(lambda found: _mask(found[0], masks, same_length), data)


def _any_of(secrets: Iterable[bytes]) -> re.Pattern[bytes]:
    return re.compile(b"|".join(map(re.escape, sorted(secrets, key=len, reverse=True))))


def _mask(secret: bytes, masks: Masks, same_length: bool) -> bytes:
    return masks[secret][: len(secret)].ljust(len(secret), b"*") if same_length else masks[secret]


class Masker:
    """`masked`, for bytes that come in pieces. It holds back only an end that could be the start of a secret."""

    def __init__(self, masks: Masks, *, same_length: bool = False) -> None:
        self._masks = masks
        self._same_length = same_length
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        data = self._held + data
        cut = self._first_doubt(data, 0)
        if present := [secret for secret in self._masks if secret in data]:
            for found in _any_of(present).finditer(data):
                if found.start() < cut < found.end():
                    cut = self._first_doubt(data, found.end())
        self._held = data[cut:]
        return masked(data[:cut], self._masks, same_length=self._same_length)

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return masked(held, self._masks, same_length=self._same_length)

    def _first_doubt(self, data: bytes, start: int) -> int:
        first = len(data)
        for secret in self._masks:
            at = max(start, len(data) - len(secret) + 1) - 1
            while (at := data.find(secret[:1], at + 1, first)) >= 0:
                if secret.startswith(data[at:]):
                    first = at
        return first

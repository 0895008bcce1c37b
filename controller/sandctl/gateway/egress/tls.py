"""TLS on a wire, towards a real server or towards a sandbox."""

import asyncio
import os
import ssl
from concurrent.futures import Executor
from contextlib import suppress
from functools import lru_cache

import certifi
from anyio import BrokenResourceError, EndOfStream
from anyio.abc import ByteStream
from anyio.streams.tls import TLSStream

from sandctl.gateway.egress.refusal import Refusal
from sandctl.gateway.egress.wires import Wire

_HANDSHAKE_PATIENCE, _FAREWELL_PATIENCE = 30.0, 1.0


class _Carrier(ByteStream):
    """Hides the socket's errors from anyio, which would stop reading after a failed write, and treat a reset as a clean
    end.
    """

    def __init__(self, wire: Wire) -> None:
        self.was_reset = self.is_refusing = False
        self._wire = wire
        self._sending = asyncio.Lock()  # under TLS, a read may write too

    async def receive(self, max_bytes: int = 0) -> bytes:
        try:
            if data := await self._wire.receive():
                return data
        except OSError:
            self.was_reset = True
        raise EndOfStream

    async def send(self, item: bytes) -> None:
        async with self._sending:
            try:
                await self._wire.send(item)
            except OSError:
                self.is_refusing = True

    async def send_eof(self) -> None:
        raise NotImplementedError("TLS has no half-close")

    async def aclose(self) -> None:
        """Does nothing, since whoever opened the socket closes it."""


class SecureWire:
    """A wire under TLS. It raises OSError on failure, as a plain wire does."""

    def __init__(self, stream: TLSStream, carrier: _Carrier) -> None:
        self._carrier = carrier
        self._stream = stream

    @classmethod
    async def over(cls, wire: Wire, context: ssl.SSLContext, server_name: str | None = None) -> "SecureWire":
        """With no `server_name`, this end is the server."""
        try:
            async with asyncio.timeout(_HANDSHAKE_PATIENCE):
                carrier = _Carrier(wire)
                return cls(await TLSStream.wrap(carrier, hostname=server_name, ssl_context=context), carrier)
        except (BrokenResourceError, EndOfStream):
            raise ConnectionResetError from None

    async def receive(self) -> bytes:
        # Many peers hang up without closing TLS first. HTTP's own framing tells whether a message is whole.
        with suppress(BrokenResourceError, EndOfStream):
            return await self._stream.receive()
        if self._carrier.was_reset:
            raise ConnectionResetError
        return b""

    async def send(self, data: bytes) -> None:
        try:
            await self._stream.send(data)
        except (BrokenResourceError, EndOfStream):
            raise ConnectionResetError from None
        if self._carrier.is_refusing:
            raise BrokenPipeError

    async def finish(self) -> None:
        with suppress(BrokenResourceError, EndOfStream, OSError):
            async with asyncio.timeout(_FAREWELL_PATIENCE):
                await self._stream.unwrap()


@lru_cache(maxsize=1)
def _verifying(paths: ssl.DefaultVerifyPaths, changed_at: float) -> ssl.SSLContext:
    # Python's own builds for macOS come with no authorities.
    has_own = paths.cafile or paths.capath or paths.openssl_cafile_env in os.environ
    context = ssl.create_default_context(cafile=None if has_own else certifi.where())
    context.set_alpn_protocols(["http/1.1"])
    return context


def _current_verifying() -> ssl.SSLContext:
    paths = ssl.get_default_verify_paths()
    return _verifying(paths, os.path.getmtime(paths.cafile) if paths.cafile else 0)


async def verified(wire: Wire, host: str, threads: Executor) -> SecureWire:
    try:
        context = await asyncio.get_running_loop().run_in_executor(threads, _current_verifying)
        return await SecureWire.over(wire, context, host)
    except ssl.SSLCertVerificationError as error:
        raise Refusal(
            502,
            f"the certificate of {host} is not trusted ({error.verify_message}), so nothing was sent; "
            "for a private authority, set SSL_CERT_FILE where sandctl runs",
        ) from None
    except OSError as error:
        reason = getattr(error, "reason", None) or type(error).__name__
        raise Refusal(502, f"the TLS handshake with {host} failed ({reason})") from None

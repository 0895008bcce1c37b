"""What a command needs in order to use its sandbox's credentials: the stand-ins, and trust in the proxy."""

import os
import re
from contextlib import aclosing, suppress
from dataclasses import replace

from sandctl.channel.transport import Command, Transport, whole
from sandctl.engine.protocol import STDOUT, Container
from sandctl.errors import FileError, FileMissing, StateError, describe
from sandctl.gateway.credentials.stand_ins import stand_in
from sandctl.gateway.loopback import AUTHORITIES, TRUST_VARIABLES, Loopback
from sandctl.planning import labels
from sandctl.reconcile.context import Context
from sandctl.store.disk import write_bytes
from sandctl.store.grants import storage_named_by
from sandctl_policy.targets import Target

_MOST_BYTES = 8 * 1024 * 1024
_SYSTEMS = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")
_FILES = " ".join([*_SYSTEMS, *(f'"${name}"' for name in TRUST_VARIABLES)])
_TRUSTED_SO_FAR = f'for file in {_FILES}; do [ -f "$file" ] && cat "$file"; done'
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


async def outfit(context: Context, container: Container, target: Target, *, afresh: bool = False) -> Loopback:
    """Prepares a running container to use its credentials.

    With `afresh`, it reads again which certificate authorities the container trusts.
    """
    loopback, folder = Loopback.of(target), labels.socket_folder(container.labels)
    if not target.credentials or folder is None:
        return loopback
    salt, storage = context.state.instance.salt, storage_named_by(os.path.basename(folder))
    env = loopback.env | {one.variable: stand_in(one, salt, storage) for one in target.credentials}
    try:
        await _add_authority(context, container, folder, afresh)
    except (StateError, FileError, OSError) as error:  # as on a full disk; other commands must still run
        context.reporter.warning("the sandbox's credentials can't be used", error=describe(error))
        return replace(loopback, env=env, lacks_trust=True)
    return replace(loopback, env=env | dict.fromkeys(TRUST_VARIABLES, AUTHORITIES))


def command_env(context: Context, container: Container, target: Target) -> dict[str, str]:
    """Returns the variables that `outfit` gives. Call it from any thread but the loop's."""
    return (
        context.core.run(outfit(context, container, target)) if target.credentials else Loopback.of(target)
    ).env


def _own_certificate(context: Context) -> bytes:
    from sandctl.gateway.credentials.authority import authority_of

    return authority_of(context.state.folder).certificate


async def _add_authority(context: Context, container: Container, folder: str, afresh: bool) -> None:
    own, transport = (
        await context.core.blocking(_own_certificate, context),
        await context.connections.to(container.id),
    )
    with suppress(FileMissing):
        async with aclosing(transport.read_file(AUTHORITIES, 0, len(own))) as chunks:
            if await anext(chunks, b"") == own and not afresh:
                return
    bundle = own + await _trusted_so_far(transport)
    if labels.is_tunnelled(container.labels):
        await transport.write_file(AUTHORITIES, whole(bundle), 0o644)
    else:
        path = os.path.join(folder, os.path.basename(AUTHORITIES))
        await context.core.blocking(lambda: write_bytes(path, bundle, durable=False, mode=0o644))


async def _trusted_so_far(transport: Transport) -> bytes:
    """The certificates that the container already trusts.

    They go in our bundle too, since the variables make programs use only that.
    """
    running, said = (
        await transport.run(Command(["sh", "-c", _TRUSTED_SO_FAR], "/", expendable=False)),
        bytearray(),
    )
    try:
        while len(said) < _MOST_BYTES and (chunk := await running.read()):
            said += chunk[1] if chunk[0] == STDOUT else b""
    finally:
        await running.cancel(abandon=True)
    if found := dict.fromkeys(_CERTIFICATE.findall(bytes(said))):
        return b"\n".join([*found, b""])
    import certifi

    return certifi.contents().encode()

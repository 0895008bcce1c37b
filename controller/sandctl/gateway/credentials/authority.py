"""The instance's certificate authority. Only its sandboxes trust it, and none of them sees its key."""

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sandctl.errors import StateError
from sandctl.store.disk import read_json, write_json
from sandctl_policy.egress import address_in

_OWN_LIFE, _HOSTS_LIFE = timedelta(days=30 * 365), timedelta(days=30)
# A virtual machine's clock lags after its host has slept.
_BACKDATED = timedelta(days=7)
_USES = (
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
)
_Key = ec.EllipticCurvePrivateKey


def _named(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _draft(
    key: _Key, subject: x509.Name, issuer: x509.Name, life: timedelta, use: str
) -> x509.CertificateBuilder:
    now, is_authority = datetime.now(UTC), subject == issuer
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _BACKDATED)
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(x509.KeyUsage(**{name: name == use for name in _USES}), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _pem(key: _Key) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def _fresh() -> dict[str, str]:
    key, name = ec.generate_private_key(ec.SECP256R1()), _named(f"sandctl {os.urandom(4).hex()}")
    certificate = _draft(key, name, name, _OWN_LIFE, "key_cert_sign").sign(key, hashes.SHA256())
    return {
        "key": _pem(key).decode(),
        "certificate": certificate.public_bytes(serialization.Encoding.PEM).decode(),
    }


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` reads only files. A pipe serves as one, and needs no room on a disk that may be full."""
    outlet, inlet = os.pipe()
    with open(outlet, "rb"):
        with open(inlet, "wb") as writing:
            writing.write(content)
        yield f"/dev/fd/{outlet}"


class Authority:
    def __init__(self, key: str, certificate: str) -> None:
        self.certificate = certificate.encode()
        self._name = x509.load_pem_x509_certificate(self.certificate).subject
        if not isinstance(loaded := serialization.load_pem_private_key(key.encode(), None), _Key):
            raise ValueError
        self._key = loaded
        self._contexts = lru_cache(maxsize=256)(self._context)

    def context_for(self, host: str) -> ssl.SSLContext:
        """A TLS context that serves this host name and no other."""
        return self._contexts(host, date.today())

    def _context(self, host: str, day: date) -> ssl.SSLContext:
        key, address = ec.generate_private_key(ec.SECP256R1()), address_in(host)
        names = x509.SubjectAlternativeName([x509.IPAddress(address) if address else x509.DNSName(host)])
        certificate = (
            _draft(key, _named(host[:64]), self._name, _HOSTS_LIFE, "digital_signature")
            .add_extension(names, critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), critical=False
            )
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        with (
            _as_file(certificate.public_bytes(serialization.Encoding.PEM)) as chain,
            _as_file(_pem(key)) as own,
        ):
            context.load_cert_chain(chain, own)
        context.set_alpn_protocols(["http/1.1"])
        context.sni_callback = lambda _socket, name, _context: (
            None
            if name is None or name.lower().removesuffix(".") == host
            else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
        )
        return context


_loaded = lru_cache(maxsize=8)(Authority)


def authority_of(state_folder: str) -> Authority:
    """Loads the instance's authority, and makes it on first need."""
    path = os.path.join(state_folder, "authority.json")
    if not os.path.exists(path):
        with suppress(FileExistsError):
            write_json(path, _fresh(), replace=False)
    try:
        stored = read_json(path) or {}
        return _loaded(stored["key"], stored["certificate"])
    except (KeyError, ValueError, TypeError, AttributeError):
        raise StateError(f"{path} is damaged; delete it, and then run `sandctl recreate --all`") from None

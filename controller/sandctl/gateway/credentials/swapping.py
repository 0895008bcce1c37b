"""Decides, for each request on one connection, which values it may carry."""

import asyncio

import h11

from sandctl.gateway.credentials.rewriting import Headers, Masks, spellings, swapped, times_in, uncompressed
from sandctl.gateway.credentials.vault import Unavailable, Vault
from sandctl.gateway.egress.refusal import Refusal
from sandctl.gateway.gate import Gate
from sandctl.gateway.permit import Permit
from sandctl_policy.credentials import Credential
from sandctl_policy.egress import authority

_MOST_STAND_INS = 16
# With these, many servers act on another method, path or host than the request's own.
_OVERRIDES = {
    b"x-http-method-override",
    b"x-http-method",
    b"x-method-override",
    b"x-original-url",
    b"x-rewrite-url",
}
_OTHER_HOSTS = {b"forwarded", b"x-forwarded-host", b"x-forwarded-server", b"x-original-host", b"x-host"}


def _names(headers: Headers) -> set[bytes]:
    return {name.lower().replace(b"_", b"-") for name, _ in headers}


class Swapper:
    def __init__(self, gate: Gate, vault: Vault, host: str, port: int) -> None:
        self._gate, self._vault, self._host, self._port = gate, vault, host, port
        self._named = authority(host, port)
        self._is_unread = False
        self._asked = "", ""
        self._carried: list[Credential] = []
        # They outlast a credential's removal, since the server may yet repeat its value.
        self._masks: dict[bytes, bytes] = {}

    def _granted(self, permit: Permit | None) -> list[Credential]:
        return [
            c for c in (permit.credentials if permit else ()) if c.hosts.allows_name(self._host, self._port)
        ]

    def is_needed(self) -> bool:
        return bool(self._granted(self._gate.permit()))

    def pass_unread(self) -> None:
        self._is_unread = True

    def may_go_on(self, permit: Permit) -> bool:
        """Whether an open stream or WebSocket may continue.

        It still has the access that its request's credentials gave it.
        """
        if self._is_unread:
            return permit.allows_any_request(self._host, self._port)
        still = {(c.name, c.origin) for c in self._granted(permit) if c.allows(*self._asked)}
        return all((credential.name, credential.origin) in still for credential in self._carried)

    async def outgoing(
        self, request: h11.Request, target: str, headers: Headers, *, is_private: bool
    ) -> tuple[Headers, Masks]:
        """The headers to send, and the masks for the answer. Raises Refusal."""
        permit, self._asked = self._gate.permit(), (request.method.decode(), target)
        if permit is None or not permit.allows_name(self._host, self._port):
            raise Refusal(403, f"{self._named} is no longer allowed")
        granted = {
            self._gate.stand_in(credential).encode(): credential for credential in self._granted(permit)
        }
        if not granted and not self._masks:
            return headers, {}
        wanted = {
            stand_in: credential for stand_in, credential in granted.items() if times_in(headers, stand_in)
        }
        if sum(times_in(headers, stand_in) for stand_in in wanted) > _MOST_STAND_INS:
            raise Refusal(400, f"a request may hold a stand-in at most {_MOST_STAND_INS} times")
        if {b"content-length", b"transfer-encoding"} <= {name for name, _ in request.headers}:
            raise Refusal(400, "a request may not have both Content-Length and Transfer-Encoding")
        self._require_allowed(permit, list(granted.values()), list(wanted.values()), headers, is_private)
        self._carried = list(wanted.values())
        try:
            values = {stand_in: await self._value(credential) for stand_in, credential in wanted.items()}
            # A command may have taken a while.
            if any(c.program for c in self._carried) and not (
                (now := self._gate.permit()) and self.may_go_on(now)
            ):
                raise Refusal(403, f"the credential for {self._named} is no longer granted")
        except Refusal:
            self._carried = []
            raise
        for stand_in, credential in granted.items():
            known = await self._known(credential, values.get(stand_in))
            self._masks |= {spelled: stand_in for value in known for spelled in spellings(value)}
        kept = [pair for pair in headers if not (values and _names([pair]) & _OTHER_HOSTS)]
        headers, logins = swapped(kept, values)
        return uncompressed(headers), self._masks | logins

    def _require_allowed(
        self,
        permit: Permit,
        granted: list[Credential],
        wanted: list[Credential],
        headers: Headers,
        is_private: bool,
    ) -> None:
        def fits(credential: Credential) -> bool:
            return credential.allows(*self._asked) and not (credential.rules and _names(headers) & _OVERRIDES)

        unfit = [credential for credential in wanted if not fits(credential)]
        if not (wanted or any(map(fits, granted)) or permit.allows_any_request(self._host, self._port)):
            unfit = granted
        for credential in unfit:
            text = f"{self._described()} is not a plain match for {credential.key}.requests"
            raise Refusal(403, text, credential=credential.name)
        for credential in () if is_private else wanted:
            text = f"the credential {credential.name} is sent only under TLS; use https://"
            raise Refusal(403, text, credential=credential.name)

    async def _value(self, credential: Credential) -> bytes:
        try:
            return await self._vault.value(credential, self._gate.policy, self._gate.waiting)
        except Unavailable as error:
            text = f"the credential {credential.name} is unavailable; on the host, `sandctl events` says why"
            raise Refusal(502, text, credential=credential.name, cause=str(error)) from None

    async def _known(self, credential: Credential, sent: bytes | None) -> tuple[bytes, ...]:
        if sent:
            return sent, *self._vault.given(credential)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(
            self._gate.waiting, self._vault.known, credential, self._gate.policy
        )

    def _described(self) -> str:
        """Describes the request without its query, which may hold a secret of the sandbox's own."""
        return f"{self._asked[0][:20]} {self._named}{self._asked[1].partition('?')[0][:200]}"

    def ended(self, status: int | None, duration: float) -> None:
        for credential in self._carried:
            reason = f"{self._described()}: {status or 'no answer'}"
            self._gate.note("credential", credential.name, "ok" if status else "error", duration, reason)
        self._carried = []

"""One call into a sandbox."""

import base64
import posixpath
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from sandctl.api.sandbox import AsyncSandbox
from sandctl.integrations.http.e2b.control import LIFE, Rents
from sandctl.integrations.http.e2b.renting import HOME, Renting, gone
from sandctl.store.rentals import Rental
from sandctl_policy.paths import SANDBOX_HOME

OWN_USER = "user"


@dataclass(frozen=True)
class Visit:
    """`user` is None for the sandbox's own."""

    renting: Renting
    rental: Rental
    box: AsyncSandbox
    user: str | None

    @property
    def home(self) -> str:
        return "/root" if self.user == "root" else HOME

    @property
    def env(self) -> dict[str, str]:
        # What pip installs must stay where the image's PATH looks.
        own = {"HOME": HOME, "USER": OWN_USER, "PYTHONUSERBASE": f"{SANDBOX_HOME}/.local"}
        return {
            **({} if self.user else own),
            "E2B_SANDBOX": "true",
            "E2B_SANDBOX_ID": self.rental.id,
            **self.rental.env,
        }

    def path(self, given: str) -> str:
        relative = f".{given[1:]}" if given == "~" or given.startswith("~/") else given
        return posixpath.normpath(posixpath.join(self.home, relative))


def _user_of(request: Request) -> str | None:
    named = request.query_params.get("username")
    scheme, _, encoded = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic" and "signature" not in request.query_params:  # a signed URL fixes its user
        named = "unreadable name"  # which is then refused
        with suppress(ValueError):
            named = base64.b64decode(encoded).decode().partition(":")[0]
    return None if named in (OWN_USER, "") else named


async def _visit(request: Request, renting: Rents) -> Visit:
    rental: Rental = request.scope["rental"]
    if rental.is_paused and not rental.resumes_on_use:
        raise gone(rental.id)
    if rental.is_paused:
        await renting.resume(rental, LIFE)
    return Visit(renting, rental, renting.box(rental), _user_of(request))


Visiting = Annotated[Visit, Depends(_visit)]

"""A sandbox's browser: for the host, and for the sandbox itself."""

import re
import socket
from contextlib import suppress

from sandctl.api.calling import AsyncClosing, BlockingClosing
from sandctl.api.files import Files
from sandctl.api.forwarding import AsyncForward, carry, dial
from sandctl.api.routing import Router
from sandctl.errors import FileError, SandboxNotFound
from sandctl.gateway.inside.browser import PASSWORD_FILE
from sandctl_policy.identity import SandboxKey
from sandctl_policy.spec import BrowserSpec


def _settings(router: Router, key: SandboxKey) -> tuple[BrowserSpec, float, bool]:
    target = router.state.applied.current().targets.get(key.browser)
    assert target.spec.browser is not None
    return (
        target.spec.browser,
        target.settings["browser.autoStartTimeoutMs"] / 1000,
        target.settings["browser.autoStart"],
    )


class AsyncBrowser(AsyncClosing):
    """The addresses of a sandbox's browser on the host's loopback. They work until this is closed.

    `novnc_url` is None if the browser has no screen.
    """

    def __init__(self, router: Router, key: SandboxKey) -> None:
        self.cdp_url = ""
        self.novnc_url: str | None = None
        self._core = router.core
        self._router = router
        self._key = key
        self._forwards: list[AsyncForward] = []

    async def _open(self) -> None:
        router, own = self._router, self._key.browser
        spec, patience, _ = _settings(router, self._key)
        await router.open(self._key)
        self.cdp_url = await self._forward(spec.cdp_port, patience)
        lease, far = await dial(router, own, spec.cdp_port, patience)
        async with lease:
            await far.cancel(abandon=True)
        if spec.no_vnc:
            url, password = await self._forward(spec.no_vnc_port, patience), ""
            with suppress(FileError):
                stored = await Files(router, own).read_part(PASSWORD_FILE, 0, 8)
                password = re.sub(r"[^\w-]", "", stored.decode("ascii", "ignore"))
            self.novnc_url = f"{url}/vnc.html#autoconnect=1&resize=scale&password={password}"

    async def _forward(self, port: int, patience: float) -> str:
        self._forwards.append(forward := AsyncForward(self._router, self._key.browser, port, 0, patience))
        await forward._open()
        return forward.url

    async def _close(self) -> None:
        """Closes the forwarded ports. The browser itself keeps running."""
        while self._forwards:
            await self._forwards.pop()._close()


class Browser(BlockingClosing[AsyncBrowser]):
    """The addresses of a sandbox's browser on the host's loopback. They work until this is closed.

    `novnc_url` is None if the browser has no screen.
    """

    def __init__(self, browser: AsyncBrowser) -> None:
        self._stand_for(browser)
        self.cdp_url, self.novnc_url = browser.cdp_url, browser.novnc_url


def open_devtools(router: Router, key: SandboxKey) -> socket.socket:
    """Connects to the browser's DevTools port. It blocks, so do not call it on the core's loop."""
    spec, patience, starts_itself = _settings(router, key)
    record = router.state.records.get(key.browser)
    if not starts_itself and not (record and record.claimed and record.hold is None):
        raise SandboxNotFound(
            "browser.autoStart is false, and the host has not started it; run `sandctl browser`"
        )
    ours, theirs = socket.socketpair()
    try:
        router.core.start(carry(ours, *router.core.run(dial(router, key.browser, spec.cdp_port, patience))))
    except BaseException:
        with ours, theirs:
            raise
    return theirs

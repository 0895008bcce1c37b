"""Pulling and building, with the engine's stream of messages turned into lines of progress."""

import json
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import requests
from docker.auth import encode_header
from docker.utils import parse_repository_tag, tar

from sandctl.engine.docker.client import Client
from sandctl.engine.docker.logins import Logins, build_proxies, logins_for
from sandctl.engine.protocol import Build, Progress
from sandctl.errors import ImageError, Refused
from sandctl_policy.spec import OWN_IMAGE
from sandctl_policy.units import format_duration

_LONGEST_SILENCE = 600.0
_MEGABYTE = 1_000_000
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# As Docker's two image stores and Podman word it.
_NOT_FOR_PLATFORM = re.compile(
    r"specified platform|no match for platform|no matching manifest|no image found in (manifest list|image index)"
)
Messages = Iterable[dict[str, Any]]


def pull(client: Client, name: str, progress: Progress, platform: str | None) -> None:
    repository, tag = parse_repository_tag(name)
    params = {"fromImage": repository, "tag": tag or "latest", "platform": platform}
    with _logged_in([repository], progress) as logins:
        login = next(iter(logins.found.values()), None)
        headers = {"X-Registry-Auth": encode_header(login)} if login else {}
        try:
            with _messages(client, "/images/create", params=params, headers=headers) as messages:
                follow_pull(messages, progress)
        except ImageError as error:
            if not _NOT_FOR_PLATFORM.search(str(error)):
                raise
            raise ImageError(
                f"{error}; set docker.platform to one that it has, such as linux/amd64"
            ) from None


def follow_pull(messages: Messages, progress: Progress) -> None:
    layers: dict[str, tuple[int, int]] = {}
    for message in messages:
        if error := _error_in(message):
            raise ImageError(error)
        layer, detail = message.get("id", ""), message.get("progressDetail") or {}
        if message.get("status") == "Downloading" and detail.get("total"):
            layers[layer] = (detail.get("current", 0), detail["total"])
        elif layer in layers:
            layers[layer] = (layers[layer][1], layers[layer][1])
        done, total = (sum(layer[i] for layer in layers.values()) / _MEGABYTE for i in (0, 1))
        progress(f"{done:.1f} of {total:.1f} MB" if done < total else message.get("status", ""))


def build(client: Client, folder: str, tag: str, progress: Progress, how: Build) -> None:
    # An engine that runs with no bridge gives a build no network but the host's.
    has_bridge = not client.is_podman and any(
        network["Name"] == "bridge" for network in client.get("/networks")
    )
    params = {
        "t": tag,
        "rm": 1,
        "forcerm": 1,
        "networkmode": None if has_bridge else "host",
        "platform": how.platform,
        "nocache": None if how.cache else 1,
        "pull": 1 if how.pull else None,
        "buildargs": json.dumps(build_proxies(client.address) | dict(how.arguments)),
    }
    parents = re.findall(r"^\s*FROM\s+(\S+)", Path(folder, "Dockerfile").read_text("utf-8"), re.MULTILINE)
    with tar(folder) as archive:
        content = archive.read()
    with _logged_in(parents, progress) as logins:
        headers = {"Content-Type": "application/x-tar", "X-Registry-Config": encode_header(logins.found)}
        with _messages(
            client,
            "/build",
            params=params,
            headers=headers,
            data=content,
            timeout=how.timeout or _LONGEST_SILENCE,
        ) as messages:
            _follow_build(messages, progress, how.timeout)


def _follow_build(messages: Messages, progress: Progress, timeout: float | None) -> None:
    """The engine gives a build up once its caller hangs up."""
    last: deque[str] = deque(maxlen=10)
    deadline = time.monotonic() + (timeout or float("inf"))

    def require_time() -> None:
        if timeout and time.monotonic() >= deadline:
            raise ImageError("\n".join([f"it was still running after {format_duration(timeout)}", *last]))

    try:
        for message in messages:
            if error := _error_in(message):
                raise ImageError("\n".join([error, *last]))
            text = _COLOUR.sub("", message.get("stream") or message.get("status") or "")
            for line in filter(str.strip, text.splitlines()):
                last.append(line)
                progress(line)
            require_time()
    except requests.ConnectionError:  # this is how a read timeout arrives
        require_time()
        raise


def _error_in(message: dict[str, Any]) -> str | None:
    """Docker is dropping `error`, which is all that an older Podman sends."""
    detail = message.get("errorDetail") or {}
    error = detail.get("message") or message.get("error") or (json.dumps(detail) if detail else "")
    return error.strip() or None


@contextmanager
def _messages(client: Client, path: str, **options: Any) -> Iterator[Messages]:
    try:
        response = client.request("POST", path, stream=True, **{"timeout": _LONGEST_SILENCE} | options)
        with client.translated(), response:
            yield map(json.loads, filter(None, response.iter_lines(chunk_size=None)))
    except Refused as error:
        raise ImageError(error.message) from None
    except json.JSONDecodeError:
        raise ImageError("the engine's answer broke off") from None


@contextmanager
def _logged_in(images: list[str], progress: Progress) -> Iterator[Logins]:
    """Yields the images' logins. One that can't be read is reported at once, and again if the work then fails."""
    logins = logins_for(images)
    faults = list(dict.fromkeys(logins.faults))
    for fault in faults:
        progress(fault)
    try:
        yield logins
    except ImageError as error:
        raise ImageError("; ".join([str(error), *faults])) from None


@contextmanager
def on_platform(client: Client, name: str, platform: str | None) -> Iterator[None]:
    """Wraps the making of a container, to explain an image that is for another platform.

    The tag is not fetched again, since others may be running the image that it names now.
    """
    if not platform:
        yield
        return
    own = OWN_IMAGE.fullmatch(name)
    command = (
        f"sandctl images build {own[1]} --platform {platform} --tag"
        if own
        else f"docker pull --platform {platform}"
    )
    other = ImageError(
        f"the engine does not hold {name} for docker.platform {platform}; run `{command} {name}`"
    )
    # Podman would run whichever it holds.
    if client.is_podman and client.get(f"/images/{name}/json")["Architecture"] not in platform.split("/"):
        raise other
    try:
        yield
    except Refused as error:
        if _NOT_FOR_PLATFORM.search(error.message) or error.message.startswith("No such image"):
            raise other from None
        raise

"""The routes that take the API key: making, listing, pausing and killing sandboxes."""

import asyncio
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import Field

from sandctl.api.arguments import env_of
from sandctl.errors import InvalidArgument
from sandctl.integrations.http.e2b.renting import Renting, gone
from sandctl.integrations.http.problems import problem_of
from sandctl.integrations.http.v1.shapes import Asked
from sandctl.store.rentals import Rental
from sandctl_policy.errors import SandctlError

routes = APIRouter()
LIFE = 300
# The SDKs choose their features by it.
_ENVD_VERSION = "0.6.4"
_DEFAULT_TEMPLATES = ("base", "code-interpreter-v1")
_MOST_FORKS, _MIB = 100, 1024 * 1024
Seconds = Annotated[int, Field(ge=0, le=2**31)]
Json = dict[str, Any]


async def _renting(request: Request) -> Renting:
    return request.app.state.renting  # type: ignore[no-any-return]


Rents = Annotated[Renting, Depends(_renting)]


async def _owned(request: Request, renting: Rents, sandbox: str) -> Rental:
    return renting.owned(request.auth, sandbox)


Owned = Annotated[Rental, Depends(_owned)]


class Timed(Asked):
    timeout: Seconds = LIFE


class Sized(Timed):
    cpu_count: int | None = None
    memory_mb: int | None = Field(default=None, alias="memoryMB")


class Wanted(Sized):
    template: str = Field(alias="templateID")
    metadata: dict[str, str] = {}
    env_vars: dict[str, str] = {}
    auto_pause: bool = False
    auto_pause_memory: bool = False
    auto_resume: dict[Literal["enabled"], bool] = {}
    secure: bool = True
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: Json | None = None
    paused_retention_seconds: int | None = None
    mcp: Json | None = None
    iam: Json | None = None
    volume_mounts: list[Any] | None = None


class Connecting(Sized):
    memory: bool = False
    auto_pause: bool = False


class Keeping(Asked):
    memory: bool | None = None
    name: str | None = Field(None, max_length=256)
    require_healthy_guest: bool = False


class Forking(Timed):
    count: int = Field(1, ge=1, le=_MOST_FORKS)


def _refuse(*cases: tuple[object, str]) -> None:
    for is_asked, instead in cases:
        if is_asked:
            raise InvalidArgument(instead)


_NO_MEMORY = "sandctl keeps a sandbox's files, and not its memory; leave that option out"
_RETENTION = "the policy decides how long a paused sandbox is kept; change the agent's prune.workspaceDays"
_VOLUMES = "the policy decides the mounts; change the agent's docker.binds"
_SECRETS = "the policy gives a sandbox its keys; change credentials"
_TEMPLATES = "a template is an agent in the policy; build its image with packages or docker.build"
_NETWORK = "the policy decides a sandbox's network; change the agent's egress.allow"


def _refuse_sizes(asked: Sized) -> None:
    _refuse(
        (asked.cpu_count, "the policy decides that; change the agent's docker.cpus"),
        (asked.memory_mb, "the policy decides that; change the agent's docker.memory"),
    )


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _described(renting: Renting, rental: Rental, *, with_token: bool = True) -> Json:
    settings = renting.state.applied.current().targets.get(rental.key).settings
    tokens = {
        "envdAccessToken": renting.token(rental.id),
        "trafficAccessToken": renting.traffic_token(rental.id),
    }
    return {
        "sandboxID": rental.id,
        "templateID": rental.template,
        "alias": rental.template,
        "clientID": "sandctl",
        "envdVersion": _ENVD_VERSION,
        "state": "paused" if rental.is_paused else "running",
        "startedAt": _time(rental.started_at),
        "endAt": _time(rental.ends_at or rental.started_at),
        "expiresAt": None,
        "pausedRetentionSeconds": None,
        "metadata": rental.metadata,
        "cpuCount": -int(-settings["docker.cpus"] // 1),
        "memoryMB": settings["docker.memory"] // _MIB,
        "diskSizeMB": (settings["disk"] or 0) // _MIB,
        "lifecycle": {
            "autoResume": rental.resumes_on_use,
            "onTimeout": "pause" if rental.pauses_at_end else "kill",
        },
        **(tokens if with_token else {}),
    }


def _snapshot_named(renting: Renting, request: Request, wanted: str) -> Rental | None:
    found = renting.of(request.auth, snapshots=True)
    return max(
        (one for one in found if wanted in (one.id, one.name)), key=lambda one: one.started_at, default=None
    )


@routes.post("/sandboxes", status_code=201)
@routes.post("/v2/sandboxes", status_code=201)
async def create(asked: Wanted, request: Request, renting: Rents) -> Json:
    key, policy = request.auth, renting.state.applied.current().policy
    agent = asked.template
    if origin := _snapshot_named(renting, request, asked.template):
        agent = origin.agent
    elif agent in _DEFAULT_TEMPLATES and agent not in policy.agents:
        agent = next(iter(key.agents)) if len(key.agents or ()) == 1 else policy.default_agent.id
    if agent not in policy.agents or not key.reaches(agent):
        known = ", ".join(filter(key.reaches, policy.agents))
        raise HTTPException(
            404, f"template {asked.template[:64]} was not found; a template is an agent's id: {known}"
        )
    settings = policy.agents[agent].settings
    is_online = bool(settings["egress.allow"]) or settings["docker.network"] != "none"
    _refuse_sizes(asked)
    _refuse(
        # Some SDKs send true unasked, so that can only mean what the policy allows.
        (asked.allow_internet_access is False and is_online, _NETWORK),
        (asked.network and asked.network != {"allowPublicTraffic": False}, _NETWORK),
        (
            not asked.secure,
            "every sandbox needs its token, which the SDKs send by themselves; leave out `secure`",
        ),
        (asked.auto_pause_memory, _NO_MEMORY),
        (asked.paused_retention_seconds, _RETENTION),
        (asked.mcp, "the policy gives a sandbox its tools; change mcpServers"),
        (asked.iam, _SECRETS),
        (asked.volume_mounts, _VOLUMES),
    )
    like = Rental(
        "",
        agent,
        key.name,
        asked.template,
        0,
        time.time() + asked.timeout,
        asked.metadata,
        dict(env_of(asked.env_vars)),
        pauses_at_end=asked.auto_pause,
        resumes_on_use=asked.auto_resume.get("enabled", False),
    )
    if once := request.headers.get("idempotency-key"):
        made = await renting.make_once(like, origin, once, asked.model_dump_json())
    else:
        made = await renting.make(like, origin)
    return _described(renting, made)


def _page(
    found: list[Rental], response: Response, after: str | None, limit: int, *, newest_first: bool
) -> list[Rental]:
    """A token is a place in the order, so that none is skipped when an earlier one is killed."""

    def place(rental: Rental) -> str:
        return f"{rental.started_at:020.6f}-{rental.id}"

    rest = [one for one in found if not after or (place(one) < after if newest_first else place(one) > after)]
    rest.sort(key=place, reverse=newest_first)
    if len(rest) > limit:
        response.headers["X-Next-Token"] = place(rest[limit - 1])
    return rest[:limit]


After = Annotated[str | None, Query(alias="nextToken")]
Limit = Annotated[int, Query(ge=1, le=1000)]


@routes.get("/sandboxes")
@routes.get("/v2/sandboxes")
async def list_sandboxes(
    request: Request,
    response: Response,
    renting: Rents,
    metadata: str = "",
    state: str = "running,paused",
    template: str | None = None,
    order: Literal["asc", "desc"] = "desc",
    since: Annotated[datetime | None, Query(alias="startedAfter")] = None,
    after: After = None,
    limit: Limit = 100,
) -> list[Json]:
    wanted = {unquote(name): unquote(value) for name, value in parse_qsl(metadata, keep_blank_values=True)}
    found = [
        one
        for one in renting.of(request.auth)
        if wanted.items() <= one.metadata.items()
        and ("paused" if one.is_paused else "running") in state.split(",")
        and template in (None, one.template)
        and not (since and one.started_at < since.timestamp())
    ]
    page = _page(found, response, after, limit, newest_first=order == "desc")
    return [_described(renting, one, with_token=False) for one in page]


@routes.get("/sandboxes/{sandbox}")
async def get(rental: Owned, renting: Rents) -> Json:
    return _described(renting, rental)


@routes.delete("/sandboxes/{sandbox}", status_code=204)
async def kill(rental: Owned, renting: Rents) -> None:
    await renting.kill(rental)


@routes.post("/sandboxes/{sandbox}/timeout", status_code=204)
async def set_timeout(rental: Owned, asked: Timed, renting: Rents) -> None:
    if rental.is_paused:
        raise gone(rental.id)
    rental.ends_at = time.time() + asked.timeout
    renting.save(rental)


@routes.post("/sandboxes/{sandbox}/connect")
@routes.post("/v2/sandboxes/{sandbox}/connect")
@routes.post("/sandboxes/{sandbox}/resume", status_code=201)
async def connect(rental: Owned, renting: Rents, asked: Connecting | None = None) -> Json:
    _refuse_sizes(asked := asked or Connecting())
    _refuse((asked.memory and rental.is_paused, _NO_MEMORY))
    rental.pauses_at_end |= asked.auto_pause
    await renting.resume(rental, asked.timeout)
    return _described(renting, rental)


@routes.post("/sandboxes/{sandbox}/pause", status_code=204)
async def pause(rental: Owned, renting: Rents, asked: Keeping | None = None) -> None:
    _refuse((asked and asked.memory, _NO_MEMORY))
    if rental.is_paused:
        raise HTTPException(409, "it is paused already")
    if (
        asked
        and asked.require_healthy_guest
        and (await renting.box(rental).exec(["true"], timeout=10)).exit_code
    ):
        raise HTTPException(503, "the sandbox does not answer, so it was left running")
    try:
        await renting.pause(rental)
    except SandctlError as error:
        if problem_of(error).status == 409:  # which the SDKs take to mean that it was paused already
            raise HTTPException(503, f"it takes no more calls, but could not be stopped: {error}") from None
        raise


@routes.post("/sandboxes/{sandbox}/fork", status_code=201)
async def fork(rental: Owned, asked: Forking, renting: Rents) -> list[Json]:
    outcomes: list[Json] = []
    for _ in range(asked.count):
        try:
            made = await renting.make(
                replace(rental, ends_at=time.time() + asked.timeout, made_by=None), rental
            )
            outcomes.append({"sandbox": _described(renting, made)})
        except SandctlError as error:
            outcomes.append({"error": {"code": problem_of(error).status, "message": str(error)}})
    return outcomes


def _as_snapshot(rental: Rental) -> Json:
    return {"snapshotID": rental.id, "names": [rental.name] if rental.name else []}


@routes.post("/sandboxes/{sandbox}/snapshots", status_code=201)
async def snapshot(rental: Owned, asked: Keeping, renting: Rents) -> Json:
    _refuse((asked.memory, _NO_MEMORY))
    like = replace(
        rental, ends_at=None, env={}, metadata={}, snapshot_of=rental.id, name=asked.name, made_by=None
    )
    return _as_snapshot(await renting.make(like, rental))


@routes.get("/snapshots")
async def snapshots(
    request: Request,
    response: Response,
    renting: Rents,
    of: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
    after: After = None,
    limit: Limit = 100,
) -> list[Json]:
    found = [
        one
        for one in renting.of(request.auth, snapshots=True)
        if of in (None, one.snapshot_of) and name in (None, one.name, one.id)
    ]
    return list(map(_as_snapshot, _page(found, response, after, limit, newest_first=True)))


@routes.delete("/templates/{template}", status_code=204)
async def remove_snapshot(template: str, request: Request, renting: Rents) -> None:
    if (found := _snapshot_named(renting, request, template)) is None:
        raise HTTPException(404, "there is no such snapshot")
    await renting.kill(found)


@routes.get("/sandboxes/{sandbox}/metrics")
async def metrics(rental: Owned, renting: Rents, start: int = 0, end: int | None = None) -> list[Json]:
    """Of this moment alone."""
    box, sizes, began = renting.box(rental), _described(renting, rental), time.time()
    if rental.is_paused or start > began or (end is not None and end < int(began)):
        return []
    before = await box.usage()
    await asyncio.sleep(0.1)
    now, taken = await box.usage(), time.time()
    busy = ((now.cpu_seconds or 0) - (before.cpu_seconds or 0)) / (taken - began) / (sizes["cpuCount"] or 1)
    return [
        {
            "timestamp": _time(taken),
            "timestampUnix": int(taken),
            "cpuCount": sizes["cpuCount"],
            "cpuUsedPct": 100 * busy,
            "memUsed": now.memory or 0,
            "memTotal": now.memory_limit or 0,
            "memCache": 0,
            "diskUsed": now.disk or 0,
            "diskTotal": now.disk_limit or 0,
        }
    ]


@routes.put("/sandboxes/{sandbox}/network")
async def change_network(rental: Owned) -> None:
    raise InvalidArgument(_NETWORK)


@routes.put("/sandboxes/{sandbox}/paused-retention")
async def change_retention(rental: Owned) -> None:
    raise InvalidArgument(_RETENTION)


@routes.api_route("/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def anything_else(rest: str) -> None:
    start = rest.split("/")[:2]
    _refuse(
        ("templates" in start, _TEMPLATES), ("volumes" in start, _VOLUMES), ("secrets" in start, _SECRETS)
    )
    raise InvalidArgument("sandctl does not offer this call of E2B's")

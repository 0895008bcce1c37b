"""The routes that take the API key: making, listing, pausing and killing sandboxes."""

import asyncio
import re
import shutil
import time
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from pydantic import Field

from sandctl.api.arguments import env_of
from sandctl.errors import InvalidArgument
from sandctl.integrations.http.e2b import refusals, templates
from sandctl.integrations.http.e2b.refusals import MIB, NO_MEMORY, refuse
from sandctl.integrations.http.e2b.renting import Renting, gone
from sandctl.integrations.http.problems import problem_of
from sandctl.integrations.http.v1.shapes import Asked
from sandctl.store.rentals import Rental
from sandctl_policy.errors import SandctlError
from sandctl_policy.sections import Settings

routes = APIRouter()
LIFE = 300
# The SDKs choose their features by it.
_ENVD_VERSION = "0.6.4"
_MOST_FORKS = 100
_PLACE = re.compile(r"\d{13}\.\d{6}-[0-9a-f]{20}")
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


class Retention(Asked):
    paused_retention_seconds: int | None


def _settings(renting: Renting, rental: Rental) -> Settings:
    """An agent may leave the policy before its sandboxes are killed, and those must still be listed."""
    policy = renting.state.applied.current().policy
    return policy.agents.get(rental.agent, policy.default_agent).settings


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def _described(renting: Renting, rental: Rental, *, with_token: bool = True) -> Json:
    cpus, memory = refusals.sizes_of(settings := _settings(renting, rental))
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
        "cpuCount": cpus,
        "memoryMB": memory,
        "diskSizeMB": (settings["disk"] or 0) // MIB,
        "allowInternetAccess": refusals.is_online(settings),
        "network": {"allowPublicTraffic": False},
        "lifecycle": {
            "autoResume": rental.resumes_on_use,
            "onTimeout": "pause" if rental.pauses_at_end else "kill",
        },
        **(tokens if with_token else {}),
    }


@routes.post("/sandboxes", status_code=201)
@routes.post("/v2/sandboxes", status_code=201)
async def create(asked: Wanted, request: Request, renting: Rents) -> Json:
    agent, origin = templates.resolve(renting, key := request.auth, asked.template)
    settings = renting.state.applied.current().policy.agents[agent].settings
    refusals.require_sizes(settings, asked.cpu_count, asked.memory_mb)
    refusals.require_network(
        settings, {"allow_internet_access": asked.allow_internet_access, **(asked.network or {})}
    )
    refuse(
        (
            not asked.secure,
            "every sandbox needs its token, which the SDKs send by themselves; leave out `secure`",
        ),
        (asked.auto_pause_memory, NO_MEMORY),
        (asked.paused_retention_seconds, refusals.RETENTION),
        (asked.mcp, "the policy gives a sandbox its tools; change mcpServers"),
        (asked.iam, refusals.SECRETS),
        (asked.volume_mounts, refusals.VOLUMES),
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

    refuse((after and not _PLACE.fullmatch(after), "that is no page's token; pass one that a list gave"))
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
    refuse((set(state.split(",")) - {"running", "paused"}, "a state is running or paused"))
    wanted = {unquote(name): unquote(value) for name, value in parse_qsl(metadata, keep_blank_values=True)}
    found = [
        one
        for one in renting.of(request.auth)
        if wanted.items() <= one.metadata.items()
        and ("paused" if one.is_paused else "running") in state.split(",")
        and template in (None, one.template, one.agent)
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
    asked = asked or Connecting()
    refusals.require_sizes(_settings(renting, rental), asked.cpu_count, asked.memory_mb)
    refuse((asked.memory and rental.is_paused, NO_MEMORY))
    rental.pauses_at_end |= asked.auto_pause
    await renting.resume(rental, asked.timeout)
    return _described(renting, rental)


@routes.post("/sandboxes/{sandbox}/pause", status_code=204)
async def pause(rental: Owned, renting: Rents, asked: Keeping | None = None) -> None:
    refuse((asked and asked.memory, NO_MEMORY))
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
    first = None
    for _ in range(asked.count):
        # The rest are copies of the first, so that all have the files of one moment.
        origin = first if first and renting.find(first.id) else rental
        try:
            made = await renting.make(
                replace(rental, ends_at=time.time() + asked.timeout, made_by=None), origin
            )
            first = first or made
            outcomes.append({"sandbox": _described(renting, made)})
        except SandctlError as error:
            outcomes.append({"error": {"code": problem_of(error).status, "message": str(error)}})
    return outcomes


def _as_snapshot(rental: Rental) -> Json:
    name = templates.snapshot_id(rental)
    return {"snapshotID": name, "names": [name] if rental.name else []}


@routes.post("/sandboxes/{sandbox}/snapshots", status_code=201)
async def snapshot(rental: Owned, asked: Keeping, request: Request, renting: Rents) -> Json:
    refuse((asked.memory, NO_MEMORY))
    like = replace(
        rental, ends_at=None, env={}, metadata={}, snapshot_of=rental.id, name=asked.name, made_by=None
    )
    made = await renting.make(like, rental)
    await asyncio.gather(
        *map(renting.kill, templates.snapshots_named(renting, request.auth, templates.snapshot_id(made))[1:])
    )
    return _as_snapshot(made)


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
        if of in (None, one.snapshot_of)
        and name in (None, whole := templates.snapshot_id(one), whole.partition(":")[0])
    ]
    return list(map(_as_snapshot, _page(found, response, after, limit, newest_first=True)))


@routes.get("/templates/aliases/{template:path}")
async def find_template(template: str, request: Request, renting: Rents) -> Json:
    templates.resolve(renting, request.auth, template)
    return {"templateID": template, "public": False}


@routes.delete("/templates/{template:path}", status_code=204)
async def remove_snapshot(template: str, request: Request, renting: Rents) -> None:
    if not (found := templates.snapshots_named(renting, request.auth, template)):
        raise HTTPException(404, "there is no such snapshot")
    await asyncio.gather(*map(renting.kill, found))


@routes.get("/sandboxes/{sandbox}/metrics")
async def metrics(rental: Owned, renting: Rents, start: int = 0, end: int | None = None) -> list[Json]:
    """Of this moment alone."""
    box, sizes, began = renting.box(rental), _described(renting, rental), time.time()
    if rental.is_paused or start > began or (end is not None and end < int(began)):
        return []
    before, since = await box.usage(), time.time()
    await asyncio.sleep(0.1)
    now, taken = await box.usage(), time.time()
    busy = ((now.cpu_seconds or 0) - (before.cpu_seconds or 0)) / (taken - since) / (sizes["cpuCount"] or 1)
    return [
        {
            "timestamp": _time(int(began)),
            "timestampUnix": int(began),
            "cpuCount": sizes["cpuCount"],
            "cpuUsedPct": 100 * busy,
            "memUsed": now.memory or 0,
            "memTotal": now.memory_limit or 0,
            "memCache": 0,
            "diskUsed": now.disk or 0,
            "diskTotal": now.disk_limit or shutil.disk_usage(renting.state.folder).total,
        }
    ]


@routes.put("/sandboxes/{sandbox}/network", status_code=204)
async def change_network(rental: Owned, asked: Json, renting: Rents) -> None:
    refusals.require_network(_settings(renting, rental), asked)


@routes.put("/sandboxes/{sandbox}/paused-retention", status_code=204)
async def change_retention(rental: Owned, asked: Retention, renting: Rents) -> None:
    is_limited = _settings(renting, rental)["prune.workspaceDays"]
    refuse((asked.paused_retention_seconds is not None or is_limited, refusals.RETENTION))


@routes.api_route("/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def anything_else(rest: str) -> None:
    start = rest.split("/")[:2]
    refuse(
        ("templates" in start, refusals.TEMPLATES),
        ("volumes" in start, refusals.VOLUMES),
        ("secrets" in start, refusals.SECRETS),
    )
    raise InvalidArgument("sandctl does not offer this call of E2B's")

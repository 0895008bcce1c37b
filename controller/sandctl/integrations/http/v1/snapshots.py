"""Snapshots and forks. Wherever a snapshot is wanted, its id or its name serves."""

from fastapi import APIRouter, Response

from sandctl.integrations.http.caller import Box, Calling
from sandctl.integrations.http.v1.files import Change
from sandctl.integrations.http.v1.sandboxes import Named, named
from sandctl.integrations.http.v1.shapes import BYTES, RAW, Asked, Told
from sandctl.service.selection import Selection
from sandctl_policy.identity import SandboxKey

routes = APIRouter(prefix="/sandboxes/{sandbox}", tags=["snapshots"])


class Naming(Asked):
    name: str | None = None


class Restoring(Asked):
    paths: list[str] | None = None


class Forking(Asked):
    user: str | None = None
    chat: str | None = None
    session: str | None = None
    snapshot: str | None = None


class Snapshot(Told):
    id: str
    name: str | None
    created_at: float
    size: int


class Snapshots(Told):
    snapshots: list[Snapshot]


class Changes(Told):
    changes: list[Change]


@routes.post("/snapshots", status_code=201)
async def snapshot(box: Box, asked: Naming) -> Snapshot:
    return Snapshot.model_validate(await box.snapshot(asked.name))


@routes.get("/snapshots")
async def snapshots(box: Box) -> Snapshots:
    return Snapshots.model_validate({"snapshots": await box.snapshots()})


@routes.delete("/snapshots/{snapshot}", status_code=204)
async def remove_snapshot(box: Box, snapshot: str) -> None:
    await box.remove_snapshot(snapshot)


@routes.get("/snapshots/{snapshot}/diff")
async def diff(box: Box, snapshot: str, to: str | None = None) -> Changes:
    """With no `to`, against the files as they are."""
    return Changes.model_validate({"changes": await box.diff(snapshot, to)})


@routes.get("/snapshots/{snapshot}/patch", response_class=Response, responses={200: RAW})
async def patch(box: Box, snapshot: str, to: str | None = None) -> Response:
    """The workspace's changes, for `git apply`."""
    return Response(await box.patch(snapshot, to), media_type=BYTES)


@routes.post("/snapshots/{snapshot}/restore")
async def restore(box: Box, snapshot: str, asked: Restoring) -> Snapshot:
    """It answers with a snapshot of what it replaced."""
    return Snapshot.model_validate(await box.restore(snapshot, asked.paths))


@routes.post("/forks", status_code=201)
async def fork(box: Box, asked: Forking, caller: Calling) -> Named:
    caller.agent_for(Selection(SandboxKey(box.key).parts.agent, asked.session, asked.user, asked.chat))
    return named(await box.fork(**dict(asked)))

"""Events, and what an admin's key may do to the whole instance. Answers are those of the commands' `--json`."""

from itertools import islice
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query

from sandctl.api.manager import AsyncSandboxManager
from sandctl.integrations.http.caller import Box, Calling
from sandctl.reconcile.observe import Observer
from sandctl.service import rollouts

routes = APIRouter(tags=["instance"])
Json = dict[str, Any]
_WATCHER_PATIENCE = 10.0


async def _admin(caller: Calling) -> AsyncSandboxManager:
    if not caller.key.admin:
        raise HTTPException(403, f"set controller.api.keys.{caller.key.name}.admin")
    return caller.manager


async def _of_a_file(manager: Annotated[AsyncSandboxManager, Depends(_admin)]) -> AsyncSandboxManager:
    if not manager._controller.source.path:
        raise HTTPException(
            409, "the watcher's policy is no file, so only its own program can plan or reconcile"
        )
    return manager


Admin = Annotated[AsyncSandboxManager, Depends(_admin)]
OfAFile = Annotated[AsyncSandboxManager, Depends(_of_a_file)]


@routes.get("/sandboxes/{sandbox}/events")
async def events(box: Box, last: Annotated[int, Query(ge=1, le=10_000)] = 100) -> Json:
    """As `sandctl events`, oldest first."""

    def found() -> list[Json]:
        stored = box._controller.state.events
        own = (one.to_json() for one in stored.backwards(stored.latest()) if one.sandbox.owner == box.key)
        return list(islice(own, last))[::-1]

    return {"events": await box._core.blocking(found)}


@routes.get("/plan")
async def plan(manager: OfAFile) -> Json:
    return await manager.plan()


@routes.post("/reconcile")
async def reconcile(manager: OfAFile, wait: bool = False) -> Json:
    return await manager.reconcile(wait=wait)


@routes.get("/rollouts")
async def rollout_status(manager: Admin) -> Json:
    def status() -> Json:
        context = manager._controller.context
        observed = Observer(context, probe=False).active(targets := context.state.applied.current().targets)
        return {
            "paused": observed.book.paused,
            "rollouts": rollouts.progress(targets, observed, context.clock.now()),
        }

    return await manager._core.blocking(status)


@routes.post("/rollouts/pause", status_code=204)
async def pause(manager: Admin) -> None:
    await manager._core.blocking(rollouts.pause, manager._controller.context)


@routes.post("/rollouts/resume", status_code=204)
async def resume(manager: Admin) -> None:
    await manager._core.blocking(rollouts.resume, manager._controller.context)
    await manager._controller.leadership.ask_watcher({"op": "look"}, _WATCHER_PATIENCE)


@routes.post("/rollouts/undo", status_code=204)
async def undo(manager: Admin, to: Annotated[int | None, Query(ge=1)] = None) -> None:
    context = manager._controller.context
    await manager._core.blocking(lambda: rollouts.undo(context, rollouts.prepare_undo(context, to)))
    await manager._controller.leadership.ask_watcher({"op": "reload"}, _WATCHER_PATIENCE)

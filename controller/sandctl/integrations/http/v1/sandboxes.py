"""Getting, listing, stopping and removing sandboxes."""

from fastapi import APIRouter, Request, Response

from sandctl.api.sandbox import AsyncSandbox
from sandctl.integrations.http.caller import Box, Calling, id_of
from sandctl.integrations.http.ports import METHODS, Relayed
from sandctl.integrations.http.v1.shapes import Asked, Told
from sandctl.service.selection import Selection

routes = APIRouter(prefix="/sandboxes", tags=["sandboxes"])


class Wanted(Asked):
    """A user and a chat, or a session. With neither, the agent's main session."""

    user: str | None = None
    chat: str | None = None
    agent: str | None = None
    session: str | None = None


class Named(Told):
    id: str
    key: str


class Described(Named):
    agent: str | None
    user: str | None
    chat: str | None
    state: str
    reason: str
    running: bool
    busy: bool
    image: str
    created_at: float | None
    last_used_at: float | None


class Sandboxes(Told):
    sandboxes: list[Described]


class Done(Told):
    """`done` is false where it first waits for running work."""

    done: bool


class Used(Told):
    disk: int | None
    disk_limit: int | None
    snapshots: int
    snapshots_size: int
    memory: int | None
    memory_limit: int | None
    cpu_seconds: float | None
    processes: int | None


def named(box: AsyncSandbox) -> Named:
    return Named(id=id_of(box.key), key=box.key)


@routes.post("")
async def get_or_create(wanted: Wanted, caller: Calling) -> Named:
    """It is running on return."""
    agent = caller.agent_for(Selection(wanted.agent, wanted.session, wanted.user, wanted.chat))
    user, chat = (... if part is None else part for part in (wanted.user, wanted.chat))
    return named(await caller.manager.get_or_create(user, chat, agent=agent, session=wanted.session))


@routes.get("")
async def list_sandboxes(
    caller: Calling, user: str | None = None, chat: str | None = None, agent: str | None = None
) -> Sandboxes:
    found = [info for info in await caller.manager.list(user, chat, agent=agent) if caller.reaches(info.key)]
    fields = Described.model_fields.keys() - {"id"}
    return Sandboxes(
        sandboxes=[
            Described(id=id_of(info.key), **{name: getattr(info, name) for name in fields}) for info in found
        ]
    )


@routes.get("/{sandbox}")
async def get(box: Box) -> Named:
    """It starts nothing."""
    return named(box)


@routes.delete("/{sandbox}")
async def remove(box: Box, purge: bool = False, now: bool = False) -> Done:
    """Its files stay, unless `purge`. `now` ends running work."""
    return Done(done=await box.remove(purge=purge, now=now))


@routes.post("/{sandbox}/start", status_code=204)
async def start(box: Box) -> None:
    await box.start()


@routes.post("/{sandbox}/stop")
async def stop(box: Box, now: bool = False) -> Done:
    """Until its next use."""
    return Done(done=await box.stop(now=now))


@routes.get("/{sandbox}/usage")
async def usage(box: Box) -> Used:
    return Used.model_validate(await box.usage())


@routes.api_route("/{sandbox}/ports/{port}/{rest:path}", methods=METHODS, include_in_schema=False)
async def relay(box: Box, port: int, request: Request) -> Response:
    """What answers is the sandbox's own server, so the document can't describe it."""
    return Relayed(box, port, request, b"/" + request.scope["raw_path"].split(b"/", 6)[-1])

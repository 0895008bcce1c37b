"""A container for one short job of sandctl's own, such as deleting files that the caller is not allowed to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from sandctl.engine.capture import capture
from sandctl.engine.protocol import Container, Request
from sandctl.errors import EngineError, SandboxFailed, StateError
from sandctl.planning import labels
from sandctl.reconcile import probe
from sandctl.reconcile.context import Context
from sandctl.reconcile.starting import await_start
from sandctl_policy.identity import SandboxKey, container_name
from sandctl_policy.load import load_policy
from sandctl_policy.spec import ContainerSpec, Limits, Mount
from sandctl_policy.targets import Targets

STORAGE = "/storage"
_PATIENCE = 1800.0
_EMPTY = 'cd "$0" && rm -rf -- * .[!.]* ..?*'
# The folders themselves stay the caller's, who must be able to set their mode.
_GIVE = 'cd "$0" && chown -hR "$1" home workspace; chown -h "$2" home workspace; :'


def bare_spec(image: str) -> ContainerSpec:
    """A spec with the hardened defaults. It has no limits, since an engine might not support them."""
    policy = load_policy({}, {})
    spec = Targets(policy).of_agent(policy.default_agent).spec
    return replace(spec, image=image, workdir="/", tmpfs=(), limits=Limits(0, 0, 0, 0))


@contextmanager
def errand(
    context: Context,
    key: SandboxKey,
    spec: ContainerSpec,
    mounts: Sequence[Mount],
    *,
    mapped: bool = False,
    tick: Callable[[], None] = lambda: None,
) -> Iterator[Container]:
    """Yields a started, short-lived container.

    The caller must hold the sandbox's lock. The container stays pending, so the next sync discards one that a crash has
    left.
    """
    state, engine = context.state, context.engine
    storage_id = state.storage_id(key)
    marks = labels.labels_for(state.instance, storage_id, key, spec.image, {}, [])
    folders = [mount for mount in mounts if not mount.in_volume]
    volume = None if folders == list(mounts) else storage_id
    with probe.naming_unshared(folders):
        container = engine.create(
            Request(container_name(spec.prefix, storage_id), marks, spec, mounts, volume, mapped)
        )
    try:
        with probe.naming_unshared(folders):
            engine.start(container)
        if engine.capabilities().queues:
            await_start(context, key, container, lambda _: tick())
        yield container
    finally:
        with suppress(EngineError):
            engine.remove(container.id)


def empty_storage(context: Context, key: SandboxKey, storage: str) -> None:
    """Empties the storage from a container, using any of the policy's images. Does nothing if the engine has none."""
    targets = context.state.applied.current().targets
    images = (targets.of_agent(agent).spec.image for agent in targets.policy.agents.values())
    if image := next(filter(context.engine.image_id, dict.fromkeys(images)), None):
        _in_folder(context, key, image, storage, _EMPTY)


def give_storage(context: Context, key: SandboxKey, image: str, storage: str, user: str, caller: str) -> None:
    """Gives the storage's files to `user`. Both `user` and `caller` are ids as a container sees them."""
    _in_folder(context, key, image, storage, _GIVE, user, caller)


def give_volumes(context: Context, key: SandboxKey, image: str, user: str) -> None:
    mounts = [Mount(name, f"{STORAGE}/{name}", True) for name in ("home", "workspace")]
    if not _as_root(
        context, key, image, mounts, 'chown -hR "$@"', user, *(f"{one.target}/" for one in mounts)
    ):
        raise SandboxFailed(
            f"can't give its volumes to user {user}; the image needs chown, and to know that user"
        )


def _in_folder(
    context: Context, key: SandboxKey, image: str, storage: str, script: str, *arguments: str
) -> None:
    mount = Mount(storage, STORAGE, True, "z" * context.engine.capabilities().selinux)
    if not _as_root(context, key, image, [mount], script, *arguments):
        raise StateError(
            f"can't change the files in {storage}, even through the engine; do it by hand, as root"
        )


def _as_root(
    context: Context, key: SandboxKey, image: str, mounts: Sequence[Mount], script: str, *arguments: str
) -> bool:
    """Runs the script as root in a container that has only `mounts`, so a link that the sandbox made leads nowhere."""
    with errand(context, key, replace(bare_spec(image), user="0:0", cap_drop=()), mounts) as container:
        argv = ["/bin/sh", "-c", script, STORAGE, *arguments]
        return capture(context.engine, container.id, argv, _PATIENCE).exit_code == 0

"""Whether a new container can run a command, and sees our files where it should.

An engine on another machine, or outside the container that sandctl runs in, mounts its own folder of that name.
"""

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from secrets import token_hex

from sandctl.engine.capture import Captured, capture
from sandctl.engine.protocol import Engine
from sandctl.errors import EngineError, SandboxFailed
from sandctl.ids import ContainerId
from sandctl.store.disk import remove_file
from sandctl_policy.spec import SOCKETS, Mount

PATIENCE = 30.0
PATHS_DIFFER = (
    "The engine must see the same files at the same paths as sandctl. Where it runs in a virtual machine, add that "
    "folder to its file sharing, or use one that is shared: controller.stateDir moves sandctl's own. "
    "Where sandctl runs in a container, mount these folders into it at the same paths."
)
_SAMPLES = 5
# A folder that the user can't enter tells nothing either way.
_SCRIPT = (
    'n=0; for p; do [ -e "$p" ] || [ -L "$p" ] || [ ! -x "${p%/*}" ] || echo "absent $n"; n=$((n + 1)); done'
)


@contextmanager
def naming_unshared(mounts: Sequence[Mount]) -> Iterator[None]:
    """Adds advice to an engine's complaint about a mount's source that does exist here."""
    try:
        yield
    except EngineError as error:
        if any(mount.source in str(error) and os.path.exists(mount.source) for mount in mounts):
            raise SandboxFailed(f"{error}. {PATHS_DIFFER}") from None
        raise


def probe(engine: Engine, container_id: ContainerId, mounts: Sequence[Mount]) -> Captured:
    """Raises SandboxFailed if the container sees other files in a mounted folder than we do."""
    with ExitStack() as stack:
        expected = [(mount, name) for mount in mounts for name in _evidence(mount, stack)]
        paths = [posixpath.join(mount.target, name) for mount, name in expected]
        result = capture(engine, container_id, ["/bin/sh", "-c", _SCRIPT, "sh", *paths], PATIENCE)
        for number, (mount, name) in enumerate(expected):
            # It may have been deleted meanwhile, by work that is running.
            if f"absent {number}" in result.output.splitlines() and os.path.lexists(
                os.path.join(mount.source, name)
            ):
                raise SandboxFailed(
                    f"the engine's {mount.source} is not the one here: it lacks {name}. {PATHS_DIFFER}",
                    attempts=1,
                )
    return result


def _evidence(mount: Mount, stack: ExitStack) -> Iterator[str]:
    with suppress(OSError), os.scandir(mount.source) as entries:
        # Sockets come and go with whoever serves them.
        usable = (
            e.name
            for e in entries
            if e.name.isprintable() and not (mount.target == SOCKETS and e.name.endswith(".sock"))
        )
        if names := list(
            islice((name for name in usable if not name.startswith((".sandctl-", ".new-"))), _SAMPLES)
        ):
            yield from names
        elif mount.writable:
            os.close(
                os.open(
                    marker := os.path.join(mount.source, f".sandctl-{token_hex(8)}"),
                    os.O_CREAT | os.O_EXCL,
                    0o644,
                )
            )
            stack.callback(remove_file, marker)
            yield os.path.basename(marker)

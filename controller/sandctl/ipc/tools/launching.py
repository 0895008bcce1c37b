"""How a program from the policy is started, so that nothing a sandbox can write decides what runs."""

import os
from dataclasses import dataclass

from sandctl.errors import ToolError
from sandctl.ledger.disk import private_folder, write_bytes
from sandctl.ledger.state import State
from sandctl_policy.policy import Policy
from sandctl_policy.programs import Program
from sandctl_policy.trust import Approvals, content_digest

_INHERITED = ("HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "USER")


@dataclass(frozen=True)
class Launch:
    argv: list[str]
    env: dict[str, str]
    cwd: str


def prepare(program: Program, policy: Policy, state: State) -> Launch:
    approvals = state.registry.read().approvals
    # Interpreters and build tools take code from their working folder.
    moved = not program.placed and approvals.exposure(program.folder) is not None
    argv = [_argument(program, index, policy, state, approvals, moved) for index in range(len(program.argv))]
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    path = os.pathsep.join(f for f in folders if os.path.isabs(f) and approvals.exposure(f) is None)
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
        "PATH": path,
        **program.env,
    }
    return Launch(
        argv,
        env,
        private_folder(os.path.join(state.folder, "programs", "empty")) if moved else program.folder,
    )


def _argument(
    program: Program, index: int, policy: Policy, state: State, approvals: Approvals, moved: bool
) -> str:
    word, path = program.argv[index], program.path_of(index)
    if path is None:
        return word
    if approvals.exposure(path) and (content := policy.files.get(path)) is not None:
        # A copy of what was approved, since the file could change between any check and its use.
        folder = private_folder(os.path.join(state.folder, "programs", str(content_digest(content))))
        if not os.path.exists(copy := os.path.join(folder, os.path.basename(path))):
            write_bytes(copy, content, mode=0o700)
        return copy
    if approvals.exposure(path) and (index == 0 or (path in policy.scripts and os.path.lexists(path))):
        raise ToolError(
            f"{os.path.basename(path)} is in a folder that a sandbox can write, and is not approved; on the host, "
            "run `sandctl trust`, or move it out of there if it is over 1 MiB"
        )
    return path if index == 0 or word.startswith("~/") or (moved and word.startswith(("./", "../"))) else word

"""How a program from the policy is started, so that nothing a sandbox can write decides what runs."""

import os
import re
from dataclasses import dataclass
from itertools import chain

from sandctl.errors import ToolError
from sandctl.store.disk import private_folder, write_bytes
from sandctl.store.state import State
from sandctl_policy.policy import Policy
from sandctl_policy.programs import OPT_OUT, Program
from sandctl_policy.trust import Approvals, content_digest

_INHERITED = ("HOME", "LANG", "LC_ALL", "TZ", "TMPDIR", "USER")


@dataclass(frozen=True)
class Launch:
    """How to start a program.

    `moved` means that it runs in an empty folder, because a sandbox can write its usual one.
    """

    argv: list[str]
    env: dict[str, str]
    cwd: str
    moved: bool


def prepare(program: Program, policy: Policy, state: State) -> Launch:
    approvals, argv = state.registry.read().approvals, list(program.argv)
    for index, path in program.files():
        argv[index] = _approved_copy(path, policy, state) if approvals.exposure(path) else path
    moved = False
    if not program.uses_sandbox_files:
        # Interpreters and build tools take code from their working folder, and from paths inside their arguments.
        named = [path for text in (*argv, *program.env.values()) for path in _paths_in(text, approvals)]
        for path in (*named, *([program.folder] if program.placed else [])):
            if approvals.exposure(path):
                raise _refusal(path)
        moved = approvals.exposure(program.folder) is not None
    folders = os.environ.get("PATH", os.defpath).split(os.pathsep)
    search = os.pathsep.join(f for f in folders if os.path.isabs(f) and approvals.exposure(f) is None)
    env = {name: os.environ[name] for name in _INHERITED if name in os.environ} | {
        "PATH": search,
        **program.env,
    }
    return Launch(
        argv,
        env,
        private_folder(os.path.join(state.folder, "programs", "empty")) if moved else program.folder,
        moved,
    )


def _paths_in(text: str, approvals: Approvals) -> list[str]:
    spelled = map(os.path.expanduser, re.findall(r"(?<![\w./])~?/[^\s'\";|&<>=:,()]*", text))
    # A folder's name may hold a space, and its file system may ignore case.
    whole = (re.findall(f"(?i)({re.escape(folder)})/", f"{text}/") for folder in approvals.writable)
    return [*spelled, *chain.from_iterable(whole)]


def _approved_copy(path: str, policy: Policy, state: State) -> str:
    """Returns a copy of the approved content, since the file itself could change between any check and its use."""
    if (content := policy.files.get(path)) is None:
        raise _refusal(path)
    folder = private_folder(os.path.join(state.folder, "programs", str(content_digest(content))))
    if not os.path.exists(copy := os.path.join(folder, os.path.basename(path))):
        write_bytes(copy, content, mode=0o700)
    return copy


def _refusal(path: str) -> ToolError:
    return ToolError(
        f"a sandbox can write {os.path.basename(path)}, and it is not an approved file; on the host, run `sandctl trust` "
        f"for a script of up to 1 MiB, move it elsewhere, or if it holds only data, set {OPT_OUT}"
    )

"""What a folder needs for a sandbox to work on it: what to mount, and what to keep the sandbox from writing."""

import os
import stat
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field

from sandctl_policy.nesting import place_in
from sandctl_policy.paths import config_folders, host_beneath, host_within, same_place
from sandctl_policy.repositories import Layout, Repository
from sandctl_policy.spec import Mount

WORKDIR = "/workspace"
_HOMES = ("/home", "/Users", "/var/home")
_SHARED = (
    *_HOMES,
    "/mnt",
    "/media",
    "/opt",
    "/srv",
    "/usr",
    "/usr/local",
    "/var/lib",
    "/Volumes",
    "/Applications",
)
_PROGRAMS = ("/bin", "/sbin", "/lib", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/local/bin", "/usr/local/lib")
_PERSONAL = ("Desktop", "Documents", "Downloads", "Library", "bin")
_GIT_PATIENCE = 10


@dataclass(frozen=True)
class Project:
    """`binds` are what git needs from elsewhere.

    `guards` are read-only mounts over the files that git on the host runs.
    """

    folder: str
    workdir: str = WORKDIR
    binds: list[Mount] = field(default_factory=list)
    guards: list[Mount] = field(default_factory=list)
    unguarded: list[str] = field(default_factory=list)
    """Links that git on the host follows. No mount can hold a link in place."""


def why_no_project(folder: str) -> str | None:
    """Returns why the folder should not be mounted unasked, if it holds more than one project."""
    real, home = os.path.realpath(folder), os.path.realpath(os.path.expanduser("~"))
    if real == "/":
        return "it is the root folder"
    if host_within(home, real):
        return "it is your home folder" if same_place(home, real) else "it holds your home folder"
    if real == "/root" or any(same_place(os.path.dirname(real), homes) for homes in _HOMES):
        return "it is a home folder"
    if os.path.lexists(os.path.join(real, ".git")):
        return None
    common = [*_SHARED, *config_folders(), *(os.path.join(home, name) for name in _PERSONAL)]
    if (
        os.stat(real).st_mode & stat.S_ISVTX
        or any(same_place(real, os.path.realpath(path)) for path in common)
        or any(host_within(real, path) for path in _PROGRAMS)
        or (real.startswith(f"{home}/.") and Repository.around(real) is None)
    ):
        return "it holds more than a project"
    return None


def survey(folder: str, *, beyond: bool = True) -> Project:
    """Without `beyond`, nothing outside the folder is mounted, whatever git needs."""
    workspace = Mount(os.path.realpath(folder), WORKDIR, True)
    layout = Layout.of(workspace)
    if layout is None or layout.repository.is_redirected:
        return Project(workspace.source)
    workdir, binds = (layout.workdir, layout.binds) if beyond else (WORKDIR, [])
    writable = [Mount(workspace.source, workdir, True), *(bind for bind in binds if bind.writable)]
    guards: list[Mount] = []
    links = []
    for path in sorted({*_run_by_git(layout.repository)}):
        outer = next((mount for mount in writable if host_beneath(path, mount.source)), None)
        if outer is None or not os.path.exists(path) or any(host_within(path, g.source) for g in guards):
            continue
        if os.path.realpath(path) != path:
            links.append(path)
        else:
            guards.append(Mount(path, place_in(outer, path), False))
    return Project(workspace.source, workdir, [b for b in binds if b not in guards], guards, links)


def _run_by_git(top: Repository) -> Iterator[str]:
    """Yields the paths that decide which commands git runs. For a link, it also yields the link's target."""
    for repository in (top, *top.submodules()):
        common, entry = repository.common, f"{repository.top}/.git"
        hooks = f"{common}/hooks"
        if not os.path.lexists(hooks) and os.access(common, os.W_OK):
            os.mkdir(hooks)  # otherwise the sandbox could create it, with hooks of its own
        paths = [hooks, f"{common}/config", f"{common}/config.worktree"]
        paths += [] if os.path.isdir(entry) and not os.path.islink(entry) else [entry]
        for name, value in _git_config(repository.top, r"^(core\.hookspath|include(if\..*)?\.path)$"):
            base = repository.top if name == "core.hookspath" else common
            path = os.path.normpath(os.path.join(base, os.path.expanduser(value)))
            # husky's own hooks, in `_`, run the project's in the folder above.
            paths.append(path.removesuffix("/_"))
        for path in paths:
            yield path
            if path != entry:
                yield os.path.realpath(path)
                yield from _linked_from(path)


def _linked_from(folder: str) -> list[str]:
    try:
        return [os.path.realpath(entry) for entry in os.scandir(folder) if entry.is_symlink()]
    except OSError:
        return []


def git_identity(folder: str) -> dict[str, str]:
    """The variables that give git, anywhere, the name and address that it would use in `folder`."""
    configured = dict(_git_config(folder, r"^(user|author|committer)\.(name|email)$"))
    found = {}
    for role in ("author", "committer"):
        for part in ("name", "email"):
            variable = f"GIT_{role}_{part}".upper()
            value = (
                os.environ.get(variable) or configured.get(f"{role}.{part}") or configured.get(f"user.{part}")
            )
            if value := value or (os.environ.get("EMAIL") if part == "email" else None):
                found[variable] = value
    return {variable: value for variable, value in found.items() if value.isprintable()}


def _git_config(folder: str, pattern: str) -> list[tuple[str, str]]:
    """Reading the config runs nothing that it names. Empty where there is no git."""
    command = ["git", "-C", folder, "-c", "safe.directory=*", "config", "--null", "--get-regexp", pattern]
    try:
        ran = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_PATIENCE, check=False
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    entries = (entry.partition("\n") for entry in os.fsdecode(ran.stdout).split("\0"))
    return [(name, value) for name, _, value in entries if value]

"""Tells which of a sandbox's limits some work ran into, and which key lifts it.

The kernel counts kills for memory and refused forks. Every other limit shows only in what a program
says, so those are recognised by the system's own words, and only where the limit is in force.
"""

import re
import signal
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

from sandctl_policy.paths import within
from sandctl_policy.spec import AGENT_WORKSPACE, HOME, ROOT_USERS, SOCKETS, ContainerSpec, Mount
from sandctl_policy.units import format_size

KILLED = 128 + signal.SIGKILL
_LONGEST_LINE = 1000
_MOST_LINES = 20
_SHARED_MEMORY = "/dev/shm"
_KERNELS_OWN = ("/proc", "/sys", "/dev", SOCKETS)
_PATH = re.compile(r"""(?<![^\s'"`‘(=])/[^\s'"`’:,)]+""")  # noqa: RUF001
_RELATIVE = r"""(?<![^\s'"`‘(=])(?:\.\.?/){0,20}(?:%s)[/'"`’:,)]"""  # noqa: RUF001
_PROGRAM = re.compile(r"^/\S*bin/\S+: ")
_NO_FORK = re.compile(
    r"can(?:not|'t) v?fork|fork(?:: retry|\(\))?(?: failed)?: resource temp|fork failed|unable to fork"
    r"|can't start new thread|pthread_create|failed to create new os thread|unable to create (?:new )?(?:native )?thread"
    r"|spawn \S{0,200} ?eagain|blockingioerror: \[errno 11\] resource"
    # runc's words, where its own first process could not start.
    r"|procready not received|read init-p: connection reset",
    re.IGNORECASE,
)
_NO_NETWORK = re.compile(
    r"could not resolve|temporary failure (?:in name resolution|resolving)|network is unreachable|bad address '"
    r"|\beai_again\b|\benotfound\b|\benetunreach\b|name or service not known|failed to lookup address|unknownhostexception",
    re.IGNORECASE,
)
_PROXY_REFUSED = re.compile(
    r"tunnel (?:connection )?failed\W{1,3}(?:response )?403|add \S+ to \S*egress\.allow"
)
_NEEDS_ROOT = re.compile(
    r"are you root|must be (?:run as )?root|requires superuser|\"no new privileges\" flag|sudo: (?:command )?not found",
    re.IGNORECASE,
)
_NO_SPACE = "no space left on device"
_NO_MEMORY = "cannot allocate memory|memoryerror|out of memory|memory exhausted|bad_alloc"
# For each ulimit: what is used up, how programs say so, and the signal that the kernel sends.
_ULIMITS = {
    "nofile": ("open files", "too many open files|no file descriptors available", None),
    "fsize": ("a file's size", "file too large|file size limit exceeded", signal.SIGXFSZ),
    "cpu": ("a process's seconds of CPU time", "cpu time limit exceeded", signal.SIGXCPU),
    "as": ("a process's address space", _NO_MEMORY, None),
    "data": ("a process's data", _NO_MEMORY, None),
    "stack": ("a process's stack", "segmentation fault|stack overflow", signal.SIGSEGV),
}


@dataclass(frozen=True)
class LimitHit:
    """A limit that work ran into. `message` is a sentence that names `key`, the setting to change."""

    key: str
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Evidence:
    """`refused_forks` is None where the kernel's count can't be read."""

    complaints: str
    exit_code: int | None = None
    killed_for_memory: bool = False
    refused_forks: bool | None = None
    seconds: float = 0
    over_disk: bool = False


def limits_hit(spec: ContainerSpec, evidence: Evidence) -> tuple[LimitHit, ...]:
    """The limits that the evidence points to. No message quotes text from the sandbox."""
    checks: tuple[Callable[[ContainerSpec, Evidence], Iterator[LimitHit]], ...]
    checks = (_memory, _processes, _ulimits, _disk, _room, _read_only, _privileges, _network)
    if spec.loan:  # OpenClaw tells its agents of their confinement, and results stay as its own backend's
        checks = (_memory, _processes, _ulimits, _disk, _room, _refused_host)
    if not (evidence.complaints or evidence.exit_code or evidence.killed_for_memory or evidence.over_disk):
        return ()
    return tuple({hit.key: hit for check in checks for hit in check(spec, evidence)}.values())


def _refused_host(spec: ContainerSpec, evidence: Evidence) -> Iterator[LimitHit]:
    if _PROXY_REFUSED.search(evidence.complaints):
        yield from _network(spec, evidence)


def _memory(spec: ContainerSpec, evidence: Evidence) -> Iterator[LimitHit]:
    if evidence.killed_for_memory and spec.limits.memory:
        yield LimitHit(
            key := "docker.memory",
            f"A process was killed because the sandbox ran out of memory; use less, or raise {key} "
            f"(now {format_size(spec.limits.memory)}).",
        )


def _processes(spec: ContainerSpec, evidence: Evidence) -> Iterator[LimitHit]:
    said, counted = _NO_FORK.search(evidence.complaints), evidence.refused_forks
    start = "A process or thread could not start because the sandbox has too many; end some, or raise"
    if spec.limits.pids and ((counted and (said or evidence.exit_code)) or (said and counted is None)):
        yield LimitHit(key := "docker.pidsLimit", f"{start} {key} (now {spec.limits.pids}).")
    if said and not counted and "nproc" in spec.ulimits:
        yield LimitHit(key := "docker.ulimits.nproc", f"{start} {key} (now {_soft(spec, 'nproc')}).")


def _soft(spec: ContainerSpec, name: str) -> int:
    return int(spec.ulimits.get(name, "-1").partition(":")[0])


def _ulimits(spec: ContainerSpec, evidence: Evidence) -> Iterator[LimitHit]:
    for name, (what, words, number) in _ULIMITS.items():
        limit = _soft(spec, name)
        if limit < 0 and name != "nofile":  # which the engine always limits
            continue
        # At the hard limit on CPU time, the signal is a plain SIGKILL.
        spent = (
            name == "cpu"
            and evidence.exit_code == KILLED
            and not evidence.killed_for_memory
            and evidence.seconds * max(spec.limits.cpus, 1) >= limit
        )
        signalled = number is not None and evidence.exit_code == 128 + number
        if spent or signalled or re.search(words, evidence.complaints, re.IGNORECASE):
            now = f"now {limit}" if limit >= 0 else "now the engine's default"
            surely = "may have been" if spent or name == "stack" else "was"
            yield LimitHit(
                key := f"docker.ulimits.{name}", f"The limit on {what} {surely} reached; raise {key} ({now})."
            )


def _paths(words: str, evidence: Evidence, likely: Collection[str] = ()) -> Iterator[str | None]:
    """For each line that has `words`, the last absolute path in it, or else the one of `likely` that it names."""
    lines = [line for line in evidence.complaints.splitlines() if words in line.lower()]
    for line in lines[-_MOST_LINES:]:
        found = _PATH.findall(text := _PROGRAM.sub("", line[-_LONGEST_LINE:]))
        yield found[-1] if found else next((path for path in likely if _names(text, path)), None)


def _names(text: str, path: str) -> bool:
    """Whether the text has a relative path that leads to `path` from one of its parent folders."""
    names = path.strip("/").split("/")
    tails = "|".join(re.escape("/".join(names[depth:])) for depth in range(len(names)))
    return re.search(_RELATIVE % tails, text) is not None


def _tmpfs(spec: ContainerSpec) -> dict[str, str]:
    return {_SHARED_MEMORY: ""} | dict(entry.partition(":")[::2] for entry in spec.tmpfs)


def _mount_of(spec: ContainerSpec, path: str) -> str:
    mounts = (*_KERNELS_OWN, *_tmpfs(spec), HOME, spec.workdir, *(m.target for m in spec.host_mounts))
    return max((folder for folder in mounts if within(path, folder)), key=len, default="/")


def _disk(spec: ContainerSpec, evidence: Evidence) -> Iterator[LimitHit]:
    if not spec.disk:
        return
    _, words, number = _ULIMITS["fsize"]
    is_capped = evidence.exit_code == 128 + (number or 0) or re.search(
        words, evidence.complaints, re.IGNORECASE
    )
    own = (HOME,) if spec.workspace_access == "rw" else (HOME, spec.workdir)
    # The storage itself can fill, as on a cluster, where `disk` is the volume's size.
    is_full = any(path is None or _mount_of(spec, path) in own for path in _paths(_NO_SPACE, evidence))
    if evidence.over_disk or is_full or (is_capped and "fsize" not in spec.ulimits):
        yield LimitHit(
            key := "disk",
            "The sandbox's files have filled its storage, so work that adds to them is ended; "
            f"delete some, or raise {key} (now {format_size(spec.disk)}).",
        )


def _room(spec: ContainerSpec, evidence: Evidence) -> Iterator[LimitHit]:
    key = "docker.tmpfs"
    for path in _paths(_NO_SPACE, evidence):
        if path and (folder := _mount_of(spec, path)) in _tmpfs(spec):
            yield LimitHit(
                key,
                f"{folder} is kept in memory, and is full; delete from it, use {spec.workdir} instead, "
                f"or give it a size in {key}, as in {folder}:size=1g.",
            )
            return
        if path is None and spec.tmpfs:
            yield LimitHit(
                key,
                f"A file system is full. If it is one of {', '.join(_tmpfs(spec))}, which are kept in memory, "
                f"delete from it, use {spec.workdir} instead, or give it a larger size= in {key}.",
            )


def _read_only(spec: ContainerSpec, evidence: Evidence) -> Iterator[LimitHit]:
    bound = [mount.target for mount in map(Mount.parse, spec.binds) if not mount.writable]
    # A program that saves by renaming, as git does its config, is told that a bound file is busy.
    busy = (path for path in _paths("resource busy", evidence, bound) if path in bound)
    for path in (*_paths("read-only file system", evidence, bound), *busy):
        folder, instead = _mount_of(spec, path or "/"), f"write under {spec.workdir} or {HOME}"
        if folder in bound and within(folder, spec.workdir):
            yield LimitHit(
                key := "docker.binds",
                f"{folder} is kept read-only; change it on the host, or take it out of {key}.",
            )
        elif folder in bound:
            yield LimitHit(
                key := "docker.binds", f"{folder} is read-only; {instead}, or make it rw in {key}."
            )
        elif folder == AGENT_WORKSPACE and spec.workspace_access == "ro":
            yield LimitHit(key := "workspaceAccess", f"{folder} is read-only; {instead}, or set {key} to rw.")
        elif folder == "/" and spec.read_only_root:
            yield LimitHit(
                key := "docker.readOnlyRoot",
                f"The image's own folders are read-only; {instead}, add to the image, or set {key} to false.",
            )


def _privileges(spec: ContainerSpec, evidence: Evidence) -> Iterator[LimitHit]:
    denied = {_mount_of(spec, path) for path in _paths("permission denied", evidence) if path}
    is_root = (spec.user or "").partition(":")[0] in ROOT_USERS
    if not is_root and ("/" in denied or _NEEDS_ROOT.search(evidence.complaints)):
        yield LimitHit(
            key := "docker.user",
            f'Commands can\'t run as root; install under {HOME}, add to the image, or set {key} to "0:0".',
        )
    if (
        is_root
        and spec.cap_drop
        and (denied or any(True for _ in _paths("operation not permitted", evidence)))
    ):
        yield LimitHit(
            key := "docker.capDrop",
            f"Root may lack a capability that this needs; take it out of {key} (now {', '.join(spec.cap_drop)}).",
        )
    for folder in denied:
        if "noexec" in _tmpfs(spec).get(folder, "").split(","):
            yield LimitHit(
                key := "docker.tmpfs", f"No program can run from {folder}; take noexec out of {key}."
            )


def _network(spec: ContainerSpec, evidence: Evidence) -> Iterator[LimitHit]:
    key = "egress.allow"
    if _PROXY_REFUSED.search(evidence.complaints):
        yield LimitHit(key, f"The sandbox may not reach that host; add it to {key}.")
    elif spec.network == "none" and _NO_NETWORK.search(evidence.complaints):
        yield LimitHit(
            key,
            f"The sandbox has no network (docker.network is none). It reaches only the hosts in {key}, "
            "through the proxy in HTTPS_PROXY; add the host there.",
        )

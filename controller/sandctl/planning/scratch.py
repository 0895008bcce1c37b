"""Sizes the in-memory folders.

Their files count toward the memory limit, so filling a folder that had no size could get every process killed.
"""

from dataclasses import replace

from sandctl_policy.spec import ContainerSpec

_SHARED_MEMORY, _USUAL_SHARED_MEMORY = "/dev/shm", 64 * 2**20
_WEIGHTS, _OTHER_WEIGHT = {"/tmp": 8, "/run": 1, _SHARED_MEMORY: 1}, 2
_PART_OF_MEMORY = 0.75
# An empty file costs about a kilobyte of memory too.
_BYTES_FOR_EACH_FILE = 8192


def sized(spec: ContainerSpec, memory: int, *, counts_files: bool) -> ContainerSpec:
    """The spec for a new container, with sizes added. They are in no hash, since memory can change in place."""
    given = {path: options for path, _, options in (entry.partition(":") for entry in spec.tmpfs)}
    unsized = [path for path, options in given.items() if "size=" not in options]
    weights = {path: _WEIGHTS.get(path, _OTHER_WEIGHT) for path in (*unsized, _SHARED_MEMORY)}
    if not memory:
        return spec
    unit = int(memory * _PART_OF_MEMORY / sum(weights.values()))
    is_declared = _SHARED_MEMORY in {*given, *(mount.target for mount in spec.host_mounts)}
    if unit < _USUAL_SHARED_MEMORY and not is_declared:
        given[_SHARED_MEMORY] = "mode=1777,noexec"
        unsized.append(_SHARED_MEMORY)
    for path in unsized:
        size = unit * weights[path]
        files = f",nr_inodes={size // _BYTES_FOR_EACH_FILE}" * (
            counts_files and "nr_inodes=" not in given[path]
        )
        given[path] = f"{given[path]},size={size}{files}".lstrip(",")
    return replace(spec, tmpfs=tuple(f"{path}:{options}".rstrip(":") for path, options in given.items()))

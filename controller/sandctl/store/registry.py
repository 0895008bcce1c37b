"""What all of one user's instances share: the folders that were mounted writable, the content
approved in them, and which policy file last went with which state folder.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property

from sandctl.store.disk import (
    DiskFull,
    names_in,
    private_folder,
    read_json,
    remove_file,
    write_bytes,
    write_vital_json,
)
from sandctl.store.locks import Lock
from sandctl_policy.paths import PathIndex, host_beneath, steps, user_state_folder
from sandctl_policy.reading.files import read_regular_file
from sandctl_policy.trust import Approvals, content_digest


@dataclass
class Known:
    """`private` holds real paths of state, storage and socket folders."""

    writable: list[str] = field(default_factory=list)
    private: list[str] = field(default_factory=list)
    approved: dict[str, str] = field(default_factory=dict)
    instances: dict[str, str] = field(default_factory=dict)

    @property
    def approvals(self) -> Approvals:
        return Approvals(frozenset(self.writable), self.approved)

    def exposed_steps(self, path: str) -> list[str]:
        """The places on the way to `path` at which a sandbox could put a link."""
        return [
            step
            for step, _ in steps(path)
            if any(host_beneath(step, folder) for folder in self._folders.around(step))
        ]

    @cached_property
    def _folders(self) -> PathIndex:
        return PathIndex(self.writable)


class Registry:
    def __init__(self) -> None:
        # No instance's name starts with a dot.
        self._folder = os.path.join(user_state_folder(), ".user")
        self.path = os.path.join(self._folder, "registry.json")
        self._contents = os.path.join(self._folder, "approved")

    def read(self) -> Known:
        stored = read_json(self.path) or {}
        return Known(**{name: value for name, value in stored.items() if name != "version"})

    @contextmanager
    def _editing(self) -> Iterator[Known]:
        private_folder(user_state_folder())
        with Lock(os.path.join(private_folder(self._folder), "lock")):
            known = self.read()
            yield known
            write_vital_json(self.path, asdict(known))
            for digest in set(names_in(self._contents)) - set(known.approved.values()):
                remove_file(os.path.join(self._contents, digest))

    def note_instance(self, policy_path: str | None, state_folder: str) -> None:
        real = os.path.realpath(state_folder)
        known = self.read()
        if real not in known.private or (policy_path and known.instances.get(policy_path) != state_folder):
            with self._editing() as known:
                known.private = sorted({real, *filter(os.path.exists, known.private)})
                known.instances = {
                    path: folder for path, folder in known.instances.items() if os.path.exists(folder)
                }
                known.instances |= {policy_path: state_folder} if policy_path else {}

    def note_mounts(self, writable: set[str], private: set[str], files: Mapping[str, bytes | None]) -> None:
        """Call this before mounting.

        Any of `files` that the mount exposes for the first time is approved as it is now.
        """
        known = self.read()
        if writable <= set(known.writable) and private <= set(known.private):
            return
        with self._editing() as known:
            before = known.approvals
            safe = {path: content for path, content in files.items() if not before.exposure(path)}
            known.writable = sorted({*known.writable, *writable})
            known.private = sorted({*known.private, *private})
            self._approve(known, safe)

    def approve(self, files: Mapping[str, bytes | None]) -> None:
        with self._editing() as known:
            self._approve(known, files)

    def _approve(self, known: Known, files: Mapping[str, bytes | None]) -> None:
        approvals = known.approvals
        for path, content in files.items():
            if (exposure := approvals.exposure(path)) is None:
                continue
            known.approved.pop(exposure.place, None)
            if content is not None:
                digest = known.approved[exposure.place] = str(content_digest(content))
                with suppress(DiskFull):  # the copy only serves to show what a later edit changes
                    write_bytes(os.path.join(private_folder(self._contents), digest), content)

    def read_as_approved(self, path: str) -> bytes | None:
        """A file's approved content where a sandbox could have written it, else what is on disk."""
        known = self.read()
        if (exposure := known.approvals.exposure(path)) is None:
            return read_regular_file(path)
        digest = known.approved.get(exposure.place)
        return read_regular_file(os.path.join(self._contents, digest)) if digest else None

"""Makes a copied state folder an instance of its own: a new id, its own files, and nothing of the original's.

Every step can be repeated, and the folder is refused until the last is done, so a crash loses nothing.
"""

import os
import shutil
from collections.abc import Set
from contextlib import closing, suppress
from dataclasses import replace

from sandctl.errors import StateError
from sandctl.ids import StorageId
from sandctl.storage.moving import Move, former_places
from sandctl.store.applied import AppliedPolicy
from sandctl.store.claims import Claim, Claims, Storage, delete_tree
from sandctl.store.database import Database
from sandctl.store.disk import names_in, private_folder, read_json, remove_file, same_file, write_json
from sandctl.store.home import SEPARATING, Home, original_of
from sandctl.store.instance import Instance
from sandctl.store.locks import Locks
from sandctl.store.records import Records
from sandctl.store.registry import Registry
from sandctl.store.tool_allowlists import ToolAllowlists
from sandctl_policy.identity import SandboxKey, file_name
from sandctl_policy.paths import beneath


class Separation:
    """`roots` are the workspace roots of the copy's own policy."""

    def __init__(self, folder: str, roots: Set[str]) -> None:
        if (instance := Instance.read(folder)) is None:
            raise StateError(f"{folder} is not a state folder; name the one that holds instance.json")
        self._folder, self._roots, self._instance = folder, roots, instance
        self._marker = os.path.join(folder, SEPARATING)
        begun = read_json(self._marker)
        self.is_begun = begun is not None
        self._old_id: str = begun["from"] if begun else instance.id
        self._new_id: str = begun["to"] if begun else Instance.fresh("").id
        self.original = original_of(folder, self._old_id)
        self._old, self._new = Claims(folder, self._old_id), Claims(folder, self._new_id)
        applied = AppliedPolicy(folder, Locks(folder)).find()
        former = former_places(folder, applied.policy.controller["stateDir"] if applied else None)
        self._move = Move([*former, *filter(None, [self.original])], folder)
        self._theirs = self._originals_parts()

    def _originals_parts(self) -> set[str]:
        """Where the original keeps storage.

        If it can't be read, that is wherever the copy's claims lead outside the copy.
        """
        if self.original:
            with suppress(StateError, OSError):
                applied = AppliedPolicy(self.original, Locks(self.original)).current()
                return Claims(self.original, self._old_id).parts() | set(
                    map(self._old.own_part, applied.roots)
                )
        parts = {claim.storage.part for claim in self._old.all() if not self._is_renamed(claim)}
        return {part for part in parts if not beneath(os.path.realpath(part), os.path.realpath(self._folder))}

    def _own_storage(self, claim: Claim) -> Storage | None:
        """The copy's own folder for this claim, if one was copied. Volumes never are."""
        root = claim.storage.root
        moved = map(claim.storage.under, filter(None, (self._move.inside(root), *self._move.alongside(root))))
        for guess in (*moved, *self._old.places_for(claim.storage, self._roots)):
            if not any(same_file(guess.part, part) for part in self._theirs):
                for found in (guess, self._renamed(claim.key, guess)):
                    if os.path.isdir(found.path):
                        return found
        return None

    def _shared_links(self, storage: Storage) -> list[str]:
        """The links in this storage that lead to the original's files. `cp -a` copies a link, not what it points to."""

        def is_shared(name: str) -> bool:
            path = os.path.normpath(os.path.join(storage.path, name))
            if not os.path.islink(path):
                return False
            if self.original:
                return any(same_file(path, os.path.join(part, storage.id, name)) for part in self._theirs)
            return not any(
                beneath(os.path.realpath(path), os.path.realpath(own)) for own in (self._folder, storage.root)
            )

        if is_shared(""):
            return [storage.path]
        return [os.path.join(storage.path, name) for name in names_in(storage.path) if is_shared(name)]

    def _renamed(self, key: SandboxKey, storage: Storage) -> Storage:
        """Gives the storage a new id, since the id names its containers, and the original's still use the old one."""
        return Storage(StorageId(file_name(self._new_id, key)), storage.root, self._new_id)

    def _is_renamed(self, claim: Claim) -> bool:
        return claim.storage.id == file_name(self._new_id, claim.key)

    def start_empty(self) -> list[str]:
        """The sandboxes whose files were not copied, and stay the original's."""
        kept = (claim for claim in self._old.all() if not claim.key.is_spare and not claim.key.is_browser)
        return sorted(
            claim.key for claim in kept if not (own := self._own_storage(claim)) or self._shared_links(own)
        )

    def carry_out(self, name: str | None) -> Instance:
        locks = Locks(self._folder)
        # The original's watcher holds it too, where the copy was made with hard links.
        if locks.watcher().held_exclusively() and not locks.watcher().is_linked():
            raise StateError(f"a watcher is using {self._folder}; stop it, and try again")
        if not self.is_begun:
            try:
                write_json(self._marker, {"from": self._old_id, "to": self._new_id}, replace=False)
            except FileExistsError:
                raise StateError(f"{self._folder} is being separated already; wait for that") from None
        keys = self._separate_ledger()
        old, new = ToolAllowlists(self._folder, self._old_id), ToolAllowlists(self._folder, self._new_id)
        for key in {*keys, *(claim.key for claim in self._old.all())}:
            if (tools := old.of(key)) is not None:
                new.set(key, tools)
                old.drop(key)
        for claim in self._old.all():
            self._separate_storage(claim)
        for leftover in ("running", "spent", "locks", os.path.join("ipc", self._old_id)):
            path = os.path.join(self._folder, leftover)
            if beneath(os.path.realpath(path), os.path.realpath(self._folder)):
                delete_tree(path)
        # The applied policy mounts the original's workspaces. The next command applies the copy's own.
        for leftover in ("applied.json", "watcher.json", "place.json"):
            remove_file(os.path.join(self._folder, leftover))
        instance = replace(self._instance, id=self._new_id, name=name or self._instance.name)
        instance.replace_in(self._folder)
        Home(self._folder, 0).move_to(self._folder)
        Registry().note_instance(None, self._folder)
        remove_file(self._marker)
        return instance

    def _separate_ledger(self) -> list[SandboxKey]:
        path = os.path.join(self._folder, "ledger.db")
        remove_file(f"{path}-shm")
        # Each may be a hard link to the original's.
        for file in filter(os.path.exists, (path, f"{path}-wal")):
            os.replace(shutil.copy(file, f"{file}.new"), file)
        with closing(Database(path, writable=True)) as database:
            records = Records(database)
            records.drop_retirements(set(), float("inf"))
            for key in records.all():
                if key.is_spare:
                    records.drop(key)
                else:
                    records.change(key, container=None, failure=None)
            return list(records.all())

    def _separate_storage(self, claim: Claim) -> None:
        storage = self._own_storage(claim)
        for link in self._shared_links(storage) if storage else ():
            self._old.set_initialised(claim.key, None)
            remove_file(link)
        storage = self._own_storage(claim)
        if storage is None or claim.key.is_spare:
            if storage:
                (remove_file if os.path.islink(storage.path) else delete_tree)(storage.path)
            self._old.drop(claim.key)
            return
        renamed = self._renamed(claim.key, storage)
        private_folder(renamed.part)
        os.rename(storage.path, renamed.path)
        with suppress(OSError):
            os.rmdir(storage.part)
        self._old.give(replace(claim, storage=renamed, missing=False), self._new)

"""Tells when the host's file system takes a name for another's, as macOS does with `README` and `readme`."""

import os

_MOST_FOLDERS = 64


class Spellings:
    """It asks the file system, since each has its own rules for case and for accents."""

    def __init__(self) -> None:
        self._listings: dict[tuple[int, int], set[str]] = {}

    def clashes(self, folder: int, name: str) -> bool:
        """Whether `name`, in the open `folder`, leads to an entry that is spelled otherwise."""
        found = os.fstat(folder)
        listing = self._listings.pop(place := (found.st_dev, found.st_ino), set())
        self._listings[place] = listing  # last, as the latest used
        if len(self._listings) > _MOST_FOLDERS:
            del self._listings[next(iter(self._listings))]
        if name in listing:
            return False
        try:
            os.stat(name, dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            return False
        listing.update(os.listdir(folder))
        return name not in listing

    def note(self, folder: int, name: str) -> None:
        """Remembers an entry that was just made, so that its folder need not be listed again."""
        found = os.fstat(folder)
        self._listings.get((found.st_dev, found.st_ino), set()).add(name)

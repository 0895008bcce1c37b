import shutil

import pytest


@pytest.fixture
def chat(fake_world):
    """A running chat, with `workspace` and `home` as folders of this machine."""
    return Chat(fake_world)


class Chat:
    def __init__(self, world):
        self.world = world
        world.write(scope="session")
        self.manager = world.manager(watch=False)
        self.box = self.manager.get_or_create("ann", "1")
        self.workspace, self.home = (
            world.mounted(path, self.box.key) for path in ("/workspace", "/home/sandbox")
        )

    def declare(self, **keys):
        self.world.write(scope="session", **keys)
        self.manager.reconcile()

    def folder_of(self, key, name="workspace"):
        return self.workspace.parents[1] / self.manager._controller.state.storage_id(key) / name

    @property
    def store(self):
        return self.world.state / "slots" / self.workspace.parent.name / "snapshots.db"

    def empty(self):
        for path in self.workspace.iterdir():
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def cli(self, *arguments):
        return self.world.cli(*arguments, "--user", "ann", "--chat", "1")

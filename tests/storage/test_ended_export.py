"""An export that is told to end clears up after itself."""

import os

import pytest

from support.world import until


@pytest.mark.slow
def test_sigterm_leaves_no_temporary_file(real_world, tmp_path):
    real_world.write()
    manager = real_world.manager(watch=False)
    key, state = manager.get_or_create("ann", "1").key, manager._controller.state
    (folder := tmp_path / "out").mkdir()
    with state.locks.storage(state.file_name(key)):  # the export waits for this, with its file open
        exporting = real_world.spawn("export", folder / "ann.tar", "--user", "ann")
        until(lambda: os.listdir(folder))
        exporting.terminate()
        assert exporting.wait() != 0
    assert os.listdir(folder) == []

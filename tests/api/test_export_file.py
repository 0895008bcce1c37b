"""The file that an export is written to."""

import resource

import pytest

from sandctl import FileError
from sandctl.api.transferring import _written_whole


def test_an_archive_whose_last_write_only_partly_fits_is_not_kept(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(FileError), _written_whole(str(tmp_path / "all.tar")) as file:  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, hard))
        try:
            file.write(bytes(100_000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert [path for path in tmp_path.iterdir() if path.is_file()] == []

"""The socket that takes over from an exec's stream."""

import asyncio
import os
import socket
import tarfile

import pytest

from sandctl import OutcomeUnknown
from sandctl.channel import shortcut
from sandctl.channel.resident import tars
from support.world import until


def test_output_that_is_under_way_loses_nothing_in_the_move_and_the_containers_end_still_shows(real_world):
    real_world.write()
    box = real_world.manager(watch=False).get_or_create()
    counting = box.stream("i=0; until [ -e stop ]; do echo $((i += 1)); done")

    def is_on_a_socket():
        return "socket:" in box.exec("ls -l /proc/$PPID/fd/[3-9]*").stdout

    pieces = []
    until(lambda: pieces.append(next(counting).data) or is_on_a_socket())
    box.write_file("stop", "")
    numbers = b"".join([*pieces, *(piece.data for piece in counting)]).split()
    assert numbers == [b"%d" % number for number in range(1, len(numbers) + 1)]
    assert [name for name in os.listdir(real_world.mounted("/run/sandctl")) if name.startswith(".new-")] == []
    sleeping = box.stream("echo up; sleep 600")
    next(sleeping)
    real_world.engine.remove(real_world.current().id)
    with pytest.raises(OutcomeUnknown):
        list(sleeping)


@pytest.mark.parametrize("has_the_token", [True, False])
def test_only_a_connection_with_the_token_is_taken(tmp_path_factory, has_the_token):
    folder, (silent, wrong, last) = (
        tmp_path_factory.mktemp("s"),
        (socket.socket(socket.AF_UNIX) for _ in range(3)),
    )

    async def dial(name, token):
        for connection, said in ((silent, ""), (wrong, "0" * 32), (last, token * has_the_token + "hello")):
            connection.connect(f"{folder}/{name}")
            connection.sendall(said.encode())
        return True

    with silent, wrong, last:
        found = asyncio.run(shortcut.connected(str(folder), dial))
        assert (found and found.recv(9), os.listdir(folder)) == (b"hello" if has_the_token else None, [])


@pytest.mark.parametrize("name", ["plain", "é/\udcff", "n" * 100, "n" * 101])
def test_a_files_entry_is_read_by_tarfile_as_it_was_written(tmp_path, name):
    (source := tmp_path / "file").write_bytes(content := os.urandom(700))
    source.chmod(0o751)
    os.utime(source, (5, 1_700_000_000))
    pieces = [*tars.file_entry(name, os.open(source, os.O_RDONLY)), tars.END]
    with tarfile.TarFile(fileobj=(stream := tars.Forwards(iter(pieces)))) as archive:
        member = archive.next()
        assert (member.name, member.mode, member.mtime, member.isreg()) == (name, 0o751, 1_700_000_000, True)
        assert (b"".join(stream.content(member.size)), archive.next()) == (content, None)

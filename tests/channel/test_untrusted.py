"""Whatever a sandbox sends ends in a result or a clear error, in bounded memory, and inside the target."""

import asyncio
import io
import itertools
import os
import stat
import tarfile
import tempfile
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandctl import ProtocolError, SandctlError
from sandctl.channel import entries
from sandctl.channel.frames import FrameParser
from sandctl.channel.link import Link
from sandctl.channel.resident import wire
from sandctl.channel.unpack import unpack

NUMBERS = st.integers(0, 2**32 - 1)
FRAMES = st.lists(
    st.tuples(st.sampled_from([wire.STDOUT, wire.STDERR]), NUMBERS, st.binary(max_size=300))
    | st.tuples(st.just(wire.CREDIT), NUMBERS, st.binary(min_size=4, max_size=4))
    | st.tuples(st.just(wire.SWEPT), NUMBERS, st.just(b""))
)


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@given(FRAMES, st.integers(1, 500))
def test_frames_are_the_same_however_the_stream_is_cut(frames, size):
    parser, data = FrameParser(), b"".join(wire.frame(*frame) for frame in frames)
    assert [frame for piece in cut(data, size) for frame in parser.feed(piece)] == frames
    assert parser.held == 0


@given(FRAMES, st.integers(0, 12), NUMBERS, st.binary(max_size=50))
def test_after_any_header_the_parser_fails_or_holds_at_most_one_frame(frames, kind, size, noise):
    parser, parsed = FrameParser(), []
    start = b"".join(wire.frame(*frame) for frame in frames) + wire.HEADER.pack(kind, 1, size) + noise
    with pytest.raises(ProtocolError):  # noqa: PT012
        for piece in (start, *[b"\xff" * 100_000] * 3):
            parsed.extend(parser.feed(piece))
            assert parser.held <= wire.HEADER.size + wire.CHUNK
    assert parsed[: len(frames)] == frames


class Scripted:
    """Streams that greet, and then send what they were given."""

    def __init__(self, chunks):
        self._chunks = itertools.chain([wire.frame(wire.HELLO, 0)], chunks)

    async def read(self):
        return 1, next(self._chunks)

    send = close = staticmethod(lambda *data: None)


@pytest.mark.parametrize(
    "endless",
    [
        b"Traceback (most recent call last)",
        wire.HEADER.pack(wire.STDOUT, 1, 2**32 - 1),
        wire.frame(wire.STDOUT, 1, b"x" * wire.CHUNK),
        wire.frame(wire.STDOUT, 1),
        wire.frame(wire.STDOUT, 99, b"x"),
        wire.frame(wire.CREDIT, 1, b"\xff" * 4),
        wire.frame(wire.END, 1, b"[" * 1000),
        wire.frame(wire.END, 1, b'{"code": "0"}'),
        wire.frame(wire.HELLO, 1),
    ],
    ids=range(9),
)
def test_endless_garbage_ends_the_channel_in_bounded_memory(endless):
    async def read_late():
        link = Link(Scripted(itertools.repeat(endless)), lambda calls: asyncio.sleep(0))
        call = link.open({"op": "run"})
        await link.reading
        while await call.read():
            pass

    tracemalloc.start()
    with pytest.raises(ProtocolError, match="connection to the sandbox was closed, because"):
        asyncio.run(read_late())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * wire.WINDOW


def test_garbage_written_to_a_real_channel_ends_that_channel_alone(real_world):
    real_world.write()
    box, other = (real_world.manager(watch=False).get_or_create() for _ in range(2))
    # A wrapper makes the stream reachable, whoever the engine lets open its pipes.
    wrapper = '#!/bin/sh\nmkfifo /tmp/in.$$; cat /tmp/in.$$ & exec /usr/bin/python3 "$@"'
    box.write_file("bin/python3", wrapper, mode=0o755)
    real_world.apply(docker={"env": {"PATH": "/workspace/bin:/usr/bin:/bin"}})
    with other.stream("until [ -e go ]; do sleep 0.05; done; echo fine") as bystander:
        with pytest.raises(ProtocolError, match="not a frame"):
            box.exec("yes > /tmp/in.$PPID; sleep 100")
        assert box.exec("touch go; echo again").stdout == "again\n"
        assert next(bystander).data == b"fine\n"


@given(
    st.lists(st.binary(max_size=60) | st.sampled_from([b"81a4 1 1 ./a/\n", b"41ed 0 0 ./../\n", b"0 0 0 ./"]))
)
def test_a_listing_names_only_what_is_in_the_folder(chunks):
    with suppress(ProtocolError):
        assert {os.path.dirname(entry.path) for entry in entries.parse(chunks, "/w/d")} <= {"/w/d", "/w"}


NAMES = st.lists(st.sampled_from(["a", "b", "..", ".", "", "outside", "trap"]), min_size=1, max_size=4).map(
    "/".join
)
KINDS = [
    tarfile.REGTYPE,
    tarfile.DIRTYPE,
    tarfile.SYMTYPE,
    tarfile.LNKTYPE,
    tarfile.CHRTYPE,
    tarfile.FIFOTYPE,
]


@settings(max_examples=250)
@given(st.lists(st.tuples(NAMES, st.sampled_from(KINDS), NAMES), max_size=5))
def test_no_archive_writes_outside_its_target_or_leaves_a_way_out(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, kind, link in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.mode = kind, link, 0o6777
            archive.addfile(member)
    with tempfile.TemporaryDirectory() as folder:
        target, outside = Path(folder, "target"), Path(folder, "outside")
        for made in (target, outside):
            made.mkdir()
        (outside / "a").write_text("host")
        (target / "trap").symlink_to(outside)
        with suppress(SandctlError, OSError):
            unpack(iter([packed.getvalue()]), str(target), 2**20)
        assert (sorted(os.listdir(folder)), os.listdir(outside)) == (["outside", "target"], ["a"])
        assert ((outside / "a").read_text(), (outside / "a").stat().st_nlink) == ("host", 1)
        if (target / "trap").is_symlink():
            (target / "trap").unlink()
        for path in (Path(top, name) for top, folders, files in os.walk(target) for name in folders + files):
            mode = path.lstat().st_mode
            assert not path.exists() or path.resolve().is_relative_to(target.resolve())
            assert stat.S_ISLNK(mode) or stat.S_ISDIR(mode) or (stat.S_ISREG(mode) and not mode & 0o6000)


def test_an_archive_header_that_never_ends_is_refused(tmp_path):
    header = tarfile.TarInfo("x")
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**40
    with pytest.raises(ProtocolError, match="oversized"):
        unpack(
            itertools.chain([header.tobuf(tarfile.GNU_FORMAT)], itertools.repeat(b"a" * 65536)),
            str(tmp_path),
            2**50,
        )


def test_a_size_that_no_content_follows_makes_no_room_for_a_header(tmp_path):
    folder, header = tarfile.TarInfo("folder"), tarfile.TarInfo("x")
    folder.type, folder.size = tarfile.DIRTYPE, 2**30
    header.type, header.size = tarfile.GNUTYPE_LONGNAME, 2**23
    pieces = [folder.tobuf(tarfile.GNU_FORMAT), header.tobuf(tarfile.GNU_FORMAT), b"a" * header.size]
    with pytest.raises(ProtocolError, match="oversized"):
        unpack(iter(pieces), str(tmp_path), 2**40)

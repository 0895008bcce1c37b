"""When snapshots are taken and removed, and what a plan says of storage that is in trouble."""

from planning.scenes import MINUTE, NOW, Scene, box, case, table
from sandctl.store.notes import DiskNote, SnapshotNote

EVERY = "snapshots.every: 15m"


def looked(minutes, **more):
    return SnapshotNote(looked_at=NOW - minutes * MINUTE, **more)


test_snapshots = table(
    case(
        "by default none is taken or removed",
        Scene("", box(snapshots=looked(99, expendable=99))),
        """
        No changes; 1 unchanged.
        --
        agent:main [running]
          wake in 29m
        """,
    ),
    case(
        "the first is due at once",
        Scene(EVERY, box()),
        """
        + agent:main (snapshot)  create    snapshots.every is 15m; skipped if no file has changed
        1 to create.
        --
        agent:main [running]
          wake in 29m
        """,
    ),
    case(
        "the next waits for its time",
        Scene(EVERY, box(snapshots=looked(5))),
        """
        No changes; 1 unchanged.
        --
        agent:main [running]
          wake in 10m
        """,
    ),
    case(
        "a clock that was set back does not put it off",
        Scene(EVERY, box(snapshots=looked(-600))),
        """
        + agent:main (snapshot)  create    snapshots.every is 15m; skipped if no file has changed
        1 to create.
        --
        agent:main [running]
          wake in 29m
        """,
    ),
    case(
        "a schedule keeps twenty",
        Scene(EVERY, box(snapshots=looked(5, expendable=23))),
        """
        - agent:main (snapshot)  prune     the oldest 3; snapshots.keep is 20
        1 to prune.
        --
        agent:main [running]
          wake in 10m
        """,
    ),
    case(
        "one that has stopped gets a last",
        Scene(EVERY, box(status="stopped", idle=40 * MINUTE, snapshots=looked(45))),
        """
        + agent:main (snapshot)  create    snapshots.every is 15m; skipped if no file has changed
        1 to create.
        --
        agent:main [stopped] idle for over 30m
          wake in 23h20m
        """,
    ),
    case(
        "and then no more",
        Scene(EVERY, box(status="stopped", idle=40 * MINUTE, snapshots=looked(35))),
        """
        No changes; 1 unchanged.
        --
        agent:main [stopped] idle for over 30m
          wake in 23h20m
        """,
    ),
    case(
        "a replacement goes first",
        Scene(f"{EVERY}, docker.env: {{A: b}}", box(under=EVERY)),
        """
        ~ agent:main  recreate
              docker.env.A     + (set)   forces recreate
              docker.env.LANG  - (set)   forces recreate
        1 to recreate.
        --
        agent:main [stale, other config] docker.env.A, docker.env.LANG changed
          recreate: work may go on for 30m
          wake in 29m
        """,
    ),
    case(
        "a failure is told",
        Scene(EVERY, box(snapshots=looked(5, error="it went wrong"))),
        """
          agent:main  running   it went wrong
        No changes; 1 unchanged.
        --
        agent:main [running]
          wake in 10m
        """,
    ),
    case(
        "so is being over disk",
        Scene("disk: 10m", box(disk=DiskNote(11 << 20))),
        """
          agent:main  running   its files take up 11 MiB, which is over disk (10m); delete some, or raise that
        No changes; 1 unchanged.
        --
        agent:main [running]
          wake in 29m
        """,
    ),
)

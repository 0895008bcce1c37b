"""Puts files into a sandbox's private storage: its seed, or another sandbox's files."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from secrets import token_hex

from sandctl.engine.protocol import Container
from sandctl.errors import SandboxFailed, StorageError
from sandctl.planning.desired import Blueprint
from sandctl.reconcile.contents.layout import Layout, way_to
from sandctl.reconcile.contents.reach import Access, Files, access
from sandctl.reconcile.contents.snapshots import Snapshots
from sandctl.reconcile.context import Context
from sandctl.store.claims import Claim
from sandctl.text import size_text
from sandctl.trees.inside.entries import FILE, LINK, MOST_HOLES, Refusal, Rules
from sandctl.trees.listing import Listing
from sandctl.trees.progress import Progress
from sandctl.trees.restoring import Restoration
from sandctl.trees.store import Damaged, Store, footprint, scratch_store
from sandctl.trees.taking import scanned, with_contents
from sandctl.trees.tree import NO_RULES, WORKSPACE, HostTree, Tree
from sandctl_policy.identity import SandboxKey
from sandctl_policy.refusals import MountRules
from sandctl_policy.units import format_size

SEED = "seed"


@dataclass(frozen=True)
class Copy:
    """Files on their way to a sandbox, and what goes with them. `seed` is the source's snapshot named `seed`."""

    listing: Listing
    store: Store
    initialised: bool = False
    tools: Sequence[str] | None = None
    seed: "Copy | None" = None


def _require_fit(layout: Layout, listing: Listing, *, is_read: bool = True) -> None:
    """Refuses files that the sandbox can't take.

    Files that are not read yet get an allowance, since they may be sparse.
    """
    disk = layout.target.spec.disk
    if disk and listing.size > disk and (size := footprint(listing) - MOST_HOLES * (not is_read)) > disk:
        raise Refusal(
            f"the files come to {size_text(size)}, which is more than disk ({format_size(disk)}); raise that"
        )
    if layout.project and any(entry.path.startswith(f"{WORKSPACE}/") for entry in listing):
        raise Refusal(
            f"its workspace is the agent's own, {layout.project}, which is never overwritten. "
            "A chat has a private one, and so has a session whose workspaceAccess is not rw"
        )


def _staged(tree: Tree, rules: Rules, store: Store, fits: Layout, progress: Progress) -> Listing:
    _require_fit(fits, found := scanned(tree, rules, progress), is_read=False)
    _require_fit(fits, listing := with_contents(tree, found, Listing([], 0), store.put, progress))
    return listing


def _pour(files: Files, copy: Copy, progress: Progress) -> None:
    rules = files.layout.whole
    now = scanned(files.tree, rules, progress)
    Restoration(now, copy.listing, rules).carry_out(files.tree, copy.store.chunks, progress)


def seed(
    context: Context, claim: Claim, blueprint: Blueprint, container: Container, check: Callable[[], None]
) -> None:
    """Copies the seed in during a launch, before anything runs. If that is cut short, the next launch repeats it."""
    state, key, folder = context.state, claim.key, blueprint.spec.seed
    if folder:
        rules = MountRules(state.applied.current().policy, None, state.registry.read().private)
        if fault := rules.seed_fault(blueprint.target.settings):
            raise SandboxFailed(str(fault))
        try:
            with (
                closing(Progress(context.reporter, f"seeding {key}", check)) as progress,
                access(context, key, progress, f"copy its seed, {folder}", in_sync=True) as opened,
                scratch_store(state.folder) as (store, _),
            ):
                source = HostTree({WORKSPACE: way_to(state, folder)})
                if not (listing := _staged(source, NO_RULES, store, opened.layout, progress)).roots:
                    raise Refusal("there is no such folder; create it, or correct seed")
                _pour(files := opened.files("fill", through=container), Copy(listing, store), progress)
                (snapshots := Snapshots(opened)).open_to_add()
                snapshots.take_from(files, opened.layout.for_snapshots, SEED, "its seed")
        except StorageError as error:
            raise SandboxFailed(str(error)) from None
    state.claims.store(replace(claim, awaits=None))


def require_fillable(context: Context, key: SandboxKey) -> None:
    if key.is_scope or key.is_spare or key.is_browser:
        raise Refusal(f"{key} is not a sandbox that can be given files")
    if refusal := context.state.applied.current().targets.refusal(key):
        raise Refusal(f"the policy allows no sandbox {key}: {refusal}")


def _holds_files(files: Files, progress: Progress) -> bool:
    """Empty folders do not count, since every start leaves some."""
    found = () if files.claim.awaits else scanned(files.tree, files.layout.whole, progress)
    return any(entry.kind in (FILE, LINK) for entry in found)


def _in_the_way(fix: str) -> Refusal:
    return Refusal(f"it has files already; {fix}")


def require_room(opened: Access, listing: Listing, fix: str | None) -> None:
    """Refuses whatever `fill` would, and changes nothing.

    A caller with several sandboxes to fill checks them all first.
    """
    _require_fit(opened.layout, listing)
    claim = opened.context.state.claims.find(opened.key)
    if (
        fix
        and claim
        and not claim.awaits
        and _holds_files(opened.files("fill", private=True), opened.progress)
    ):
        raise _in_the_way(fix)


def fill(opened: Access, copy: Copy, how: str, fix: str | None) -> None:
    """Puts the copy into the sandbox's storage.

    If it has files already, this refuses with `fix` as the advice. With no `fix`, it replaces them, and a snapshot
    keeps them.
    """
    context, key, progress, snapshots = opened.context, opened.key, opened.progress, Snapshots(opened)
    state, target = context.state, opened.layout.target
    _require_fit(opened.layout, copy.listing)
    if _holds_files(files := opened.files("fill", private=True), progress):
        if fix:
            raise _in_the_way(fix)
        snapshots.open_to_add()
        # Named, since `snapshots.keep` must not remove the only copy.
        name = f"before-{how}-{token_hex(3)}"
        snapshots.take_from(files, opened.layout.whole, name, f"before the {how}")
        context.reporter.warning(
            "its files are being replaced; a snapshot keeps them", sandbox=key, snapshot=name
        )
    elif not files.claim.awaits:
        files = replace(files, claim=state.claims.store(replace(files.claim, awaits="copy")))
    if key not in state.applied.current().targets.declared and state.records.get(key) is None:
        # So that it is listed, and a watcher leaves it stopped until its first use.
        state.records.add(key, claimed=True)
        state.records.change(key, hold="stopped", first_served=context.clock.now())
    state.tool_allowlists.restore(key, copy.tools)
    _pour(files, copy, progress)
    if copy.seed:
        with suppress(Damaged), (store := snapshots.open_to_add()).changing():
            for data in (data for entry in copy.seed.listing for data in copy.seed.store.chunks(entry)):
                store.put(data)
                progress.tick(0, len(data))
            store.add(copy.seed.listing, context.clock.now(), SEED)
        snapshots.note(looked=False)
    init = target.live_fields(state.instance.salt)["docker.initCommand"]
    state.claims.set_initialised(key, init if copy.initialised else None)
    state.claims.store(replace(files.claim, awaits=None))
    state.records.change(key, failure=None)
    snapshots.record(how, "asked for")


def fork(
    context: Context, source: SandboxKey, key: SandboxKey, wanted: str | None, progress: Progress
) -> None:
    """Copies the `wanted` snapshot, or else all the source's present files, including those that snapshots exclude."""
    state, doing, fix = (
        context.state,
        f"fork {source} to {key}",
        "choose another, or remove it with `sandctl rm --purge`",
    )
    if key == source:
        raise StorageError(
            f"can't fork {source} to itself; name a user and a chat, or under `scope: session` another session"
        )
    with access(context, key, progress, doing) as opened:
        require_fillable(context, key)
        require_room(opened, Listing([], 0), fix)
    with scratch_store(state.folder) as (scratch, _), access(context, source, progress, doing) as origin:
        snapshots, initialised = Snapshots(origin), state.claims.initialised(source) is not None
        if wanted is None:
            tree, rules = origin.files("read").tree, origin.layout.whole
            copy = Copy(_staged(tree, rules, scratch, Layout.of(state, key), progress), scratch, initialised)
        else:
            found = snapshots.store.find(wanted)
            copy = Copy(snapshots.store.listing(found), snapshots.store, initialised and found.name != SEED)
            if origin.layout.target.settings["snapshots.exclude"]:
                context.reporter.warning("what snapshots.exclude names is not in the fork", sandbox=key)
        first = None
        with suppress(Damaged):  # the fork is whole without it
            seeds = (one for one in snapshots.store.snapshots() if one.name == SEED)
            first = next((Copy(snapshots.store.listing(one), snapshots.store) for one in seeds), None)
        with access(context, key, progress, doing) as opened:
            fill(opened, replace(copy, tools=state.tool_allowlists.of(source), seed=first), "fork", fix)

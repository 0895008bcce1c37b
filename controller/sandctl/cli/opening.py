"""Finds the policy that `--config` names, and opens its instance."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import typer

from sandctl.cli.console import ConsoleReporter, tell
from sandctl.cli.invoker import invoker
from sandctl.service.policy_source import Location, PolicySource
from sandctl.store.instance import Instance
from sandctl_policy.advice import advice
from sandctl_policy.errors import PolicyError
from sandctl_policy.policy import Policy
from sandctl_policy.reading.discovery import find_policy
from sandctl_policy.tree import Source, short_path
from sandctl_policy.trust import UntrustedPolicy

if TYPE_CHECKING:
    from sandctl.service.controller import Controller

NO_POLICY = "no policy file was found; run `sandctl init` to write one, or name one with --config"


def find_source(context: typer.Context, config: str | None, *, required: bool = True) -> PolicySource:
    """If there is no file and none is `required`, the source is that of the library's default instance."""
    environ = invoker.get().environ
    path = find_policy(config or context.find_root().params.get("config"), environ)
    if path is None and required:
        raise PolicyError.at(Source(), NO_POLICY)
    invoker.get().admit(source := PolicySource(path or {}, environ))
    return source


def warn_about(policy: Policy) -> None:
    for warning in advice(policy):
        tell("warning", "yellow", str(warning))


def load_to_show(source: PolicySource) -> Policy:
    policy = source.load_untrusted()
    try:
        source.require_trust(policy.files)
    except UntrustedPolicy as error:
        tell("warning", "yellow", f"this awaits trust, and is not in force: {error}")
    return policy


def open_for(
    source: PolicySource, location: Location, *, writable: bool, policy: Policy | None = None
) -> "AbstractContextManager[Controller]":
    from sandctl.service.controller import Controller
    from sandctl.service.twins import refuse_copied_policy

    if router := invoker.get().router:
        return nullcontext(router.controller)
    # Only `reconcile` both writes and brings a policy.
    refuse_copied_policy(source, location.folder, may_replace=policy is not None or not writable)
    instances = source.registry.read().instances
    before = instances.get(source.path or "", location.folder)
    if before != location.folder and (left := Instance.read(before)):
        fix = "to reach or remove its sandboxes, put controller.name and controller.stateDir back"
        tell("warning", "yellow", f"this file last ran as instance {left.name} (state in {before}); {fix}")
    for path in policy.files if policy and Instance.read(location.folder) is None else ():
        if path != source.path and (folder := instances.get(path)) and (own := Instance.read(folder)):
            fix = f"to keep its sandboxes and files, set controller.name to {own.name}"
            tell("warning", "yellow", f"{short_path(path)} has itself run as an instance; {fix}")
    controller = Controller(source, location, ConsoleReporter(), writable=writable, policy=policy)
    controller.require_watchers_engine()
    return controller


def open_existing(
    context: typer.Context, config: str | None, *, writable: bool
) -> "AbstractContextManager[Controller]":
    """Opens the instance without creating it. An existing one opens even if its file is broken or lacks variables."""
    source = find_source(context, config, required=False)
    if router := invoker.get().router:
        return nullcontext(router.controller)
    location = source.locate()
    return open_for(source, location, writable=writable and Instance.read(location.folder) is not None)


@contextmanager
def open_to_use(context: typer.Context, config: str | None) -> "Iterator[Controller]":
    """Brings the applied policy up to date with the file, and makes the instance if need be."""
    source = find_source(context, config, required=False)
    if router := invoker.get().router:
        yield router.controller
        return
    location = source.locate()
    if Instance.read(location.folder) is None:
        find_source(context, config).load()
    with open_for(source, location, writable=True) as controller:
        if source.path is not None:
            controller.core.run(controller.refresh())
        yield controller

"""Brings up a container that is fit to serve: made, started, alive, limited, and set up."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial

from sandctl.engine.capture import capture
from sandctl.engine.protocol import Container, Details, Engine, Request
from sandctl.errors import EngineError, EngineUnavailable, SandboxFailed, SetupFailed
from sandctl.gateway.loopback import Loopback
from sandctl.planning import labels, scratch
from sandctl.planning.desired import Blueprint, not_enforced
from sandctl.planning.drift import cuts_short
from sandctl.reconcile import folders, probe
from sandctl.reconcile.checking import check, fault_of_own_image, quoted
from sandctl.reconcile.context import Abandoned, Context, Turn
from sandctl.reconcile.granting import grant
from sandctl.reconcile.obstacles import obstacles
from sandctl.reconcile.outfitting import command_env, outfit
from sandctl.reconcile.sources import FileWatch
from sandctl.reconcile.starting import await_start
from sandctl.store.applied import Applied
from sandctl_policy.changes import compare
from sandctl_policy.identity import SandboxKey, container_name
from sandctl_policy.policy import Policy
from sandctl_policy.spec import BROWSER_PROGRAM, Mount
from sandctl_policy.units import format_duration

_EXIT_ATTEMPTS = 5
_EXIT_LAG = 2.0
_SLOW = 1.0


class Launcher:
    def __init__(self, context: Context, turn: Turn) -> None:
        self._context = context
        self._turn = turn
        self._engine = context.engine

    def launch(
        self,
        applied: Applied,
        key: SandboxKey,
        blueprint: Blueprint,
        *,
        awaited: bool = False,
        wants_stream: bool = False,
        crowded: bool = False,
    ) -> Container:
        """Returns a pending container. If the launch fails, no container is left.

        `crowded` means that a predecessor is running. A lack of room then raises NoRoom at once.
        """
        state, spec = self._context.state, blueprint.spec
        watch = FileWatch(self._context, spec)
        mounts, mounted = folders.prepare(self._context, applied.policy, key, blueprint)
        storage_id = state.storage_id(key)
        marks = labels.labels_for(state.instance, storage_id, key, spec.image, blueprint.fields, mounted)
        content = self._engine.image_content(blueprint.image_id) if blueprint.image_id else None
        marks |= labels.content_label(blueprint.image_id, content) | {labels.TEMPLATE: blueprint.template}
        volume = storage_id if any(mount.in_volume for mount in mounts) else None
        sized = scratch.sized(
            spec, blueprint.target.spec.limits.memory, counts_files=self._engine.capabilities().counts_files
        )
        if blueprint.pinned and blueprint.image_id:
            sized = replace(sized, image=blueprint.image_id)
        request = Request(
            container_name(spec.prefix, storage_id), marks, sized, mounts, volume, blueprint.mapped
        )
        mounts = [mount for mount in mounts if not mount.in_volume]
        if awaited and blueprint.unenforced and blueprint.subject not in self._context.proven:
            self._context.reporter.warning(not_enforced(blueprint.unenforced, self._engine.capabilities()))
        with probe.naming_unshared(mounts):
            container = self._engine.create(request)
        try:
            # Without this check, an image that was tagged an instant ago would bypass the canaries.
            if self._engine.capabilities().holds_images and (
                container.image_id != blueprint.image_id != self._engine.image_id(sized.image)
            ):
                raise Abandoned("its image was replaced meanwhile")
            grant(
                state,
                key,
                os.path.basename(labels.socket_folder(marks) or ""),
                blueprint.target,
                container.id,
            )
            with probe.naming_unshared(mounts):
                self._engine.start(container)
            watch.confirm(container)
            if self._engine.capabilities().queues:
                tick = partial(self._tick, applied, key, blueprint)
                await_start(self._context, key, container, tick, crowded=crowded)
            if wants_stream:
                self._context.connections.open_ahead(container.id)
            self._require_alive(applied.policy, container, blueprint, mounts)
            if (claim := state.claims.find(key)) and claim.awaits:
                from sandctl.reconcile.contents.filling import seed

                seed(
                    self._context,
                    claim,
                    blueprint,
                    container,
                    partial(self._tick, applied, key, blueprint, float("inf")),
                )
            if spec.browser or spec.init or spec.setup:
                self._context.tunnels.open(container)
            if spec.browser:
                self._await_browser(applied.policy, container, blueprint)
            for argv in Loopback.of(blueprint.target).listeners.values() if spec.init or spec.setup else ():
                capture(self._engine, container.id, argv, probe.PATIENCE)
            if spec.init and state.claims.initialised(key) is None:
                self._run(applied, key, blueprint, container, "initCommand", spec.init)
                state.claims.set_initialised(key, blueprint.live["docker.initCommand"])
            if spec.setup:
                self._run(applied, key, blueprint, container, "setupCommand", spec.setup)
            if (spec.init or spec.setup) and blueprint.target.credentials:  # they may have added an authority
                self._context.core.run(outfit(self._context, container, blueprint.target, afresh=True))
            if fault := check(
                self._context,
                applied.policy,
                key,
                container,
                blueprint,
                partial(self._tick, applied, key, blueprint),
            ):
                raise SandboxFailed(fault)
            state.require_present()
        except BaseException:
            # If this fails too, the next pass finds it abandoned.
            with suppress(EngineError):
                self._engine.remove(container.id)
            raise
        return container

    def _tick(self, applied: Applied, key: SandboxKey, blueprint: Blueprint, elapsed: float) -> None:
        if elapsed > _SLOW:
            self._turn.step_aside()
        self._require_wanted(applied, key, blueprint)

    def _require_wanted(self, applied: Applied, key: SandboxKey, blueprint: Blueprint) -> None:
        self._turn.check()
        targets = self._context.state.applied.current().targets
        if targets is not applied.targets and (
            targets.refusal(key)
            or cuts_short(
                applied.targets.get(key) if blueprint.stands_in_for else blueprint.target,
                targets.get(key),
                self._context.state.instance.salt,
                awaited=self._turn.has_caller(),
            )
        ):
            raise Abandoned("the policy changed during set-up")

    def _require_alive(
        self, policy: Policy, container: Container, blueprint: Blueprint, mounts: list[Mount]
    ) -> None:
        # The engine reports an exit late, so a command is run as a test. That is done once for each blueprint.
        if blueprint.subject not in self._context.proven:
            try:
                probed = probe.probe(self._engine, container.id, mounts)
                problem = None if probed.exit_code == 0 else probed.output
            except EngineUnavailable:
                raise
            except EngineError as error:
                problem = str(error)
            if problem is not None:
                self.require_running_for(policy, container, _EXIT_LAG)
                raise SandboxFailed(
                    f"the container can't run /bin/sh{quoted(policy, problem)}", attempts=_EXIT_ATTEMPTS
                )
            if fault := fault_of_own_image(self._context, policy, container, blueprint):
                raise SandboxFailed(fault)
        require_limits(self.require_running_for(policy, container, 0), blueprint, self._engine)
        self._context.proven.add(blueprint.subject)

    def require_running_for(self, policy: Policy, container: Container, seconds: float) -> Details:
        clock = self._context.clock
        until = clock.now() + seconds
        while (details := self._engine.inspect(container.id)).exit_code is None:
            if clock.now() >= until:
                return details
            self._turn.step_aside()
            self._turn.check()
            clock.sleep(0.1)
        raise SandboxFailed(
            f"the container exited at once, with code {details.exit_code}; the image needs /bin/sh "
            "(for a browser, python3 and Chromium) that runs under this user and these limits"
            f"{quoted(policy, self._engine.logs(container.id))}",
            attempts=_EXIT_ATTEMPTS,
        )

    def _await_browser(self, policy: Policy, container: Container, blueprint: Blueprint) -> None:
        assert blueprint.spec.browser is not None
        patience = blueprint.target.settings["browser.autoStartTimeoutMs"] / 1000
        argv = [*BROWSER_PROGRAM, "wait", str(blueprint.spec.browser.cdp_port)]
        self._turn.step_aside()
        result = capture(self._engine, container.id, argv, patience, tick=lambda _: self._turn.check())
        if result.exit_code != 0:
            late = f"did not answer within {format_duration(patience)} (browser.autoStartTimeoutMs)"
            raise SandboxFailed(
                f"Chromium {late if result.timed_out else 'did not start'}{quoted(policy, self._engine.logs(container.id))}",
                attempts=None if result.timed_out else _EXIT_ATTEMPTS,
            )

    def _run(
        self,
        applied: Applied,
        key: SandboxKey,
        blueprint: Blueprint,
        container: Container,
        name: str,
        script: str,
    ) -> None:
        policy, subject = applied.policy, f"{name} of {key}"
        timeout = policy.controller["rollout.setupTimeout"]

        def tick(elapsed: float) -> None:
            if elapsed > _SLOW:
                self._context.reporter.progress(subject, f"running for {elapsed:.0f}s")
            self._tick(applied, key, blueprint, elapsed)

        try:
            env = command_env(self._context, container, blueprint.target)
            result = capture(
                self._engine,
                container.id,
                ["sh", "-c", script],
                timeout,
                env=env,
                tick=tick,
                leaves_daemons=True,
            )
        finally:
            self._context.reporter.progress(subject, None)
        if result.exit_code == 0:
            return
        message = f"docker.{name} exited with code {result.exit_code}"
        if result.timed_out:
            message = f"docker.{name} was still running after {format_duration(timeout)} (controller.rollout.setupTimeout)"
        elif result.exit_code is None:
            message = f"the container was stopped while docker.{name} ran"
        message += quoted(policy, result.output)
        if blocking := obstacles(blueprint.spec, script, result.output):
            message += (
                f"\nThese settings may be in its way: {'; '.join(blocking)}. "
                "It is safer to build what it installs into the image, and keep them."
            )
        raise SetupFailed(message, result.exit_code, policy.redact(result.output))


def require_limits(details: Details, blueprint: Blueprint, engine: Engine) -> None:
    """An engine may accept a limit and drop it, as where a cgroup controller is missing."""
    live = details.limits.without(engine.capabilities().unenforced)
    if dropped := compare(live.fields(), blueprint.spec.limits.fields()):
        named = ", ".join(f"{change.field} (asked for {change.new}, got {change.old})" for change in dropped)
        raise SandboxFailed(
            f"the engine did not apply {named}; enable that cgroup controller for it, "
            "or ask for what it gives, such as unlimited",
            attempts=1,
        )

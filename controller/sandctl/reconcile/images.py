"""Gets an image onto the engine: the project's own are built from their recipes, others pulled."""

import tempfile
import threading
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NoReturn

from sandctl.engine.protocol import Build
from sandctl.errors import ImageError
from sandctl.planning.desired import Blueprint
from sandctl.planning.imaging import image_name
from sandctl.reconcile.audience import audience
from sandctl.reconcile.checking import quoted
from sandctl.reconcile.context import Context, Postponed, Turn
from sandctl.reconcile.recipes import build_recipe, recipe_for, recipes
from sandctl.reporting import Reporter
from sandctl.threads import start_thread
from sandctl_policy.identity import SandboxKey
from sandctl_policy.openclaw.dialect import IMAGE as OPENCLAWS_IMAGE
from sandctl_policy.spec import OWN_IMAGE


@dataclass
class _Attempt:
    waiting: dict[SandboxKey, Turn] = field(default_factory=dict)
    audience: set[Reporter] = field(default_factory=set)


class Images:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._attempts: dict[str, _Attempt] = {}
        self._failures: dict[tuple[SandboxKey, str], Exception] = {}
        self._closed = False

    def obtain(self, key: SandboxKey, blueprint: Blueprint, turn: Turn) -> NoReturn:
        """Postpones the sync while the image is fetched or built.

        Sandboxes that need the same image share one attempt, and its failure.
        """
        name = blueprint.spec.image
        with self._lock:
            if failure := self._failures.pop((key, name), None):
                raise failure
            if name not in self._attempts:
                attempt = _Attempt(audience=set(audience.get()))
                start_thread("image", partial(self._attempt, blueprint, attempt))
                self._attempts[name] = attempt
            self._attempts[name].waiting[key] = turn
            self._attempts[name].audience.update(audience.get())
        raise Postponed("it waits for its image")

    def _attempt(self, blueprint: Blueprint, attempt: _Attempt) -> None:
        name = blueprint.spec.image
        audience.set(attempt.audience)
        failure = None
        try:
            self.get(blueprint)
        except Exception as error:
            failure = error
        with self._lock:
            del self._attempts[name]
            self._failures |= {(key, name): failure for key in attempt.waiting if failure}
        for turn in attempt.waiting.values():
            turn.wake()

    def get(self, blueprint: Blueprint) -> None:
        """Fetches or builds the image on the calling thread, if the engine lacks it."""
        if not self._context.engine.image_id(name := blueprint.spec.image):
            self._build(blueprint) if blueprint.is_built else self._fetch(name, blueprint.spec.platform)
        if not self._context.engine.image_id(name):
            raise ImageError(f"the engine does not list {name} after getting it; correct docker.image")

    def close(self) -> None:
        self._closed = True

    def _progress(self, subject: str, line: str) -> None:
        if self._closed:
            raise Postponed("the leader is ending")
        self._context.reporter.progress(subject, line)

    def _build(self, blueprint: Blueprint) -> None:
        context, name, recipe = self._context, blueprint.spec.image, blueprint.spec.recipe
        assert recipe is not None
        policy, subject, began = context.state.applied.current().policy, f"building {name}", time.monotonic()
        how = Build(
            recipe.platform, arguments=recipe.arguments, timeout=policy.controller["rollout.buildTimeout"]
        )

        try:
            with tempfile.TemporaryDirectory() as folder:
                for path, (content, runs) in {
                    **recipe.files,
                    "Dockerfile": (recipe.steps.encode(), False),
                }.items():
                    (file := Path(folder, path)).parent.mkdir(parents=True, exist_ok=True)
                    file.write_bytes(content)
                    file.chmod(0o755 if runs else 0o644)
                for inner in filter(Path.is_dir, Path(folder).rglob("*")):  # whatever the umask
                    inner.chmod(0o755)
                context.engine.build(
                    folder, name, lambda line: self._progress(subject, policy.redact(line)), how
                )
        except ImageError as error:
            cause, _, log = str(error).partition("\n")
            limit = " (controller.rollout.buildTimeout)" * cause.startswith("it was still running")
            raise ImageError(
                f"can't build the image for packages or docker.build: {cause}{limit}{quoted(policy, log)}"
            ) from None
        finally:
            context.reporter.progress(subject, None)
        made, instance = context.engine.image_id(name), context.state.instance
        parents = {recipe.parent: context.engine.image_id(recipe.parent)} if recipe.parent else {}
        if image_name(blueprint.target.spec, parents, instance.id, instance.salt) != name:
            context.engine.untag(name)
            raise ImageError(f"{recipe.parent} is no longer the image that {name} was to be built on")
        took = time.monotonic() - began
        context.state.events.add(
            context.clock.now(), "action", "", "create image", "done", took, name, image_id=made
        )

    def _fetch(self, name: str, platform: str | None) -> None:
        engine, reporter = self._context.engine, self._context.reporter
        if own := OWN_IMAGE.fullmatch(name):
            if recipe_for(name) is None:
                known = ", ".join(f"sandctl-{recipe}" for recipe in recipes())
                raise ImageError(
                    f"there is no image {name}, and sandctl-* names are never pulled; build it, or use {known}"
                )
            build_recipe(engine, reporter, own[1], name, Build(platform))
            return
        if name == OPENCLAWS_IMAGE:
            raise ImageError(
                f"there is no image {name}, which OpenClaw expects you to build; build it, or set docker.image to sandctl-base"
            )
        subject = f"pulling {name}"
        progress = partial(self._progress, subject)
        try:
            progress("")
            engine.pull(name, progress, platform)
        except ImageError as error:
            raise ImageError(
                f"the image {name} is not on the engine and can't be pulled ({error}); "
                "correct docker.image, build the image, or run `docker login`"
            ) from None
        finally:
            reporter.progress(subject, None)

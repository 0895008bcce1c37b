"""Gets an image onto the engine: the project's own are built from their recipes, others pulled."""

import re
import time
from pathlib import Path

from sandctl.engine.protocol import Engine
from sandctl.errors import ImageError
from sandctl.reconcile.context import Context
from sandctl.reconcile.jobs import step_aside
from sandctl.reporting import Reporter

# Anyone could publish under such a name, so it is never pulled.
_OWN_NAME = re.compile(r"(?:(?:index\.)?docker\.io/)?(?:library/)?sandctl-([\w.-]+)(:[\w.-]+)?(@.*)?")
_FAILURE_SHARED_FOR = 2.0


def recipes() -> dict[str, Path]:
    here = Path(__file__).resolve()
    packaged = here.parents[1] / "recipes"
    folder = packaged if packaged.is_dir() else here.parents[3] / "images"
    return {path.parent.name: path.parent for path in sorted(folder.glob("*/Dockerfile"))}


def recipe_for(image: str) -> str | None:
    own = _OWN_NAME.fullmatch(image)
    return own[1] if own and own[1] in recipes() and not own[3] else None


def build_recipe(engine: Engine, reporter: Reporter, name: str, tag: str) -> None:
    """Its parents first, where they are missing. One that exists is left alone, since sandboxes follow it."""
    parent = re.match(r"FROM (sandctl-([\w-]+):latest)", (recipes()[name] / "Dockerfile").read_text())
    if parent and engine.image_id(parent[1]) is None:
        build_recipe(engine, reporter, parent[2], parent[1])
    subject = f"building {tag}"
    try:
        engine.build(str(recipes()[name]), tag, lambda line: reporter.progress(subject, line))
    except ImageError as error:
        raise ImageError(
            f"can't build {tag}; the engine needs to reach a registry and Debian's packages: {error}"
        ) from None
    finally:
        reporter.progress(subject, None)


class Images:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._failures: dict[str, tuple[float, str]] = {}

    def obtain(self, name: str) -> None:
        """Sandboxes that need one image wait for one attempt, and share its failure."""
        step_aside()
        asked_at = time.monotonic()
        with self._context.state.locks.image(name):
            if self._context.engine.image_id(name):
                return
            failed_at, message = self._failures.get(name, (0.0, ""))
            if message and failed_at > asked_at - _FAILURE_SHARED_FOR:
                raise ImageError(message)
            try:
                self._fetch(name)
            except ImageError as error:
                self._failures[name] = time.monotonic(), str(error)
                raise

    def _fetch(self, name: str) -> None:
        engine, reporter = self._context.engine, self._context.reporter
        if own := _OWN_NAME.fullmatch(name):
            if recipe_for(name) is None:
                known = ", ".join(f"sandctl-{recipe}" for recipe in recipes())
                raise ImageError(
                    f"there is no image {name}, and sandctl-* names are never pulled; build it, or use {known}"
                )
            build_recipe(engine, reporter, own[1], name)
            return
        subject = f"pulling {name}"

        def progress(line: str) -> None:
            self._context.check_open()
            reporter.progress(subject, line)

        try:
            progress("")
            engine.pull(name, progress)
        except ImageError as error:
            raise ImageError(
                f"the image {name} is not on the engine and can't be pulled ({error}); "
                "correct docker.image, build the image, or run `docker login`"
            ) from None
        finally:
            reporter.progress(subject, None)

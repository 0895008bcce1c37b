"""sandctl's own images, and building one from its recipe."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sandctl_policy
from sandctl.engine.protocol import Engine
from sandctl.errors import ImageError
from sandctl.reporting import Reporter
from sandctl_policy.spec import OWN_IMAGE

_PACKAGE = Path(__file__).resolve().parents[1]


def recipes() -> dict[str, Path]:
    packaged = _PACKAGE / "recipes"
    folder = packaged if packaged.is_dir() else _PACKAGE.parents[1] / "images"
    return {path.parent.name: path.parent for path in sorted(folder.glob("*/Dockerfile"))}


def recipe_for(image: str) -> str | None:
    own = OWN_IMAGE.fullmatch(image)
    return own[1] if own and own[1] in recipes() and not own[3] else None


def build_recipe(engine: Engine, reporter: Reporter, name: str, tag: str) -> None:
    """Its parents first, where they are missing. One that exists is left alone, since sandboxes follow it."""
    parent = re.match(r"FROM (sandctl-([\w-]+):latest)", (recipes()[name] / "Dockerfile").read_text())
    if parent and engine.image_id(parent[1]) is None:
        build_recipe(engine, reporter, parent[2], parent[1])
    subject = f"building {tag}"
    try:
        with _context(name) as folder:
            engine.build(str(folder), tag, lambda line: reporter.progress(subject, line))
    except ImageError as error:
        raise ImageError(
            f"can't build {tag}; the engine needs to reach a registry and Debian's packages: {error}"
        ) from None
    finally:
        reporter.progress(subject, None)


@contextmanager
def _context(name: str) -> Iterator[Path]:
    if name != "controller":
        yield recipes()[name]
        return
    from importlib.metadata import distribution

    # This very installation goes in, since a package of this name on an index could be anyone's.
    installed = distribution("sandctl")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(shutil.copytree(recipes()[name], Path(temporary, name)))
        needs = (line.partition(";") for line in installed.requires or ())
        wanted = (need for need, _, extra in needs if not extra or "kubernetes" in extra)
        (folder / "requirements.txt").write_text("\n".join(wanted))
        for package in (_PACKAGE, Path(sandctl_policy.__file__).parent):
            shutil.copytree(
                package, folder / "packages" / package.name, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copytree(recipes()[name].parent, folder / "packages/sandctl/recipes", dirs_exist_ok=True)
        (record := folder / f"packages/sandctl-{installed.version}.dist-info").mkdir()
        (record / "METADATA").write_text(installed.read_text("METADATA") or "", encoding="utf-8")
        for path in folder.rglob("*"):  # whatever the caller's umask, the image's user must read them
            path.chmod(0o755 if path.is_dir() else 0o644)
        yield folder

"""sandctl's own images, and building one from its recipe."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import sandctl_policy
from sandctl.engine.protocol import PLAIN_BUILD, Build, Engine
from sandctl.errors import ImageError
from sandctl.reporting import Reporter
from sandctl_policy.spec import OWN_IMAGE

_PACKAGE = Path(__file__).resolve().parents[1]
_PARENT = re.compile(r"\AFROM sandctl-([\w-]+):latest")
CLAUDE_VERSION = "CLAUDE_CODE_VERSION"


def recipes() -> dict[str, Path]:
    packaged = _PACKAGE / "recipes"
    folder = packaged if packaged.is_dir() else _PACKAGE.parents[1] / "images"
    return {path.parent.name: path.parent for path in sorted(folder.glob("*/Dockerfile"))}


def recipe_for(image: str) -> str | None:
    own = OWN_IMAGE.fullmatch(image)
    return own[1] if own and own[1] in recipes() and not own[3] else None


def arguments_of(name: str) -> set[str]:
    """The ARGs of a recipe and of its parents."""
    parent = _parent_of(name)
    return _own_arguments(name) | (arguments_of(parent) if parent else set())


def build_recipe(engine: Engine, reporter: Reporter, name: str, tag: str, how: Build = PLAIN_BUILD) -> None:
    """Builds the recipe, after any parent that is missing.

    A parent that exists is not rebuilt, since that would recreate the sandboxes that use it.
    """
    parent_tag = None
    if parent := _parent_of(name):
        if how.platform or how.pull or arguments_of(parent) & set(how.arguments):
            # These options change the parent too, so this build gets one of its own.
            parent_tag = "-".join([f"sandctl-{parent}:for", name, *(how.platform or "").split("/")[1:]])
            build_recipe(engine, reporter, parent, parent_tag, how)
        elif engine.image_id(usual := f"sandctl-{parent}:latest") is None:
            build_recipe(engine, reporter, parent, usual)
    arguments = {key: value for key, value in how.arguments.items() if key in _own_arguments(name)}
    # sandctl's own names are never pulled.
    how = replace(how, pull=how.pull and not parent, arguments=arguments)
    subject = f"building {tag}"
    try:
        with _context(name, parent_tag) as folder:
            engine.build(str(folder), tag, lambda line: reporter.progress(subject, line), how)
    except ImageError as error:
        raise ImageError(f"can't build {tag}; {_advice(str(error), how)}: {error}") from None
    finally:
        reporter.progress(subject, None)


def _advice(error: str, how: Build) -> str:
    if how.platform and "exec format error" in error.lower():
        return f"the engine needs an emulator, such as QEMU's, to run programs for {how.platform}"
    if "ETARGET" in error and CLAUDE_VERSION in how.arguments:
        return f"there is no Claude Code {how.arguments[CLAUDE_VERSION]}"
    return "the engine needs to reach an image registry, and the packages that the recipe installs"


def _steps(name: str) -> str:
    return (recipes()[name] / "Dockerfile").read_text("utf-8")


def _parent_of(name: str) -> str | None:
    found = _PARENT.match(_steps(name))
    return found[1] if found else None


def _own_arguments(name: str) -> set[str]:
    return set(re.findall(r"^ARG (\w+)", _steps(name), re.MULTILINE))


@contextmanager
def _context(name: str, parent_tag: str | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for path in recipes()[name].iterdir():
            shutil.copyfile(path, folder / path.name)
        if parent_tag:
            (folder / "Dockerfile").write_text(_PARENT.sub(f"FROM {parent_tag}", _steps(name)), "utf-8")
        if name == "controller":
            _add_installation(folder)
        yield folder


def _add_installation(folder: Path) -> None:
    """Copies this installation of sandctl into the build, since a package of that name on an index could be anyone's."""
    from importlib.metadata import distribution

    installed = distribution("sandctl")
    needs = (line.partition(";") for line in installed.requires or ())
    wanted = (
        need
        for need, _, extra in needs
        if not extra or extra.split()[-1].strip("'\"") in ("kubernetes", "api")
    )
    (folder / "requirements.txt").write_text("\n".join(wanted))
    for package in (_PACKAGE, Path(sandctl_policy.__file__).parent):
        shutil.copytree(
            package, folder / "packages" / package.name, ignore=shutil.ignore_patterns("__pycache__")
        )
    shutil.copytree(recipes()["controller"].parent, folder / "packages/sandctl/recipes", dirs_exist_ok=True)
    (record := folder / f"packages/sandctl-{installed.version}.dist-info").mkdir()
    (record / "METADATA").write_text(installed.read_text("METADATA") or "", encoding="utf-8")
    for path in folder.rglob("*"):  # whatever the caller's umask, the image's user must read them
        path.chmod(0o755 if path.is_dir() else 0o644)

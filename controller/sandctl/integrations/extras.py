"""An adapter's framework is an optional dependency, so its absence needs an error that names the fix."""

from importlib.util import find_spec


def require_extra(package: str, extra: str) -> None:
    if find_spec(package) is None:
        raise ModuleNotFoundError(f"this adapter needs {package}; install sandctl[{extra}]", name=package)

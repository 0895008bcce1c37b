"""`${VAR}` in values, filled from the process, then `.env`, then the file's own `env` block."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property

from sandctl_policy.errors import PolicyError
from sandctl_policy.reading.files import Files
from sandctl_policy.tree import Node, Source

_REFERENCE = re.compile(r"\$(\$?)\{([A-Z_][A-Z0-9_]*)\}")


def names_in(text: str) -> list[str]:
    return [name for escaped, name in _REFERENCE.findall(text) if not escaped]


class Variables:
    def __init__(
        self, environ: Mapping[str, str], dotenv: str | None, block: Node | None, files: Files
    ) -> None:
        self._environ = environ
        self._dotenv_path = dotenv
        self._files = files
        flat = block.value if block and isinstance(block.value, dict) else {}
        nested = flat["vars"].value if "vars" in flat and isinstance(flat["vars"].value, dict) else {}
        self._block = {
            name: node.value if isinstance(node.value, str) else node.text or json.dumps(node.value)
            for name, node in (nested | flat).items()
            if isinstance(node.value, str | int | float)
        }
        self._block_nodes = nested | flat
        self.used: dict[str, str] = {}

    @cached_property
    def _dotenv(self) -> Mapping[str, str | None]:
        # It is read only when a variable is looked up, so a project's own .env is otherwise left alone.
        return _entries(self._files.text(self._dotenv_path, Source()) if self._dotenv_path else None)

    def get(self, name: str) -> str | None:
        """None when it is unset or blank everywhere."""
        value = (
            _filled(self._environ.get(name))
            or _filled(self._dotenv.get(name))
            or _filled(self._block.get(name))
        )
        if value is not None:
            self.used[name] = value
        return value

    def files_holding(self, name: str) -> Iterator[str]:
        """The files that hold the variable's present value, even if the process's environment supplied it."""
        if (value := self.used.get(name)) is None:
            return
        with suppress(PolicyError):
            # A separate `Files` reads it, so that a project's own .env does not become part of the policy.
            if self._dotenv_path and _entries(Files().text(self._dotenv_path, Source())).get(name) == value:
                yield self._dotenv_path
        if self._block.get(name) == value and (file := self._block_nodes[name].source.file):
            yield file

    def fill(self, text: str, source: Source) -> str:
        """One pass. A reference to an unset variable stays as written."""

        def value(match: re.Match[str]) -> str:
            found = match[0][1:] if match[1] else self.get(match[2]) or match[0]
            self._files.budget.spend(len(found), source)
            return found

        return _REFERENCE.sub(value, text)


def _entries(dotenv: str | None) -> Mapping[str, str | None]:
    if not dotenv:
        return {}
    from dotenv.parser import parse_stream

    return {entry.key: entry.value for entry in parse_stream(io.StringIO(dotenv)) if entry.key}


def _filled(value: str | None) -> str | None:
    return value if value and value.strip() else None

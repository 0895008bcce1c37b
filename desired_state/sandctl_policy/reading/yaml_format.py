"""YAML, built from PyYAML's events: its own loader follows YAML 1.1, where `off` is a boolean
and `10:10` is 610, and it neither bounds aliases nor notices a key given twice.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import yaml

from sandctl_policy.errors import Fault, PolicyError, key_only
from sandctl_policy.reading.limits import MOST_LEVELS, Budget, check_depth
from sandctl_policy.tree import Node, Source

_WORDS = {
    spelling: value
    for word, value in {"null": None, "~": None, "": None, "true": True, "false": False}.items()
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}|0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {None, "!", *(_TAG + name for name in ("str", "int", "float", "bool", "null", "map", "seq"))}


class _Built(NamedTuple):
    node: Node
    size: int  # roughly the bytes it would take with its aliases written out
    height: int


def parse_yaml(text: str, path: str, budget: Budget, depth: int, faults: list[Fault]) -> Node | None:
    """None for a file that holds no document. A fault that leaves the rest readable is added to `faults`, not raised."""
    try:
        events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        return _Builder(events, path, budget, faults).run(depth)
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        line = min(error.problem_mark.line, len(lines) - 1) if error.problem_mark else 0
        problem = f"{error.problem}"
        if "nesting depth" in problem:  # libyaml reads ahead, and can meet its own, higher limit first
            check_depth(MOST_LEVELS + 1, Source(path, line + 1))
        if error.context and error.context_mark:
            problem += f" ({error.context}, from line {error.context_mark.line + 1})"
        if re.match(r" *\t", lines[line]):
            problem = "a tab is used to indent; indent with spaces"
        elif "${" in lines[line]:
            problem += "; inside [] or {}, put a ${VARIABLE} in quotes"
        raise PolicyError.at(Source(path, line + 1), f"not valid YAML: {problem}") from None
    except yaml.YAMLError:
        control = re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]", text)
        source = Source(path, text.count("\n", 0, control.start()) + 1 if control else None)
        raise PolicyError.at(source, "not valid YAML: remove the control character") from None


def _scalar(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text, 0 if text[:2] in ("0o", "0x") else 10)
    return float(text) if _FLOAT.fullmatch(text) else text


class _Builder:
    def __init__(self, events: Iterator[Any], path: str, budget: Budget, faults: list[Fault]) -> None:
        self._events = events
        self._path = path
        self._budget = budget
        self._anchors: dict[str, _Built] = {}
        self._faults = faults

    def run(self, depth: int) -> Node | None:
        root = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._build(event, depth).node
                if root is not None and node.value is not None:
                    raise PolicyError.at(node.source, "a second YAML document starts here; keep only one")
                root = node if node.value is not None else root
        return root

    def _build(self, event: Any, depth: int) -> _Built:
        source = Source(self._path, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", source, depth)
        if event.tag not in _KNOWN_TAGS:
            # The message never shows a tag or an alias, since it may be a password that starts with ! or *.
            raise PolicyError.at(
                source, "this YAML tag is not supported; remove it, or quote a value that starts with !"
            )
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag in ("!", _TAG + "str") or (event.tag is None and not event.implicit[0])
            value = event.value if is_text else _scalar(event.value)
            built = _Built(Node(value, source, event.value), len(event.value) + 2, 0)
        else:
            check_depth(depth + 1, source)
            parts = []
            while not isinstance(inner := next(self._events), yaml.CollectionEndEvent):
                parts.append(self._build(inner, depth + 1))
            nodes = [part.node for part in parts]
            value = self._mapping(nodes) if isinstance(event, yaml.MappingStartEvent) else nodes
            height = 1 + max((part.height for part in parts), default=0)
            built = _Built(Node(value, source), 2 + sum(part.size for part in parts), height)
        if event.anchor:
            self._anchors[event.anchor] = built
        return built

    def _alias(self, name: str, source: Source, depth: int) -> _Built:
        if name not in self._anchors:
            raise PolicyError.at(
                source, "this alias names no finished anchor; quote a value that starts with *"
            )
        built = self._anchors[name]
        self._budget.spend(built.size, source)
        check_depth(depth + built.height, source)
        return built

    def _mapping(self, nodes: list[Node]) -> dict[str, Node]:
        own: dict[str, Node] = {}
        inherited: dict[str, Node] = {}
        for key, child in zip(nodes[::2], nodes[1::2], strict=True):
            if key.text is None:
                self._faults.append(
                    Fault(key.source, "a key must be plain text; quote a value that starts with {")
                )
            elif key.text == "<<":
                for parent in child.value if isinstance(child.value, list) else [child]:
                    if isinstance(parent.value, dict):
                        inherited = parent.value | inherited
                    else:
                        self._faults.append(Fault(key.source, "<< takes a mapping, or a list of mappings"))
            elif key.text in own:
                first = own[key.text].source.line
                self._faults.append(
                    Fault(key.source, f"{key_only(key.text)} is given twice (also on line {first}); keep one")
                )
            else:
                own[key.text] = replace(child, source=key.source)
        return inherited | own

"""Which of a cluster's nodes a Pod may run on, and what they pull its image with."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sandctl_policy.errors import Fault
from sandctl_policy.sections import ControllerSettings
from sandctl_policy.tree import Node, Source, Unresolved

NODE_SELECTOR = "controller.kubernetes.nodeSelector"
TOLERATIONS = "controller.kubernetes.tolerations"
PULL_SECRETS = "controller.kubernetes.imagePullSecrets"
PLACEMENT_KEYS = (NODE_SELECTOR, TOLERATIONS, PULL_SECRETS)

_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"(?=[^/]{1,253}(/|$))[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*"
# Each is a pattern, and what to say where it is not met.
_LABEL = f"({_DOMAIN}/)?{_WORD}", "a label's name, such as pool or example.org/pool"
_VALUE = (
    f"({_WORD})?",
    "up to 63 letters, digits, dots, dashes and underscores, with a letter or digit at each end",
)
_SECRET = _DOMAIN, "a Secret's name, of lower-case letters, digits, dots and dashes"
_TOLERATION = {
    "key": (f"({_LABEL[0]})?", _LABEL[1]),
    "operator": ("|Equal|Exists", "Equal or Exists"),
    "value": _VALUE,
    "effect": ("|NoSchedule|PreferNoSchedule|NoExecute", "NoSchedule, PreferNoSchedule or NoExecute"),
}


@dataclass(frozen=True)
class Toleration:
    """An empty `key` or `effect` stands for any, and so does a `value` of None."""

    key: str
    value: str | None
    effect: str
    seconds: int | None

    @classmethod
    def of(cls, given: dict[str, Any]) -> Toleration:
        value = None if given.get("operator") == "Exists" else given.get("value", "")
        return cls(given.get("key", ""), value, given.get("effect", ""), given.get("tolerationSeconds"))

    def __str__(self) -> str:
        """As kubectl spells a taint."""
        taint = f"{self.key or '*'}={'*' if self.value is None else self.value}:{self.effect or '*'}"
        return taint if self.seconds is None else f"{taint} for {self.seconds}s"


@dataclass(frozen=True)
class Placement:
    labels: tuple[tuple[str, str], ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    pull_secrets: tuple[str, ...] = ()

    @classmethod
    def of(cls, controller: ControllerSettings) -> Placement:
        secrets = controller["kubernetes.imagePullSecrets"]
        return cls(
            tuple(sorted(controller["kubernetes.nodeSelector"].items())),
            tuple(sorted(set(map(Toleration.of, controller["kubernetes.tolerations"])), key=str)),
            tuple(sorted({entry if isinstance(entry, str) else entry["name"] for entry in secrets})),
        )

    def fields(self) -> dict[str, list[str]]:
        """The placement settings that are set, by policy key."""
        fields = {
            NODE_SELECTOR: [f"{name}={value}" for name, value in self.labels],
            TOLERATIONS: list(map(str, self.tolerations)),
            PULL_SECRETS: list(self.pull_secrets),
        }
        return {key: entries for key, entries in fields.items() if entries}


def platform_labels(platform: str | None) -> dict[str, str]:
    """The labels of a node that runs such images. None of them names a variant."""
    return (
        dict(zip(("kubernetes.io/os", "kubernetes.io/arch"), platform.split("/"), strict=False))
        if platform
        else {}
    )


def placement_faults(controller: ControllerSettings) -> Iterator[Fault]:
    """Finds mistakes now that the cluster would otherwise refuse only when the next Pod is needed."""
    for name, node in controller.nodes["kubernetes.nodeSelector"].value.items():
        yield from _unless(_LABEL, name, node.source)
        yield from _unless(_VALUE, node.value, node.source)
    for entry in controller.nodes["kubernetes.imagePullSecrets"].value:
        if isinstance((node := entry.get("name") or entry).value, str):
            yield from _unless(_SECRET, node.value, node.source)
    for node in controller.nodes["kubernetes.tolerations"].value:
        faults = [
            fault
            for name, form in _TOLERATION.items()
            if (part := node.get(name))
            for fault in _unless(form, part.value, part.source)
        ]
        yield from faults or _contradictions(node)


def _unless(form: tuple[str, str], text: str, source: Source) -> Iterator[Fault]:
    if not isinstance(text, Unresolved) and not re.fullmatch(form[0], text, re.ASCII):
        yield Fault(source, f"expected {form[1]}")


def _contradictions(toleration: Node) -> Iterator[Fault]:
    if any(isinstance(part.value, Unresolved) for _, part in toleration.leaves()):
        return
    if toleration.at("operator") == "Exists" and toleration.at("value"):
        yield Fault(toleration.source, "Exists takes no value; remove it, or use the operator Equal")
    if toleration.at("operator") != "Exists" and not toleration.at("key"):
        yield Fault(toleration.source, "give it a key, or use the operator Exists for every taint")
    if toleration.get("tolerationSeconds") and toleration.at("effect") != "NoExecute":
        yield Fault(toleration.source, "tolerationSeconds needs the effect NoExecute")

"""One Protocol for container engines, and an adapter for each.

Adapters are slow to import, so only the chosen one is.
"""

from collections.abc import Callable
from importlib.util import find_spec

from sandctl.engine.protocol import Engine, Owner
from sandctl.errors import EngineError
from sandctl_policy.sections import ControllerSettings


def local() -> Engine:
    """Docker or Podman, which also builds images for a cluster."""
    from sandctl.engine.docker.adapter import DockerEngine

    return DockerEngine()


def connect(owner: Owner, settings: Callable[[], ControllerSettings]) -> Engine:
    """The engine that the controller's `settings` choose. No request is made until its first call."""
    if settings()["backend"] != "kubernetes":
        return local()
    if find_spec("kubernetes") is None:
        raise EngineError(
            "controller.backend is kubernetes, and its client is missing; install sandctl again with that extra: "
            "`pip install '.[kubernetes]'`"
        )
    from sandctl.engine.kubernetes.adapter import KubernetesEngine

    return KubernetesEngine(owner, settings)

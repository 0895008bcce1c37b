"""One Protocol for container engines, and an adapter for each."""

from sandctl.engine.protocol import Engine


def connect() -> Engine:
    """No request is made until the first call."""
    from sandctl.engine.docker.adapter import DockerEngine  # slow to import

    return DockerEngine()

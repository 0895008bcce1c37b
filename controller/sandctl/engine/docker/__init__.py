"""The adapter for Docker's API, which Podman serves too."""

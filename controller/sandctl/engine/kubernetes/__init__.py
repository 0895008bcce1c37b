"""The engine Protocol on a Kubernetes namespace."""

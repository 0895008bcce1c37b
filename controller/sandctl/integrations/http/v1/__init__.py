"""The routes under /v1, which mirror the Python API."""

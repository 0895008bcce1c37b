"""E2B's protocol, for its unmodified SDKs."""

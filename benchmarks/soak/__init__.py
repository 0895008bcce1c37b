"""Sandboxes under constant use and random mishaps. scripts/soak runs it."""

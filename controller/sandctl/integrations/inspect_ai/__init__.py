"""Inspect AI's sandbox type `sandctl`. Inspect finds it by an entry point."""

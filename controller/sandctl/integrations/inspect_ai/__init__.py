"""Inspect AI's sandbox type `sandctl`. Inspect finds it by an entry point."""

from sandctl.integrations.extras import require_extra

require_extra("inspect_ai", "inspect")

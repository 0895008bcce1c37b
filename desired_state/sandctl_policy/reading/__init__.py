"""From files on disk to one tree of values: formats, includes and variables."""

"""The same commands and file calls by plain execs and `sh`, for images with no Python, and for terminals.

Callers' text only ever reaches these scripts as arguments.
"""

"""Raises the limit on descriptors. Each sandbox needs several, and the usual soft limit is 1,024, or 256 on macOS."""

import resource
from contextlib import suppress

# The second is the most that some releases of macOS give, whatever their hard limit says.
_WANTED = (65536, 10240)


def raise_descriptor_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or soft >= allowed:
            return
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return

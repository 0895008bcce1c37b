"""Runs each line of stdin as a command through E2B's SDK, and answers in the lines of /v1's streams."""

import json
import sys
from functools import cache

from e2b import CommandExitException, Sandbox

LIFETIME = 24 * 3600


def _say(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


@cache
def _sandbox() -> Sandbox:
    found = Sandbox.list().next_items()
    return (
        Sandbox.connect(found[0].sandbox_id, timeout=LIFETIME) if found else Sandbox.create(timeout=LIFETIME)
    )


def main() -> None:
    for command in sys.stdin:
        try:
            ran = _sandbox().commands.run(command, on_stdout=lambda text: _say(stream="stdout", text=text))
            _say(exitCode=ran.exit_code)
        except CommandExitException as error:
            _say(exitCode=error.exit_code)
        except Exception as error:  # the SDK lets its transports' own errors through
            _say(code=type(error).__name__, detail=str(error))


if __name__ == "__main__":
    main()

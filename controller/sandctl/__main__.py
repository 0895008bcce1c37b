"""The program's entry point."""

import gc
import sys

_INTERRUPTED = 130


def run() -> None:
    try:
        # A tenth of a short command's time otherwise goes to collecting garbage among its imports.
        gc.set_threshold(50_000)
        from sandctl.cli import thin

        if (status := thin.run(sys.argv[1:])) is not None:
            sys.exit(status)
        from sandctl.cli.main import main

        main()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except RuntimeError as error:  # Python 3.11 wraps an interrupt that comes while it makes a class
        if not isinstance(error.__cause__, KeyboardInterrupt):
            raise
        sys.exit(_INTERRUPTED)
    finally:
        gc.freeze()


if __name__ == "__main__":
    run()

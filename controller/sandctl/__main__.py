"""The program's entry point."""

import atexit
import gc


def run() -> None:
    # A tenth of a short command's time otherwise goes to collecting garbage among its imports.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    from sandctl.cli.main import main

    main()


if __name__ == "__main__":
    run()

"""Commands and files in a container: over one long-lived stream, or by plain execs where it has no Python."""

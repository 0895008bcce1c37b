"""The watcher: what wakes it, its loop, and how other processes talk to it."""

"""What is in a sandbox's storage: reaching it, its snapshots, filling it, moving it, and its limit."""

"""What should exist: reads a policy, checks it, and resolves it to sandboxes. Knows no engine."""

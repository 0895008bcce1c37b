"""Keeps AI-agent sandboxes in the state that one policy file declares."""

"""A sandbox's files as a whole: reading them, keeping copies, comparing those, and putting one back."""

"""The keys of a policy, and the checking of a tree against them."""

"""Which attention backends there are, and how one is chosen."""

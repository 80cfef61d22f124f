"""What a user can set. This imports neither FastAPI nor Ray."""

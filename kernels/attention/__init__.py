"""What an attention backend is, and how one is chosen."""

"""Ranks that serve one model together: who holds what, and what moves between them."""

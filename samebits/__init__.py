"""LLM serving that gives the same bits for the same request."""

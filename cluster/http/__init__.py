"""OpenAI's protocol, on FastAPI."""

"""From prompts to requests and from updates to answers. HTTP and `LLM` share it, so it needs no server."""

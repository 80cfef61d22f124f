"""From prompts to checked requests, and from updates to answers. HTTP and `LLM` share it."""

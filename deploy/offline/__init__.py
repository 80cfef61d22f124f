"""`LLM`: generation from Python, in this process or on Ray."""

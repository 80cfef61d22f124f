"""The form of an assistant's turn: reasoning, then content or tool calls. Plain text in, plain data out."""

"""How much one request may ask for. Each limit is far above real use."""

MAX_CHOICES = 1024  # `n`
MAX_PROMPTS = 2048
MAX_ANSWERS = 4096  # prompts times `n`
# Each answer's request carries its own prompt, biases and grammar to a replica. This bounds their sum.
MAX_COPIED = 2**24
MAX_BIASES = 1024
MAX_ALLOWED_TOKENS = 2**16
MAX_STOPS = 256  # strings, and as many token ids and bad words
MAX_STOP_CHARACTERS = 1024
MAX_BAD_WORD_CHARACTERS = 128
MAX_SALT_CHARACTERS = 1024
MAX_GRAMMAR_CHARACTERS = 256 * 2**10
MAX_SCHEMA_DEPTH = 64

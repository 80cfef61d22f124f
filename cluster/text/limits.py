"""How much one request may ask for. Each limit is far above real use."""

from samebits.kernels.errors import RequestError

MAX_CHOICES = 1024  # `n`
MAX_PROMPTS = 2048
MAX_ANSWERS = 4096  # prompts times `n`
# Each answer's request carries its own prompt, biases and grammar to a replica. This bounds their sum.
MAX_COPIED = 2**24
MAX_BIASES = 1024
MAX_STOPS = 256  # strings, and as many token ids
MAX_STOP_CHARACTERS = 1024
MAX_SALT_CHARACTERS = 1024
MAX_TEXT_CHARACTERS = 8 * 2**20
# No text that fits a context has tokens this long on average, so a longer one need not be tokenized.
MAX_CHARACTERS_PER_TOKEN = 64
MAX_GRAMMAR_CHARACTERS = 256 * 2**10
MAX_SCHEMA_DEPTH = 64


def at_most(limit: int, count: int, what: str, param: str) -> None:
    if count > limit:
        raise RequestError(f"`{param}` has {count} {what}, and the limit is {limit}. Send fewer.", param)

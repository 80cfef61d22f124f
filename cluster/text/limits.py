"""How long a text may be, and the refusal of anything that has too many parts."""

from samebits.errors import RequestError

MAX_TEXT_CHARACTERS = 8 * 2**20
# No text that fits a context has tokens this long on average, so a longer one need not be tokenized.
MAX_CHARACTERS_PER_TOKEN = 64


def at_most(limit: int, count: int, what: str, param: str) -> None:
    if count > limit:
        raise RequestError(f"`{param}` has {count} {what}, and the limit is {limit}. Send fewer.", param)

"""The state of one request inside a replica."""

import hashlib
from array import array

from samebits.workers.messages import Request, TokenLogprobs


class Sequence:
    """`computed` and `scored` count what has been scheduled, so they include the step in flight. `tokens` and
    `prompt_logprobs` hold only what has come back."""

    __slots__ = (
        "_keys",
        "batch_index",
        "blocks",
        "cached_tokens",
        "computed",
        "finished",
        "id",
        "positions",
        "prompt_length",
        "prompt_logprobs",
        "sampling",
        "scored",
        "sealed",
        "tokens",
    )

    def __init__(self, request: Request) -> None:
        self.id = request.id
        self.sampling = request.sampling
        self.tokens = list(request.prompt)
        self.prompt_length = len(self.tokens)
        # The most positions that it can need: the last token of an answer is never fed back.
        self.positions = self.prompt_length + max(self.sampling.max_tokens - 1, 0)
        self.computed = 0
        # Prompt positions from this one on must still give the logprob of the token after them.
        self.scored = self.prompt_length - 1 if self.sampling.prompt_logprobs is None else 0
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.blocks = array("i")
        self.sealed = 0  # leading blocks that came from the prefix cache or were offered to it
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.batch_index = 0  # its place in the last batch that held it
        self.finished = False
        self._keys: list[bytes] = []

    @property
    def skippable(self) -> int:
        """How many leading positions may come from the prefix cache, because nobody needs their logits."""
        return self.scored if self.scored < self.prompt_length - 1 else len(self.tokens) - 1

    def block_key(self, index: int, block_size: int) -> bytes:
        """A SHA-256 chain over every token up to the end of a full block."""
        keys = self._keys
        while len(keys) <= index:
            start = len(keys) * block_size
            tokens = array("i", self.tokens[start : start + block_size])
            keys.append(hashlib.sha256((keys[-1] if keys else b"") + tokens.tobytes()).digest())
        return keys[index]

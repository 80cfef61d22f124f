"""The state of one request inside a replica."""

import hashlib
from array import array

from samebits.workers.grammars import GrammarState
from samebits.workers.messages import Request, TokenLogprobs
from samebits.workers.scheduling.ngram import NgramDrafter
from samebits.workers.scheduling.sampling_state import Bias, TokenCounts, pack_settings


class Sequence:
    """`computed` and `scored` count what has been scheduled, so they include the step in flight. `tokens` and
    `prompt_logprobs` hold only what has come back."""

    __slots__ = (
        "_biases",
        "_keys",
        "_token_counts",
        "batch_index",
        "blocks",
        "cached_tokens",
        "computed",
        "cut",
        "draft",
        "drafter",
        "expected",
        "finished",
        "first_stop",
        "grammar_state",
        "id",
        "masked",
        "parent",
        "positions",
        "priority",
        "promised",
        "prompt_key",
        "prompt_length",
        "prompt_logprobs",
        "sampling",
        "scored",
        "sealed",
        "settings",
        "starting",
        "state",
        "state_at",
        "stop_token_ids",
        "tables",
        "tokens",
    )

    def __init__(
        self, request: Request, grammar_state: GrammarState | None = None, drafter: NgramDrafter | None = None
    ) -> None:
        self.id = request.id
        self.priority = request.priority
        self.parent = request.priority, request.id if request.parent is None else request.parent
        self.sampling = request.sampling
        self.settings = pack_settings(self.sampling)
        self.grammar_state = grammar_state
        self.masked = 0  # while its grammar is slow: the position that it may draw
        self.drafter = drafter
        self.expected = request.expected
        self.draft: list[int] = []  # a guess at what follows `tokens`
        self.tokens = [*request.prompt, *request.answered]
        self.prompt_length = len(request.prompt)
        # Nothing can follow the end of a grammar.
        self.stop_token_ids = {
            *self.sampling.stop_token_ids,
            *(grammar_state.grammars.end_tokens if grammar_state else ()),
        }
        # The first position that may hold a stop token.
        self.first_stop = self.prompt_length + self.sampling.min_tokens
        # The most positions that it can need: the last token of an answer is never fed back.
        self.positions = self.prompt_length + max(self.sampling.max_tokens - 1, 0)
        self.computed = 0
        # Prompt positions from this one on must still give the logprob of the token after them.
        scoring = self.sampling.prompt_logprobs is not None and len(request.answered) == 0
        self.scored = 0 if scoring else self.prompt_length - 1
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.blocks = array("i")
        self.tables = [self.blocks]  # one for each group of layers
        self.state: list[int] = []  # the blocks of its recurrent state
        self.state_at = 0  # the positions that this covers
        self.cut = 0  # if above 0, its prefill stops there until its state has been cached
        self.sealed = 0  # leading blocks that came from the prefix cache or were offered to it
        self.promised = 0  # leading blocks that others may wait for
        self.starting = False  # until the tokens that it was admitted with have come back
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.batch_index = 0  # its place in the last batch that held it
        self.finished = False
        self._keys = [_chain_start(request.cache_salt)]
        # Equal for sequences that need the very same of their prompts.
        self.prompt_key = (
            hashlib.sha256(self._keys[0] + array("i", request.prompt).tobytes()).digest(),
            self.sampling.prompt_logprobs if scoring else None,
        )
        self._biases: dict[bool, Bias] = {}
        self._token_counts: TokenCounts | None = None

    @property
    def skippable(self) -> int:
        """How many leading positions may come from the prefix cache, because nobody needs their logits."""
        return self.scored if self.scored < self.prompt_length - 1 else len(self.tokens) - 1

    def block_key(self, index: int, block_size: int) -> bytes:
        """A SHA-256 chain over the salt and every token up to the end of a full block."""
        keys = self._keys
        while len(keys) <= index + 1:
            start = (len(keys) - 1) * block_size
            tokens = array("i", self.tokens[start : start + block_size])
            keys.append(hashlib.sha256(keys[-1] + tokens.tobytes()).digest())
        return keys[index + 1]

    def prefix_key(self, length: int, block_size: int) -> bytes:
        """Like `block_key`, for any number of tokens."""
        full = length // block_size
        rest = array("i", self.tokens[full * block_size : length])
        return hashlib.sha256(self.block_key(full - 1, block_size) + rest.tobytes() + b".").digest()

    def bias_at(self, position: int) -> Bias:
        # With a grammar, it is the mask that holds back the stop tokens.
        may_stop = position >= self.first_stop or self.grammar_state is not None
        if may_stop not in self._biases:
            self._biases[may_stop] = Bias(self.sampling, may_stop=may_stop)
        return self._biases[may_stop]

    def token_counts(self) -> TokenCounts:
        if self._token_counts is None:
            self._token_counts = TokenCounts(self.tokens[: self.prompt_length], self.sampling)
        self._token_counts.catch_up(self.tokens)
        return self._token_counts


def _chain_start(salt: str | None) -> bytes:
    if salt is None:
        return bytes(32)
    # Another hash than the chain's, so that no salt can pass for a block of somebody's tokens.
    return hashlib.blake2s(salt.encode(errors="surrogatepass")).digest()

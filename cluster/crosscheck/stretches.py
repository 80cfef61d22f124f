"""What one replica gave of an answer, and the request that makes another give it again."""

import hashlib
from array import array
from dataclasses import dataclass, replace
from typing import NamedTuple

from samebits.cluster.routing import wire
from samebits.cluster.routing.replica import Replica
from samebits.workers.messages import Request, Sampling, Update

_STRETCH_BYTES = 2048  # beside its lists
_LISTED_BYTES = 128  # a bias, or at most that for a token id in a tuple


class Run(NamedTuple):
    """A replica from one of its starts until it ends."""

    replica: Replica
    restarts: int

    @staticmethod
    def of(replica: Replica) -> "Run":
        return Run(replica, replica.restarts)

    @property
    def rank(self) -> int:
        return self.replica.rank

    @property
    def alive(self) -> bool:
        return self.replica.state == "ready" and self.replica.restarts == self.restarts


class Transcript:
    """A request's updates, in a form that does not depend on how they were cut. Logprobs are only hashed."""

    def __init__(self) -> None:
        self.token_ids = array("I")
        self.scored_prompt = False
        self.cached_tokens = 0
        self.error: str | None = None
        self._logprobs = hashlib.sha256()

    def hear(self, update: Update) -> None:
        self.token_ids.fromlist(update.token_ids)
        self.scored_prompt |= bool(update.prompt_logprobs)
        self.cached_tokens += update.cached_tokens
        self.error = update.error
        for entry in (*(update.prompt_logprobs or ()), *(update.logprobs or ())):
            self._logprobs.update(wire.encode(entry))

    def agrees_with(self, other: "Transcript") -> bool:
        """Two errors do not agree: they may be refusals, which say nothing of the answer."""
        same = self.token_ids == other.token_ids and self._logprobs.digest() == other._logprobs.digest()
        return same and not (self.error or other.error)


@dataclass(frozen=True, kw_only=True, eq=False)
class Stretch:
    """A failover or a pause that keeps an answer ends one stretch of it, and the next begins."""

    request_id: str
    index: int  # among the response's choices
    author: Run
    fingerprint: str | None
    draw: int  # the random number that chose its prompt
    prompt: "array[int]"
    answered: "array[int]"  # the tokens before it
    sampling: Sampling
    transcript: Transcript

    @property
    def nbytes(self) -> int:
        sampling = self.sampling
        tokens = len(self.prompt) + len(self.answered) + len(self.transcript.token_ids)
        lists = sampling.logit_bias, sampling.stop_token_ids, sampling.allowed_token_ids
        listed = sum(map(len, (*lists, *sampling.bad_words_token_ids)))
        return _STRETCH_BYTES + 4 * (tokens + len(sampling.grammar or "")) + _LISTED_BYTES * listed

    def request(self, request_id: int, cache_salt: str, priority: int) -> Request:
        whole, sampling = (*self.answered, *self.transcript.token_ids), self.sampling
        sampling = replace(sampling, max_tokens=len(whole), min_tokens=min(sampling.min_tokens, len(whole)))
        # All the masks of a slow grammar in one step would hold up the replica's own answers.
        expected = whole if sampling.grammar is None else ()
        prompt, answered = self.prompt.tolist(), tuple(self.answered)
        return Request(request_id, prompt, sampling, answered, cache_salt, expected, priority)

    def rows(self, recomputed: Transcript) -> int:
        """How many positions went through the model for that."""
        drawn = max(len(recomputed.token_ids) - 1, 0)
        return len(self.prompt) - recomputed.cached_tokens + len(self.answered) + drawn

    def difference(self, recomputed: Transcript) -> str:
        pairs = zip(self.transcript.token_ids, recomputed.token_ids, strict=False)
        for number, (given, drawn) in enumerate(pairs, len(self.answered) + 1):
            if given != drawn:
                return f"Token {number} differs."
        return recomputed.error or "The tokens are the same, but the bits of the logprobs differ."

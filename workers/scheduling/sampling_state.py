"""What a sequence keeps for the sampler, laid out so that a step only has to join the bytes of its rows."""

import math
import struct
from array import array

import numpy as np

from samebits.workers.messages import Sampling

MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy
NO_LOGPROBS = -1

# Each field with its code for both numpy and struct.
_FIELDS = {
    "seed": "q",
    "choice": "q",
    "temperature": "f",
    "top_k": "i",
    "top_p": "f",
    "min_p": "f",
    "repetition_penalty": "f",
    "frequency_penalty": "f",
    "presence_penalty": "f",
    "logprobs": "i",
    "greedy": "?",
    "truncated": "?",
    "penalized": "?",
    "biased": "?",
    "guided": "?",
    "restricted": "?",
    "edited": "?",  # any of the four above
}
SETTINGS = np.dtype(list(_FIELDS.items()))
_PACKING = struct.Struct("=" + "".join(_FIELDS.values()))
_NEUTRAL = (1, 0, 1, 0)


def pack_settings(sampling: Sampling) -> bytes:
    """One record of SETTINGS."""
    greedy = sampling.temperature < MIN_TEMPERATURE
    truncation = sampling.temperature, min(sampling.top_k, 2**31 - 1), sampling.top_p, sampling.min_p
    penalties = sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty
    biased = len(sampling.logit_bias) > 0 or sampling.min_tokens > 0
    restricted = len(sampling.allowed_token_ids) + len(sampling.bad_words_token_ids) > 0
    edits = penalties != (1, 0, 0), biased, sampling.grammar is not None, restricted
    return _PACKING.pack(
        *(sampling.seed, sampling.choice, *(_NEUTRAL if greedy else truncation), *penalties),
        NO_LOGPROBS if sampling.logprobs is None else sampling.logprobs,
        *(greedy, not greedy and truncation != _NEUTRAL, *edits, any(edits)),
    )


class Bias:
    """Amounts to add to the logits of some tokens, each named once."""

    __slots__ = ("amounts", "ids")

    def __init__(self, sampling: Sampling, *, may_stop: bool) -> None:
        amounts = dict(sampling.logit_bias)
        if not may_stop:
            amounts |= dict.fromkeys(sampling.stop_token_ids, -math.inf)
        self.ids = array("i", amounts)
        self.amounts = array("f", amounts.values())


class TokenCounts:
    """The distinct tokens that penalties apply to, and how often each is in the answer."""

    __slots__ = ("_counted", "_places", "counts", "ids")

    def __init__(self, prompt: list[int], sampling: Sampling) -> None:
        self.ids = array("i", dict.fromkeys(prompt) if sampling.repetition_penalty != 1 else ())
        self.counts = array("i", [0]) * len(self.ids)
        self._places = {token: place for place, token in enumerate(self.ids)}
        self._counted = len(prompt)

    def catch_up(self, tokens: list[int]) -> None:
        """Count what `tokens`, the prompt and the answer so far, have gained."""
        for token in tokens[self._counted :]:
            place = self._places.setdefault(token, len(self.ids))
            if place == len(self.ids):
                self.ids.append(token)
                self.counts.append(0)
            self.counts[place] += 1
        self._counted = len(tokens)

    def supposing(self, draft: list[int]) -> tuple["array[int]", "array[int]"]:
        """The ids and counts if the answer went on with `draft`."""
        fresh = [token for token in dict.fromkeys(draft) if token not in self._places]
        ids, counts = self.ids + array("i", fresh), self.counts + array("i", map(draft.count, fresh))
        for token in draft:
            if (place := self._places.get(token)) is not None:
                counts[place] += 1
        return ids, counts

"""The tokens that `allowed_token_ids` and `bad_words` leave to a draw."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from samebits.workers.execution.transfer import Download
from samebits.workers.scheduling.batch import Batch


def allowed_bits(batch: Batch, row: int, vocab_size: int, previous: Download | None) -> NDArray[np.uint8]:
    """Laid out like a grammar's mask. Only a word of several tokens waits for the `previous` step."""
    sampling = batch.drawing[row].sampling
    bits = _bits(tuple(sampling.allowed_token_ids), vocab_size).copy()
    longest = max(map(len, sampling.bad_words_token_ids), default=1)
    recent = _recent(batch, row, longest - 1, previous) if longest > 1 else []
    for *start, last in sampling.bad_words_token_ids:
        if not start or recent[-len(start) :] == start:
            bits[last >> 3] &= 0xFF ^ (1 << (last & 7))
    return bits


def _recent(batch: Batch, row: int, count: int, previous: Download | None) -> list[int]:
    """At least the last `count` tokens of the answer before this draw, if it has that many."""
    sequence = batch.drawing[row]
    recent = sequence.tokens[max(sequence.prompt_length, len(sequence.tokens) - count) :]
    if row >= len(batch.sequences):
        return recent + sequence.draft[: batch.drawn_positions[row] - len(sequence.tokens)]
    if row < len(batch.awaited_indexes):
        assert previous is not None
        recent.append(int(previous.wait()["tokens"][batch.awaited_indexes[row]]))
    return recent


@lru_cache(maxsize=256)
def _bits(allowed: tuple[int, ...], vocab_size: int) -> NDArray[np.uint8]:
    flags = np.full(vocab_size + -vocab_size % 32, not allowed)
    flags[list(allowed)] = True
    return np.packbits(flags, bitorder="little")

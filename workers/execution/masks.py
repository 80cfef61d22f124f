"""Removing the tokens that a row's grammar or restrictions do not allow."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.workers.execution.restrictions import allowed_bits
from samebits.workers.execution.transfer import Download, upload
from samebits.workers.scheduling.batch import Batch

_DEAD_END = "The grammar cannot go on (allowed_token_ids or bad_words rule out all that it allows)."


class Masks:
    def __init__(self, batch: Batch, settings: NDArray[Any]) -> None:
        self._batch = batch

        def rows_with(setting: str) -> list[int]:
            rows = np.flatnonzero(settings[setting]).tolist()
            return [row for row in rows if batch.drawn_positions[row] >= len(batch.drawing[row].tokens)]

        self.rows, self._restricted = rows_with("guided"), rows_with("restricted")

    def apply(self, logits: Tensor, previous: Download | None) -> None:
        """Waits for the tokens of the `previous` step, while the device runs this step's forward pass."""
        left = {row: allowed_bits(self._batch, row, logits.shape[1], previous) for row in self._restricted}
        if self.rows:
            apply_bits(logits, self.rows, self._allowed(previous, left))
        if others := sorted(left.keys() - self.rows):
            apply_bits(logits, others, np.stack([left[row] for row in others]))

    def _allowed(self, previous: Download | None, left: dict[int, NDArray[np.uint8]]) -> NDArray[np.uint8]:
        batch, places = self._batch, self._batch.awaited_indexes
        drawn = previous.wait()["tokens"].tolist() if previous and self.rows[0] < len(places) else []
        own = len(batch.sequences)
        steps = []
        for row in (row for row in self.rows if row < own):
            sequence = batch.sequences[row]
            assert sequence.grammar_state is not None
            newest = drawn[places[row]] if row < len(places) else sequence.tokens[-1]
            steps.append((sequence.grammar_state, batch.ends[row], newest))
        masks = steps[0][0].grammars.masks(steps)
        if len(steps) < len(self.rows):
            masks = np.concatenate([masks, *self._after_drafts()])
        for row, mask in zip(self.rows, masks, strict=True):
            sequence = batch.drawing[row]
            if row in left and mask.any():
                mask &= left[row]
                if sequence.grammar_state and not mask.any():
                    sequence.grammar_state.error = _DEAD_END
            if batch.drawn_positions[row] < sequence.first_stop:
                going_on = mask.copy()
                for token in sequence.stop_token_ids:
                    going_on[token >> 3] &= 0xFF ^ (1 << (token & 7))
                if going_on.any():  # otherwise min_tokens gives way
                    mask[:] = going_on
        return masks

    def _after_drafts(self) -> Iterator[NDArray[np.uint8]]:
        """A grammar cannot go back, so it gets only expected drafts: a wrong token ends the request."""
        for draft in self._batch.drafts:
            if grammar_state := self._batch.sequences[draft.batch_index].grammar_state:
                for end, token in enumerate(draft.tokens, self._batch.ends[draft.batch_index] + 1):
                    yield grammar_state.grammars.masks([(grammar_state, end, token)])


def apply_bits(logits: Tensor, rows: list[int], masks: NDArray[np.uint8]) -> None:
    """Add -inf where a bit is clear. Adding keeps a NaN, so that a fault cannot hide behind a mask."""
    inputs = upload({"rows": np.array(rows, np.int64), "masks": masks.ravel()}, logits.device)
    amounts = _amounts_by_byte(logits.device)[inputs["masks"].long()].view(len(rows), -1)
    masked = logits.index_select(0, inputs["rows"]).add_(amounts[:, : logits.shape[1]])
    logits.index_copy_(0, inputs["rows"], masked)


@cache
def _amounts_by_byte(device: torch.device) -> Tensor:
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    # Adding -0 changes no number, not even -0.
    return torch.from_numpy(np.where(bits, -0.0, -np.inf).astype(np.float32)).to(device)

"""From hidden states to tokens and logprobs.

Both classes work in three stages: plan `inputs` on the host, `launch` on the device, `read` what came back.
A kernel runs only if some row needs it, and the other rows then pass through it unchanged.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.kernels.interface import GREEDY, KernelSet, Logprobs, Truncation
from samebits.workers.execution.masks import Masks
from samebits.workers.execution.noise import noise
from samebits.workers.execution.penalties import Biases, Penalties
from samebits.workers.execution.transfer import Arrays, Download, Tensors
from samebits.workers.messages import TokenLogprobs
from samebits.workers.parallel.logits import Logits
from samebits.workers.scheduling.batch import Batch, Reported
from samebits.workers.scheduling.sampling_state import NO_LOGPROBS, SETTINGS

SCORED_ROWS = 256  # how many rows of logits exist at once while prompts are scored

_SCORE_NAMES = tuple(f"scored_{name}" for name in (*Logprobs._fields, "ranks"))


class Draws:
    """The tokens that a batch draws. With `processed`, logprobs are those that a token was drawn by."""

    def __init__(self, batch: Batch, *, processed: bool = False) -> None:
        settings = np.frombuffer(b"".join([sequence.settings for sequence in batch.drawing]), SETTINGS)
        self._processed = processed
        self._counts = settings["logprobs"]
        self._count = int(self._counts.max())
        self.inputs: Arrays = {}
        if not settings["greedy"].all():
            bits = noise(settings["seed"], settings["choice"], batch.drawn_positions)
            bits[settings["greedy"]] = GREEDY
            self.inputs["noise"] = bits
            if settings["truncated"].any():
                self.inputs |= {name: settings[name] for name in Truncation._fields}
        self._edits: tuple[Biases, Penalties, Masks] | None = None
        if settings["edited"].any():
            self._edits = Biases(batch, settings), Penalties(batch, settings), Masks(batch, settings)
            self.inputs |= self._edits[0].inputs | self._edits[1].inputs

    def launch(
        self, kernels: KernelSet[Any], logits: Logits, inputs: Tensors, previous: Download | None = None
    ) -> Tensors:
        """May overwrite `logits`. `previous` holds the tokens of the step before."""
        edited, own = logits.values, logits.own
        if self._edits:
            biases, penalties, masks = self._edits
            edited = logits.editable(copy=self._count != NO_LOGPROBS and not self._processed)
            biases.apply(edited, inputs)
            penalties.apply(edited, inputs)
            masks.apply(edited, previous)
            edited = edited[own]
        bits, truncation = inputs["noise"][own] if "noise" in inputs else None, None
        if "temperature" in inputs:
            truncation = Truncation(*(inputs[name][own] for name in Truncation._fields))
        return logits.join(self._draw(kernels, logits.values, edited, bits, truncation))

    def _draw(
        self,
        kernels: KernelSet[Any],
        raw: Tensor,
        logits: Tensor,
        bits: Tensor | None,
        truncation: Truncation | None,
    ) -> Tensors:
        if self._count == NO_LOGPROBS:
            return {"tokens": kernels.draw(logits, bits, truncation)}
        reported = raw
        if self._processed:
            reported = kernels.truncate(logits, truncation) if truncation else logits
        if reported is logits:
            tokens, logprobs = kernels.draw_and_score(logits, bits, truncation, self._count)
        else:
            tokens = kernels.draw(logits, bits, truncation)
            logprobs = kernels.logprobs(reported, tokens, self._count)
        return {"tokens": tokens} | logprobs._asdict()

    def read(self, outputs: Arrays, *, packed: bool = False) -> list[Reported]:
        if self._count == NO_LOGPROBS:
            return [None] * len(self._counts)
        if packed:
            return self._pack(*(outputs[name] for name in Logprobs._fields))
        columns = [outputs[name].tolist() for name in Logprobs._fields]
        if self._counts.min() == self._count:
            return list(map(TokenLogprobs, *columns))
        return [
            None if count == NO_LOGPROBS else TokenLogprobs(chosen, ids[:count], top[:count])
            for count, chosen, ids, top in zip(self._counts.tolist(), *columns, strict=True)
        ]

    def _pack(self, chosen: NDArray[Any], ids: NDArray[Any], top: NDArray[Any]) -> list[Reported]:
        reported = np.full(len(chosen), None)
        for count in set(self._counts.tolist()) - {NO_LOGPROBS}:
            records = np.empty(
                len(chosen), [("chosen", "f4"), ("ids", "u4", (count,)), ("top", "f4", (count,))]
            )
            records["chosen"], records["ids"], records["top"] = chosen, ids[:, :count], top[:, :count]
            # As an object, an element of a void array is its bytes.
            np.copyto(reported, records.view(f"V{records.itemsize}"), where=self._counts == count)
        return list(reported)


class Scores:
    """The logprobs of the prompt tokens that a batch scores."""

    def __init__(self, batch: Batch) -> None:
        self._scoring = batch.scoring
        self._counts = [batch.sequences[s.batch_index].sampling.prompt_logprobs or 0 for s in batch.scoring]
        self.inputs: Arrays = {}
        if batch.scoring:
            rows = [np.arange(len(s.targets), dtype=np.int32) + s.first_row for s in batch.scoring]
            self.inputs["scored_rows"] = np.concatenate(rows)
            self.inputs["targets"] = np.concatenate([s.targets for s in batch.scoring], dtype=np.int32)

    def launch(
        self, kernels: KernelSet[Any], logits_at: Callable[[Tensor], Logits], inputs: Tensors
    ) -> Tensors:
        if not self._scoring:
            return {}
        slices = zip(
            *(torch.split(inputs[name], SCORED_ROWS) for name in ("scored_rows", "targets")), strict=True
        )

        def score(logits: Logits, targets: Tensor) -> Tensors:
            values, targets = logits.values, targets[logits.own]
            scores = *kernels.logprobs(values, targets, max(self._counts)), ranks(values, targets)
            return logits.join(dict(zip(_SCORE_NAMES, scores, strict=True)))

        parts = [score(logits_at(rows), targets) for rows, targets in slices]
        return {name: torch.cat([part[name] for part in parts]) for name in _SCORE_NAMES}

    def read(self, outputs: Arrays) -> tuple[list[list[TokenLogprobs]], list[int]]:
        """The scores, and the places of the sequences that got a NaN."""
        scores, faulty = [], []
        ends = accumulate(len(scoring.targets) for scoring in self._scoring)
        for scoring, count, end in zip(self._scoring, self._counts, ends, strict=True):
            rows = slice(end - len(scoring.targets), end)
            chosen, ids, top, rank = (outputs[name][rows] for name in _SCORE_NAMES)
            columns = chosen.tolist(), ids[:, :count].tolist(), top[:, :count].tolist(), rank.tolist()
            scores.append(list(map(TokenLogprobs, *columns)))
            if np.isnan(chosen).any():
                faulty.append(scoring.batch_index)
        return scores, faulty


def ranks(logits: Tensor, tokens: Tensor) -> Tensor:
    """Each token's place in its row's rank order, from 1. A count is exact, so any device gives the same."""
    tokens = tokens.long()[:, None]
    own, earlier = logits.gather(1, tokens), torch.arange(logits.shape[1], device=logits.device) < tokens
    return torch.where(earlier, logits >= own, logits > own).sum(1, dtype=torch.int32) + 1

"""From hidden states to tokens and logprobs.

Both classes work in three stages: plan `inputs` on the host, `launch` on the device, `read` what came back.
A kernel runs only if some row needs it, and the other rows then pass through it unchanged.
"""

from collections.abc import Callable
from itertools import accumulate
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.kernels.interface import GREEDY, KernelSet, Logprobs, Truncation
from samebits.workers.execution.noise import noise
from samebits.workers.execution.transfer import Arrays, Tensors
from samebits.workers.messages import TokenLogprobs
from samebits.workers.scheduling.batch import Batch

MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy
SCORED_ROWS = 256  # how many rows of logits exist at once while prompts are scored

_NEUTRAL = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0}
_INT32_MAX = 2**31 - 1
_SCORE_NAMES = tuple(f"scored_{name}" for name in Logprobs._fields)


class Draws:
    """The next token of each sequence in a batch."""

    def __init__(self, batch: Batch) -> None:
        samplings = [sequence.sampling for sequence in batch.sequences]
        self._counts = [sampling.logprobs for sampling in samplings]
        self._count = max((count for count in self._counts if count is not None), default=None)
        self.inputs: Arrays = {}

        def column(name: str, dtype: type[np.generic]) -> NDArray[Any]:
            return np.fromiter(map(attrgetter(name), samplings), dtype, len(samplings))

        temperature = column("temperature", np.float64)
        greedy = temperature < MIN_TEMPERATURE
        if greedy.all():
            return
        bits = noise(column("seed", np.int64), column("choice", np.int64), batch.ends)
        bits[greedy] = GREEDY
        self.inputs["noise"] = bits
        settings: Arrays = {
            "temperature": temperature.astype(np.float32),
            "top_k": np.minimum(column("top_k", np.int64), _INT32_MAX).astype(np.int32),
            "top_p": column("top_p", np.float32),
            "min_p": column("min_p", np.float32),
        }
        for name, neutral in _NEUTRAL.items():
            settings[name][greedy] = neutral
        if any((settings[name] != neutral).any() for name, neutral in _NEUTRAL.items()):
            self.inputs |= settings

    def launch(self, kernels: KernelSet[Any], logits: Tensor, inputs: Tensors) -> Tensors:
        truncated = logits
        if "temperature" in inputs:
            truncated = kernels.truncate(logits, Truncation(*(inputs[name] for name in Truncation._fields)))
        outputs = {"tokens": kernels.draw(truncated, inputs.get("noise"))}
        if self._count is not None:
            outputs |= kernels.logprobs(logits, outputs["tokens"], self._count)._asdict()
        return outputs

    def read(self, outputs: Arrays) -> list[TokenLogprobs | None]:
        if self._count is None:
            return [None] * len(self._counts)
        columns = [outputs[name].tolist() for name in Logprobs._fields]
        if self._counts.count(self._count) == len(self._counts):
            return list(map(TokenLogprobs, *columns))
        return [
            None if count is None else TokenLogprobs(chosen, ids[:count], top[:count])
            for count, chosen, ids, top in zip(self._counts, *columns, strict=True)
        ]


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
        self, kernels: KernelSet[Any], logits_at: Callable[[Tensor], Tensor], inputs: Tensors
    ) -> Tensors:
        if not self._scoring:
            return {}
        slices = zip(
            *(torch.split(inputs[name], SCORED_ROWS) for name in ("scored_rows", "targets")), strict=True
        )
        parts = [kernels.logprobs(logits_at(rows), targets, max(self._counts)) for rows, targets in slices]
        return dict(zip(_SCORE_NAMES, map(torch.cat, zip(*parts, strict=True)), strict=True))

    def read(self, outputs: Arrays) -> tuple[list[list[TokenLogprobs]], list[int]]:
        """The scores, and the places of the sequences that got a NaN."""
        scores, faulty = [], []
        ends = accumulate(len(scoring.targets) for scoring in self._scoring)
        for scoring, count, end in zip(self._scoring, self._counts, ends, strict=True):
            chosen, ids, top = (outputs[name][end - len(scoring.targets) : end] for name in _SCORE_NAMES)
            columns = chosen.tolist(), ids[:, :count].tolist(), top[:, :count].tolist()
            scores.append(list(map(TokenLogprobs, *columns)))
            if np.isnan(chosen).any():
                faulty.append(scoring.batch_index)
        return scores, faulty

"""Biases and penalties: changes to a few logits of some rows, as docs/internals/sampling.md defines them.

Each torch call here is one IEEE operation on each element, which a GPU and a CPU round alike. That would not
hold for a division by a Python number, for `alpha=`, or for the atomic sums of `index_add_`.
"""

from array import array
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samebits.workers.execution.transfer import Arrays, Tensors
from samebits.workers.scheduling.batch import Batch

_AMOUNTS = ("repetition_penalty", "frequency_penalty", "presence_penalty")
_ZERO = array("i", [0])


class Biases:
    """`logit_bias`, and -inf for the stop tokens until `min_tokens`."""

    def __init__(self, batch: Batch, settings: NDArray[Any]) -> None:
        rows = np.flatnonzero(settings["biased"])
        biases = [batch.drawing[row].bias_at(batch.drawn_positions[row]) for row in rows.tolist()]
        self.inputs: Arrays = {}
        if ids := b"".join(bias.ids for bias in biases):
            self.inputs = {
                "bias_rows": np.repeat(rows, [len(bias.ids) for bias in biases]),
                "bias_ids": np.frombuffer(ids, np.int32).astype(np.int64),
                "biases": np.frombuffer(b"".join(bias.amounts for bias in biases), np.float32),
            }

    def apply(self, logits: Tensor, inputs: Tensors) -> None:
        if self.inputs:
            places = inputs["bias_rows"], inputs["bias_ids"]
            logits[places] = logits[places] + inputs["biases"]


class Penalties:
    """The host sends each row's distinct tokens and their counts, as a *run* of entries.

    A row's newest token may not have reached the host. The device then counts it in the row's run. In case it
    is not there, it also gets a run of its own, which is written first.
    """

    def __init__(self, batch: Batch, settings: NDArray[Any]) -> None:
        rows, awaiting, runs = [], [], []
        for row in np.flatnonzero(settings["penalized"]).tolist():
            sequence = batch.drawing[row]
            ahead = batch.drawn_positions[row] - len(sequence.tokens)
            if ahead < 0:
                continue  # in the middle of its prompt
            rows.append(row)
            token_counts = sequence.token_counts()
            if row >= len(batch.sequences):
                runs.append(token_counts.supposing(sequence.draft[:ahead]))
            else:
                runs.append((token_counts.ids, token_counts.counts))
                if ahead:
                    awaiting.append(row)
        self._awaiting = len(awaiting)
        self.inputs: Arrays = {}
        runs = [(_ZERO, _ZERO)] * len(awaiting) + runs
        if not (ids := b"".join([ids for ids, _ in runs])):
            return
        self.inputs = {
            "run_rows": np.array(awaiting + rows, np.int64),
            "run_lengths": np.array([len(ids) for ids, _ in runs], np.int64),
            "run_ids": np.frombuffer(ids, np.int32),
            "run_counts": np.frombuffer(b"".join([counts for _, counts in runs]), np.int32),
            **{name: settings[name] for name in _AMOUNTS},
        }

    def apply(self, logits: Tensor, inputs: Tensors) -> None:
        if not self.inputs:
            return
        ids, first = inputs["run_ids"].long(), self._awaiting
        rows = inputs["run_rows"].repeat_interleave(inputs["run_lengths"], output_size=len(ids))
        counts = inputs["run_counts"]
        if first:
            ids[:first] = inputs["token_ids"][rows[:first]]
            awaited = ids.new_full((len(logits),), -1).index_copy_(0, rows[:first], ids[:first])
            counts = counts + (ids == awaited[rows])
        repetition, frequency, presence = (inputs[name][rows] for name in _AMOUNTS)

        values = logits[rows, ids]
        values = torch.where(values > 0, values / repetition, values * repetition)
        values = values - frequency * counts.float()
        values = values - presence * (counts > 0).float()
        for part in (slice(first), slice(first, None)):
            logits[rows[part], ids[part]] = values[part]

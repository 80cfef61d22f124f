"""Queues a batch's work on the device, and reads its outcome later."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.attention.base import PagedAttention, StepLayout
from samebits.workers.execution.graphs import Graphs
from samebits.workers.execution.sampling import Draws, Scores
from samebits.workers.execution.transfer import Arrays, Download, upload
from samebits.workers.models.decoder import Model
from samebits.workers.scheduling.batch import Batch, Outcome


@dataclass(frozen=True)
class Flight:
    """A step that has been launched."""

    batch: Batch
    layout: StepLayout
    draws: Draws
    scores: Scores
    download: Download

    def wait(self) -> Outcome:
        outputs = self.download.wait()
        scores, faulty = self.scores.read(outputs)
        if outputs["faults"].any():
            faults = np.logical_or.reduceat(outputs["faults"], self.layout.first_rows)
            faulty = sorted({*faulty, *np.flatnonzero(faults).tolist()})
        return Outcome(outputs["tokens"].tolist(), self.draws.read(outputs), scores, faulty)


class Runner:
    def __init__(self, model: Model, attention: PagedAttention) -> None:
        self.model = model
        self.attention = attention
        self.device = attention.device
        self.graphs = Graphs(
            partial(model.forward, attention=attention), attention.capacity.tokens, self.device
        )
        self._drawn = torch.empty(0)  # the last step's tokens, on the device

    def launch(self, batch: Batch) -> Flight:
        """Never waits for a GPU."""
        layout = _lay_out(batch)
        tokens, sequences = len(batch.token_ids), len(batch.sequences)
        decoding = tokens == sequences
        rows = self.graphs.padded(tokens, decoding=decoding)
        draws, scores = Draws(batch), Scores(batch)

        arrays: Arrays = {"token_ids": np.array(batch.token_ids + [0] * (rows - tokens), np.int32)}
        if batch.awaiting_rows:
            arrays["awaiting_rows"] = np.array(batch.awaiting_rows, np.int64)
            arrays["awaited_indexes"] = np.array(batch.awaited_indexes, np.int32)
        if not decoding:
            arrays["last_rows"] = np.cumsum(layout.counts, dtype=np.int32) - 1
        inputs = upload(arrays | draws.inputs | scores.inputs, self.device)
        if batch.awaiting_rows:
            # A request that drew NO_TOKEN is about to fail. Until the host sees that, it runs on token 0.
            awaited = self._drawn.index_select(0, inputs["awaited_indexes"]).clamp_min_(0)
            inputs["token_ids"].index_copy_(0, inputs["awaiting_rows"], awaited)

        hidden = self.graphs.forward(inputs["token_ids"], self.attention.begin(layout, rows))

        def logits_at(chosen_rows: Tensor) -> Tensor:
            return self.model.logits(hidden.index_select(0, chosen_rows))

        kernels = self.attention.kernels
        logits = self.model.logits(hidden[:tokens]) if decoding else logits_at(inputs["last_rows"])
        outputs = draws.launch(kernels, logits, inputs) | scores.launch(kernels, logits_at, inputs)
        outputs["faults"] = self.attention.faults[:tokens]
        self._drawn = outputs["tokens"]
        return Flight(batch, layout, draws, scores, Download(outputs, self.device))

    def capture(self, batch: Batch) -> None:
        """Make a graph for steps of this batch's shape and size, if the attention backend allows one."""
        rows = len(batch.token_ids)
        if (key := self.attention.begin(_lay_out(batch), rows)) is not None:
            self.graphs.capture(rows, key, decoding=rows == len(batch.sequences))


def _lay_out(batch: Batch) -> StepLayout:
    starts, ends = np.array(batch.starts, np.int32), np.array(batch.ends, np.int32)
    block_offsets = np.zeros(len(ends) + 1, np.int32)
    np.cumsum(-(-ends // batch.block_size), out=block_offsets[1:])
    return StepLayout(
        starts=starts,
        counts=ends - starts,
        prompt_lengths=np.array([sequence.prompt_length for sequence in batch.sequences], np.int32),
        block_offsets=block_offsets,
        blocks=np.frombuffer(batch.blocks, np.int32),
    )

"""Queues a batch's work on the device, and reads its outcome later."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.attention.base import Ints, PagedAttention, StateLayout, StepLayout
from samebits.kernels.interface import NO_TOKEN
from samebits.workers.config import EngineConfig
from samebits.workers.execution.graphs import Graphs, buckets
from samebits.workers.execution.sampling import Draws, Scores
from samebits.workers.execution.transfer import Arrays, Download, upload
from samebits.workers.models.decoder import Model
from samebits.workers.parallel.logits import Logits
from samebits.workers.scheduling.batch import Batch, Outcome


@dataclass(frozen=True)
class PendingStep:
    """A step that has been launched."""

    batch: Batch
    layout: StepLayout
    draws: Draws
    scores: Scores
    download: Download

    def wait(self, *, packed: bool = False) -> Outcome:
        outputs = self.download.wait()
        scores, faulty = self.scores.read(outputs)
        tokens = outputs["tokens"]
        if outputs["faults"].any():
            # A draft's fault counts only if the draft is accepted that far.
            faults, drafted = outputs["faults"].copy(), _drafted_rows(self.batch)
            tokens[len(self.batch.sequences) :][faults[drafted] != 0] = NO_TOKEN
            faults[drafted] = 0
            places = np.flatnonzero(np.logical_or.reduceat(faults, self.layout.first_rows))
            faulty = sorted({*faulty, *places.tolist()})
        return Outcome(tokens.tolist(), self.draws.read(outputs, packed=packed), scores, faulty)


class Runner:
    def __init__(self, model: Model, attention: PagedAttention, config: EngineConfig) -> None:
        self.speculation = config.speculation
        self._processed = config.logprobs_mode == "processed_logprobs"
        self.model = model
        self.attention = attention
        self.device = attention.device
        forward, capacity = partial(model.forward, attention=attention), attention.capacity
        self.graphs = Graphs(forward, capacity.tokens, self.device, buckets(capacity, decoding=True)[-1])
        self._drawn = torch.empty(0)  # the last step's tokens, on the device
        self._download: Download | None = None  # and on their way to the host

    def launch(self, batch: Batch) -> PendingStep:
        """Waits for a GPU only if a grammar needs the last step's token, and then after the forward pass."""
        layout = _lay_out(batch)
        tokens, sequences = len(batch.token_ids), len(batch.sequences)
        decoding = tokens == sequences
        rows = self.graphs.padded(tokens, decoding=decoding)
        draws, scores = Draws(batch, processed=self._processed), Scores(batch)

        arrays: Arrays = {"token_ids": np.array(batch.token_ids + [0] * (rows - tokens), np.int32)}
        if awaiting := len(batch.awaited_indexes):
            arrays["awaited_indexes"] = np.array(batch.awaited_indexes, np.int32)
        drawn = tokens
        if not decoding:
            drawn = len(drawn_rows := _drawn_rows(batch, layout))
            # The last MLP takes only these. With a graph's number of rows, its kernels have been compiled.
            arrays["drawn_rows"] = np.resize(drawn_rows, self.graphs.bucket(drawn, decoding=True) or drawn)
        inputs = upload(arrays | draws.inputs | scores.inputs, self.device)
        if awaiting:
            # A request that drew NO_TOKEN is about to fail. Until the host sees that, it runs on token 0.
            awaited = self._drawn.index_select(0, inputs["awaited_indexes"])
            torch.clamp_min(awaited, 0, out=inputs["token_ids"][:awaiting])

        for source, target in batch.copies:
            self.attention.copy_block(source, target)
        only = None if decoding or batch.scoring else inputs["drawn_rows"]
        hidden = self.graphs.forward(inputs["token_ids"], self.attention.begin(layout, rows), only)

        def logits_at(chosen_rows: Tensor) -> Logits:
            return self.model.divided_logits(hidden.index_select(0, chosen_rows))

        kernels = self.attention.kernels
        if decoding or only is not None:
            logits = self.model.divided_logits(hidden[:drawn])
        else:
            logits = logits_at(inputs["drawn_rows"][:drawn])
        outputs = draws.launch(kernels, logits, inputs, self._download)
        outputs |= scores.launch(kernels, logits_at, inputs)
        outputs["faults"] = self.attention.faults[:tokens]
        self._drawn, self._download = outputs["tokens"], Download(outputs, self.device)
        return PendingStep(batch, layout, draws, scores, self._download)

    def capture(self, batch: Batch) -> None:
        """Make a graph for steps of this batch's shape and size, if the attention backend allows one."""
        rows = len(batch.token_ids)
        if (key := self.attention.begin(_lay_out(batch), rows)) is not None:
            self.graphs.capture(rows, key, decoding=rows == len(batch.sequences))


def _drafted_rows(batch: Batch) -> list[int]:
    return [draft.first_row + i for draft in batch.drafts for i in range(len(draft.tokens))]


def _drawn_rows(batch: Batch, layout: StepLayout) -> Ints:
    last_known = layout.first_rows + (np.array(batch.ends, np.int32) - layout.starts - 1)
    return np.concatenate([last_known, np.array(_drafted_rows(batch), np.int32)])


def _lay_out(batch: Batch) -> StepLayout:
    starts, ends = np.array(batch.starts, np.int32), np.array(batch.ends_with_drafts, np.int32)
    states = [np.array(column, np.int32) for column in zip(*batch.states, strict=True)]
    block_offsets = np.zeros(len(ends) + 1, np.int32)
    np.cumsum(-(-ends // batch.block_size), out=block_offsets[1:])
    return StepLayout(
        starts=starts,
        counts=ends - starts,
        prompt_lengths=np.array([sequence.prompt_length for sequence in batch.sequences], np.int32),
        block_offsets=block_offsets,
        blocks=np.frombuffer(batch.blocks, np.int32),
        more_blocks=tuple(np.frombuffer(blocks, np.int32) for blocks in batch.more_blocks),
        states=StateLayout(*states) if states else None,
        last_rows_only=not (batch.scoring or batch.drafts),
    )

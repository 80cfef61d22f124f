"""The launches of the gated delta rule."""

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.arithmetic import DELTA_SPAN
from samebits.kernels.attention.base import Capacity, DeltaShape, DeltaWeights, StateLayout, StepLayout
from samebits.kernels.attention.delta import DeltaRule, Field, describe_sequences
from samebits.kernels.cuda.delta_rule.prepare import convolve, find_mixers
from samebits.kernels.cuda.delta_rule.records import HEADER
from samebits.kernels.cuda.delta_rule.scan import keep, scan
from samebits.kernels.cuda.launch import Constants, hardware, launch, upload

_SCAN_ROWS = 64  # of a state


class TritonDeltaRule(DeltaRule):
    """Keeps a step's description at a fixed address, and launches for the most that its rows could need."""

    def __init__(self, shape: DeltaShape, capacity: Capacity, faults: Tensor) -> None:
        super().__init__(shape, capacity, faults)
        self._fields = len(Field) + capacity.groups.state_blocks
        size = HEADER.value + capacity.sequences * self._fields + self._most_spans(capacity.tokens)
        self._step = faults.new_zeros(size)
        self._can_decode = hardware().has_gluon and shape.key_size == shape.value_size in (64, 128)
        self._decoding = False

    def _most_spans(self, rows: int) -> int:
        return (rows + min(rows, self.capacity.sequences) * (self.record.lag + DELTA_SPAN - 1)) // DELTA_SPAN

    def begin(self, layout: StepLayout, states: StateLayout) -> bool:
        table, spans = describe_sequences(layout, states)
        owners = np.repeat(np.arange(len(table), dtype=np.int32), spans)
        header = np.array([len(table), len(owners), HEADER.value + table.size, 0], np.int32)
        upload([header, table, owners], self._step)
        in_own_span = states.after == layout.starts - layout.starts % DELTA_SPAN
        self._decoding = self._can_decode and bool(((layout.counts == 1) & in_own_span).all())
        return self._decoding

    def apply(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        record, sequences = self.record, min(len(qkv), self.capacity.sequences)
        out = qkv.new_empty((len(qkv), record.value_heads * record.value_size))
        inputs = qkv, qkv.stride(0), gates, gates.stride(0)
        states = self.cache, self.cache.shape[1], layer * record.key_heads
        common = self.faults, self._step, *states, self._fields, Constants(record)
        if self._decoding:
            from samebits.kernels.cuda.hopper.delta_decode import decode

            decode(sequences, record.value_heads, inputs, tuple(weights), out, *common)
            return out
        spans, rows = self._most_spans(len(qkv)), min(_SCAN_ROWS, record.value_size)
        prepared = (
            qkv.new_empty((spans, record.key_heads, 2, DELTA_SPAN, record.key_size)),
            qkv.new_empty((spans, record.value_heads, DELTA_SPAN, record.value_size)),
            qkv.new_empty((spans, record.value_heads, 2, DELTA_SPAN, DELTA_SPAN)),
            qkv.new_empty((spans, record.value_heads, 3, DELTA_SPAN), dtype=torch.float32),
        )
        grid, taps = (
            (spans, record.key_heads, 2 + record.group),
            weights.taps.view(-1, record.taps).T.contiguous(),
        )
        launch(convolve, grid, inputs, taps, prepared, *common)
        launch(find_mixers, (spans, record.value_heads), inputs, weights[1:], prepared, *common, num_warps=1)
        grid = sequences, record.value_heads, record.value_size // rows
        launch(scan, grid, prepared, out, rows, *common, num_warps=4 if rows == _SCAN_ROWS else 2)
        launch(keep, (sequences, record.value_heads), inputs, prepared, *common)
        return out

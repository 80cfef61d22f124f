"""Gated DeltaNet over states in the cache's blocks: what its CPU and GPU forms have in common.

A state advances only at multiples of DELTA_SPAN. The inputs of the latest positions lie beside it in a ring,
and a step computes their spans again. So a rejected draft leaves no trace.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from torch import Tensor

from samebits.kernels.arithmetic import DELTA_SPAN
from samebits.kernels.attention.base import Capacity, DeltaShape, DeltaWeights, Ints, StateLayout, StepLayout

RING = 2 * DELTA_SPAN
_ALIGNMENT = 8  # elements, so that a GPU loads 16 bytes at a time


@dataclass(frozen=True)
class Record(DeltaShape):
    """What one layer keeps for one key head, in 16-bit elements.

    First comes its value heads' fp32 state, as the upper halves, rounded, and then what they lack. A step
    that does not advance the state reads only the former. Then comes the ring, whose row for a position is
    its query, key, values, write gates and decay gates, as they were before the convolution. A GPU also keeps
    a ring of the convolved key and values, so that a decode step convolves one position only.
    """

    @property
    def state_size(self) -> int:
        return self.group * self.value_size * self.key_size

    @property
    def gates_at(self) -> int:
        return 2 * self.key_size + self.group * self.value_size

    @property
    def row_size(self) -> int:
        return self.gates_at + -(-2 * self.group // _ALIGNMENT) * _ALIGNMENT

    @property
    def convolved_at(self) -> int:
        return 2 * self.state_size + RING * self.row_size

    @property
    def convolved_size(self) -> int:
        return self.key_size + self.group * self.value_size

    @property
    def size(self) -> int:
        return self.convolved_at + RING * self.convolved_size

    @property
    def lag(self) -> int:
        """How many positions may follow the state. The ring also holds those that the convolution needs."""
        return RING - (self.taps - 1)


class Field(IntEnum):
    """Of a sequence in a step. Its blocks follow."""

    FIRST_ROW = 0
    START = 1
    END = 2
    BEFORE = 3
    AFTER = 4
    FIRST_SPAN = 5  # counted over the step


def describe_sequences(layout: StepLayout, states: StateLayout) -> tuple[Ints, Ints]:
    """A row for each sequence, and how many spans each takes part in."""
    ends = layout.starts + layout.counts
    spans = -((states.before - ends) // DELTA_SPAN)
    fields = layout.first_rows, layout.starts, ends, states.before, states.after, np.cumsum(spans) - spans
    return np.column_stack([*fields, states.blocks]).astype(np.int32), spans


class DeltaRule(ABC):
    """The records of a sequence fill its blocks in order: by layer, then by key head."""

    cache: Tensor  # bf16 [blocks, elements]

    def __init__(self, shape: DeltaShape, capacity: Capacity, faults: Tensor) -> None:
        self.record = Record(**vars(shape))
        self.capacity = capacity
        self.faults = faults

    @abstractmethod
    def begin(self, layout: StepLayout, states: StateLayout) -> Hashable:
        """A CUDA graph of `apply` calls can be replayed after any `begin` that returns the same key."""

    @abstractmethod
    def apply(self, layer: int, qkv: Tensor, gates: Tensor, weights: DeltaWeights) -> Tensor:
        """From [rows, channels] before the convolution to [rows, value_heads * value_size] before the norm.

        `gates` is [rows, 2 * value_heads]: write gates, then decay gates.
        """

"""Drives the gated delta rule over scattered blocks, and says in float64 what it should give."""

import numpy as np
import torch
from torch.nn import functional

from samebits.kernels.arithmetic import DELTA_SPAN
from samebits.kernels.attention.base import Capacity, DeltaWeights, StateLayout, StepLayout
from samebits.kernels.attention.delta import Record
from samebits.kernels.attention.groups import CacheGroups

LAYERS = 2


class Tokens:
    """Random inputs for sequences of these lengths. `alike` makes keys resemble each other."""

    def __init__(self, shape, lengths, *, alike=0.0, log_rate=-2.0):
        generator = torch.Generator().manual_seed(0)

        def normal(*size, mean=0.0):
            return (torch.randn(size, generator=generator) + mean).bfloat16()

        self.shape, self.lengths = shape, lengths
        common = normal(shape.channels) * alike
        common[2 * shape.key_heads * shape.key_size :] = 0
        self.qkv = [normal(length, shape.channels, mean=common) for length in lengths]
        self.gates = [normal(length, 2 * shape.value_heads) * 2 for length in lengths]
        for gates in self.gates:
            gates[:, : shape.value_heads] += alike
        heads = shape.value_heads
        taps = normal(shape.channels * shape.taps) / 2
        self.weights = DeltaWeights(taps, normal(heads, mean=log_rate), normal(heads))

    def attach(self, build, device):
        """The cache starts as NaN, and a block holds three records."""
        record, rows = Record(**vars(self.shape)), sum(self.lengths) + 8
        count = -(-LAYERS * record.key_heads // 3)
        capacity = Capacity(rows, len(self.lengths), rows, 16, CacheGroups(state_blocks=count))
        self.rule = build(self.shape, capacity, torch.zeros(rows, dtype=torch.int32, device=device))
        self.blocks = np.random.default_rng(0).permutation(len(self.lengths) * count).reshape(-1, count)
        size = self.blocks.size, 3 * record.size + 16
        self.rule.cache = torch.full(size, torch.nan, dtype=torch.bfloat16, device=device)
        self.state_at = np.zeros(len(self.lengths), np.int32)

    def step(self, spans, padding=0):
        """Each span is a sequence, a start, an end, and where its draft starts if it has one.

        Returns the last layer's outputs, and the faults. Every layer gets the same inputs.
        """
        rule, device = self.rule, self.rule.faults.device
        sequences, starts, ends, known = np.int32([(*span, span[2])[:4] for span in spans]).T
        before, after = self.state_at[sequences], (known - 1) // DELTA_SPAN * DELTA_SPAN
        self.state_at[sequences] = after
        rule.faults.zero_()
        layout = StepLayout(starts, ends - starts, ends, ends, ends)
        rule.begin(layout, StateLayout(self.blocks[sequences], before, after))
        qkv, gates = (
            functional.pad(
                torch.cat([inputs[sequence][start:end] for sequence, start, end, *_ in spans]),
                (0, 0, 0, padding),
                value=torch.nan,
            ).to(device)
            for inputs in (self.qkv, self.gates)
        )
        weights = DeltaWeights(*(each.to(device) for each in self.weights))
        for layer in range(LAYERS):
            out = rule.apply(layer, qkv, gates, weights)
        rows = len(qkv) - padding
        return out[:rows], rule.faults[:rows] != 0

    def expected(self, sequence, rounded=lambda x: x):
        """By the recurrence itself, one position at a time. `rounded` acts where transformers rounds."""
        shape, qkv, gates = self.shape, self.qkv[sequence].double(), self.gates[sequence].double()
        taps, log_rates, step_biases = (each.double() for each in self.weights)
        padded = functional.pad(qkv.T, (shape.taps - 1, 0))
        convolved = rounded(functional.conv1d(padded, taps.view(-1, 1, shape.taps), groups=shape.channels))
        convolved = rounded(functional.silu(convolved))
        width = shape.key_heads * shape.key_size
        *heads, values = convolved.T.tensor_split([width, 2 * width], dim=1)
        heads = [each.unflatten(1, (shape.key_heads, -1)).repeat_interleave(shape.group, 1) for each in heads]
        queries, keys = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in heads)
        writes, forgets = gates.chunk(2, dim=1)
        decays = (-log_rates.exp() * functional.softplus(forgets + step_biases)).exp()
        state, outputs = torch.zeros(shape.value_heads, shape.value_size, shape.key_size).double(), []
        for query, key, value, write, decay in zip(queries, keys, values, writes, decays, strict=True):
            state = state * decay[:, None, None]
            error = value.view(shape.value_heads, -1) - (state * key[:, None]).sum(-1)
            state = state + (error * rounded(write.sigmoid())[:, None])[..., None] * key[:, None]
            outputs.append((state * query[:, None]).sum(-1).flatten() * shape.query_scale)
        return rounded(torch.stack(outputs))

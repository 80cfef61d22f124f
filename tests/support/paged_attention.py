"""Drives any attention backend over scattered blocks, and says in float64 what it should give."""

import itertools

import numpy as np
import torch

from samebits.kernels.attention.base import Capacity, HeadNorms, LatentWeights, StepLayout

EPSILON = 1e-6
PLAIN_SIZE = 32  # of the unrotated part of an MLA query, and of a value


def _rms(x, gain):
    return x * (x.square().mean(-1, keepdim=True) + EPSILON).rsqrt() * gain.double()


def _causal(queries, keys, values, scale):
    group = queries.shape[1] // keys.shape[1]
    scores = torch.einsum("qhd,khd->hqk", queries, keys.repeat_interleave(group, 1)) * scale
    scores = scores.masked_fill(torch.ones_like(scores[0]).triu(1).bool(), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values.repeat_interleave(group, 1))


class Sequences:
    """Random inputs of an attention layer, for sequences given as (prompt length, whole length)."""

    def __init__(self, shape, lengths, block_size):
        generator = torch.Generator().manual_seed(0)

        def normal(*size):
            return torch.randn(size, generator=generator).bfloat16()

        self.shape, self.block_size = shape, block_size
        self.prompt_lengths, self.lengths = zip(*lengths, strict=True)
        longest, size, latent = max(self.lengths), shape.head_size, shape.latent_size
        self.capacity = Capacity(sum(self.lengths) + 8, len(lengths), longest, block_size)
        angles = torch.arange(longest)[:, None] * torch.logspace(0, -4, size // 2)
        self.rotary = torch.stack([angles.cos(), angles.sin()], dim=1)
        self.blocks = np.random.default_rng(0).permutation(len(lengths) * (longest // block_size + 1))
        self.gains = 1 + normal(2, latent or size) / 4
        if shape.uses_mla:
            self.key_up = normal(shape.heads, latent, PLAIN_SIZE) * latent**-0.5
            self.value_up = normal(shape.heads, PLAIN_SIZE, latent) * latent**-0.5
            widths = [(shape.heads, PLAIN_SIZE + size), (latent + size,)]
        else:
            widths = [((shape.heads + 2 * shape.kv_heads) * size,)]
        self.inputs = [[normal(length, *width) for width in widths] for length in self.lengths]

    def attach(self, build, kernels):
        """Build a backend with an empty cache, which the methods below then use."""
        self.attention = build(kernels, self.shape, self.capacity, self.rotary)
        self.attention.allocate(len(self.blocks))
        gains = self.gains.to(kernels.device)
        if self.shape.uses_mla:
            ups = kernels.pack(self.key_up), kernels.pack(self.value_up)
            self.weights = LatentWeights(gains[0], EPSILON, *ups)
        else:
            self.weights = HeadNorms(*gains, EPSILON)

    def begin(self, spans, padding=0):
        """Begin a step of (sequence, start, end) spans. Returns its graph key and its inputs."""
        sequences, starts, ends = np.array(spans, dtype=np.int32).T
        tables = self.blocks.reshape(len(self.lengths), -1)
        owned = [tables[sequence][: -(-end // self.block_size)] for sequence, _, end in spans]
        layout = StepLayout(
            starts=starts.copy(),
            counts=ends - starts,
            prompt_lengths=np.array(self.prompt_lengths, dtype=np.int32)[sequences],
            block_offsets=np.cumsum([0, *map(len, owned)], dtype=np.int32),
            blocks=np.concatenate(owned, dtype=np.int32),
        )
        inputs = []
        for index, first in enumerate(self.inputs[0]):
            parts = [self.inputs[sequence][index][start:end] for sequence, start, end in spans]
            parts.append(first.new_full((padding, *first.shape[1:]), torch.nan))
            inputs.append(torch.cat(parts).to(self.attention.device))
        return self.attention.begin(layout, len(inputs[0])), inputs

    def attend(self, inputs):
        """The last layer's output. Every layer gets the same inputs."""
        for layer in range(self.shape.layers):
            output = self.attention.attend(layer, *inputs, self.weights)
        return output

    def run(self, steps, padding=0):
        """The outputs of every position of every sequence, in order."""
        outputs = {}
        for spans in steps:
            rows = iter(self.attend(self.begin(spans, padding)[1]).cpu())
            for sequence, start, end in spans:
                outputs |= {(sequence, position): next(rows) for position in range(start, end)}
        return torch.stack([outputs[key] for key in sorted(outputs)])

    def steps(self, *, together, chunk=10**6):
        """Prompts in chunks, then one token a step."""
        schedules = []
        for sequence, (prompt, length) in enumerate(zip(self.prompt_lengths, self.lengths, strict=True)):
            cuts = [*range(0, prompt, chunk), *range(prompt, length + 1)]
            schedules.append([(sequence, *span) for span in itertools.pairwise(cuts)])
        if together:
            return [[span for span in spans if span] for spans in itertools.zip_longest(*schedules)]
        return [[span] for spans in schedules for span in spans]

    def recomputed(self):
        """One step for everything, as after a preemption."""
        return [[(sequence, 0, length) for sequence, length in enumerate(self.lengths)]]

    def expected(self):
        attend = self._latent if self.shape.uses_mla else self._heads
        return torch.cat([attend(*(part.double() for part in inputs)).flatten(1) for inputs in self.inputs])

    def _turn(self, x):
        turns = torch.complex(*self.rotary[: len(x), :, None].double().unbind(1))
        turned = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1)

    def _heads(self, qkv):
        shape = self.shape
        heads = qkv.unflatten(1, (-1, shape.head_size))
        queries, keys, values = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
        queries, keys = self._turn(_rms(queries, self.gains[0])), self._turn(_rms(keys, self.gains[1]))
        return _causal(queries, keys, values, shape.scale)

    def _latent(self, queries, latents):
        """The plain form, with a key and a value for each head."""
        latent, key = latents.split([self.shape.latent_size, self.shape.head_size], -1)
        latent = _rms(latent, self.gains[0])
        key = self._turn(key[:, None]).expand(-1, self.shape.heads, -1)
        keys = torch.cat([torch.einsum("tl,hld->thd", latent, self.key_up.double()), key], -1)
        queries = torch.cat([queries[..., :PLAIN_SIZE], self._turn(queries[..., PLAIN_SIZE:])], -1)
        values = torch.einsum("tl,hdl->thd", latent, self.value_up.double())
        return _causal(queries, keys, values, self.shape.scale)


def assert_rows_close(actual, expected):
    """Each row is within what a few roundings to bf16 explain."""
    errors = (actual.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.max() < 0.02

"""Known answers that a device must reproduce before it may claim the common fingerprint.

Inputs are put together from integers, bit field by bit field, so that they are the same everywhere.
"""

import hashlib
import logging
import math
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.arithmetic import DELTA_SPAN, FP8_BLOCK, KEY_CHUNK, KEY_TILE, MXFP4_BLOCK
from samebits.kernels.attention.base import (
    AttentionShape,
    Capacity,
    DeltaShape,
    DeltaWeights,
    HeadNorms,
    LatentWeights,
    PagedAttention,
    StateLayout,
    StepLayout,
)
from samebits.kernels.attention.groups import CacheGroups
from samebits.kernels.backends.selector import select
from samebits.kernels.backends.table import DELTA_RULES
from samebits.kernels.interface import GREEDY, Activation, KernelSet, Matrix, Routing, Truncation

logger = logging.getLogger(__name__)

KNOWN_ANSWERS = {
    "linear": "4aadc90796250129",
    "norm": "74105b1bbba92661",
    "sampler": "b2ef4ebd19fe3076",
    "attention": "7c35c6e4d6a5dc4c",
    "experts": "30c441e7abff4ba6",
    "fp8_linear": "a43ae064ae185292",
    "latent_attention": "b46521a6d6e47761",
    "windowed_attention": "10ca5aeb0c271fa6",
    "delta_rule": "3a5cbe165a67a088",
    "activations": "398857ac9e6ffd95",
    "mxfp4_experts": "30e7d74f96f61d1a",
}

_TOKENS, _ROWS, _COLUMNS = 5, 64, 2 * FP8_BLOCK
_EXPERTS, _SLOTS = 8, 2
_HEADS, _HEAD_SIZE, _LATENT_SIZE = 2, 64, 64
_PROMPT = KEY_CHUNK + KEY_TILE + 7
_BLOCKS = _PROMPT // KEY_TILE + 1
_VOCABULARY = 5000
_EPSILON = 1e-6


def _layout(start: int, count: int) -> StepLayout:
    parts = [start], [count], [_PROMPT], [0, _BLOCKS], range(_BLOCKS)[::-1]
    starts, counts, prompts, offsets, table = (np.array(part, np.int32) for part in parts)
    return StepLayout(starts, counts, prompts, offsets, table)


class _Probe:
    """Runs one operation of a kernel set on fixed inputs. Each public method yields its results."""

    def __init__(self, kernels: KernelSet[Any], name: str) -> None:
        self.kernels = kernels
        self._counter = zlib.crc32(name.encode()) << 32

    def _integers(self, bits: int, *shape: int) -> Tensor:
        """Below 2^bits, by hashing a counter."""
        words = np.arange(math.prod(shape), dtype=np.uint64) + np.uint64(self._counter)
        self._counter += len(words)
        for _ in range(3):
            words = (words ^ (words >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
        return torch.from_numpy((words >> np.uint64(64 - bits)).astype(np.int64)).view(shape)

    def _fp32(self, top: int, *shape: int) -> Tensor:
        """Of either sign, with exponents from top - 3 to top."""
        words = self._integers(26, *shape)
        exponents = 127 + top - (words >> 24)
        sign_and_mantissa = (words & 0x7FFFFF) - ((words & 0x800000) << 8)
        return (sign_and_mantissa | exponents << 23).int().view(torch.float32).to(self.kernels.device)

    def _bf16(self, top: int, *shape: int) -> Tensor:
        return (self._fp32(top, *shape).view(torch.int32) >> 16).short().view(torch.bfloat16)

    def _inputs(self, *shape: int) -> Tensor:
        """With `_weights`, the large products cancel. What is left of the rest shows the sum's order."""
        large, small = self._bf16(14, *shape, _COLUMNS // 4), self._bf16(-1, *shape, _COLUMNS // 2)
        return torch.cat([large, small, large], dim=-1)

    def _weights(self, *shape: int) -> Tensor:
        outer, inner = self._bf16(0, *shape, _COLUMNS // 4), self._bf16(0, *shape, _COLUMNS // 2)
        return torch.cat([outer, inner, -outer], dim=-1)

    def _matrix(self, *shape: int) -> Matrix:
        return self.kernels.pack(self._weights(*shape))

    def linear(self) -> Iterator[Tensor]:
        x, weight = self._inputs(_TOKENS), self._matrix(_ROWS)
        # A row of subnormals shows a device that flushes them.
        x[0] = self._integers(7, _COLUMNS).short().view(torch.bfloat16)
        yield self.kernels.linear(x, weight)
        yield self.kernels.linear(x, weight, torch.float32)
        yield self.kernels.gated_linear(x, weight)

    def fp8_linear(self) -> Iterator[Tensor]:
        codes = self._integers(8, _ROWS, _COLUMNS)
        codes[codes & 0x7F == 0x7F] = 0  # NaN
        codes[:, -_COLUMNS // 4 :] = codes[:, : _COLUMNS // 4] ^ 0x80
        scales = self._fp32(-8, _ROWS, 1).abs().repeat(1, _COLUMNS // FP8_BLOCK)
        scales[::2, 0] = self._fp32(-8, _ROWS // 2).abs()
        weight = self.kernels.pack(codes.byte().view(torch.float8_e4m3fn), scales)
        yield self.kernels.linear(self._inputs(_TOKENS), weight)

    def norm(self) -> Iterator[Tensor]:
        # Rounding to bf16 hides most last-bit errors, so this takes many elements.
        rows, width = 256, 576
        x, residual, gain = self._bf16(2, rows, width), self._bf16(0, rows, width), self._bf16(1, width)
        yield from self.kernels.add_norm(x, residual, gain, _EPSILON, 0.22)

    def experts(self) -> Iterator[Tensor]:
        kernels, logits = self.kernels, self._fp32(1, _TOKENS, _EXPERTS)
        logits[0] = logits[0, 0].clone()
        grouped = Routing(_SLOTS, "sigmoid", True, 2.5, groups=4, top_groups=2, group_leaders=2)
        yield from kernels.route(logits, grouped, self._fp32(-3, _EXPERTS))
        ids, weights = kernels.route(logits, Routing(_SLOTS))
        groups = kernels.group(ids, _EXPERTS)
        outputs = kernels.expert_linear(self._inputs(_TOKENS, _SLOTS), self._matrix(_EXPERTS, _ROWS), groups)
        yield from (ids, weights, outputs)
        yield kernels.expert_gated_linear(self._inputs(_TOKENS), self._matrix(_EXPERTS, _ROWS), groups)
        yield kernels.combine(outputs, weights, self._bf16(0, _TOKENS, _ROWS))

    def sampler(self) -> Iterator[Tensor]:
        device, logits = self.kernels.device, self._fp32(2, 4, _VOCABULARY)
        logits[:, _VOCABULARY // 2 :: 7] = logits[:, : _VOCABULARY // 2 : 7].clone()
        truncation = Truncation(
            temperature=torch.tensor([1, 0.6, 1.3, 0.9], dtype=torch.float32, device=device),
            top_k=torch.tensor([0, 41, 0, 700], dtype=torch.int32, device=device),
            top_p=torch.tensor([1, 1, 0.2, 0.9], dtype=torch.float32, device=device),
            min_p=torch.tensor([0, 0, 0.02, 0.3], dtype=torch.float32, device=device),
        )
        noise = self._integers(63, len(logits))
        noise[0] = GREEDY
        tokens, scores = self.kernels.draw_and_score(logits, noise.to(device), truncation, 5)
        yield from (tokens, *scores)

    def _steps(self, shape: AttentionShape, pairs: int = _HEAD_SIZE // 2) -> Iterator[tuple[Any, slice]]:
        """A backend that has begun a prefill past the first chunk, then a decode; and the tokens of each."""
        kernels, length = self.kernels, _PROMPT + 1
        selection = select(shape, kernels.device.type, True, None, KEY_TILE)
        rotary = self._fp32(-1, length, 2, pairs)
        attention: PagedAttention = selection.build(
            kernels, shape, Capacity(length, 1, length, KEY_TILE), rotary
        )
        attention.allocate(_BLOCKS)
        for start, count in ((0, _PROMPT), (_PROMPT, 1)):
            attention.begin(_layout(start, count), count)
            yield attention, slice(start, start + count)

    def attention(self) -> Iterator[Tensor]:
        qkv = self._bf16(1, _PROMPT + 1, (_HEADS + 2) * _HEAD_SIZE)
        norms = HeadNorms(self._bf16(1, _HEAD_SIZE), self._bf16(1, _HEAD_SIZE), _EPSILON)
        for attention, tokens in self._steps(AttentionShape(1, _HEADS, 1, _HEAD_SIZE, 0.125)):
            yield attention.attend(0, qkv[tokens], norms)

    def latent_attention(self) -> Iterator[Tensor]:
        queries = self._bf16(0, _PROMPT + 1, _HEADS, 2 * _HEAD_SIZE)
        latents = self._bf16(0, _PROMPT + 1, _LATENT_SIZE + _HEAD_SIZE)
        key_up = self.kernels.pack(self._bf16(-2, _HEADS, _LATENT_SIZE, _HEAD_SIZE))
        value_up = self.kernels.pack(self._bf16(-2, _HEADS, _HEAD_SIZE, _LATENT_SIZE))
        weights = LatentWeights(self._bf16(1, _LATENT_SIZE), _EPSILON, key_up, value_up)
        for attention, tokens in self._steps(AttentionShape(1, _HEADS, 1, _HEAD_SIZE, 0.1, _LATENT_SIZE)):
            yield (result := attention.attend(0, queries[tokens], latents[tokens], weights))
        # Among many rows, a GPU decodes with other kernels. Only a difference changes the digest.
        attention.begin(_layout(_PROMPT, 1), _PROMPT)
        padded = attention.attend(0, queries.flip(0)[:_PROMPT], latents.flip(0)[:_PROMPT], weights)[:1]
        if not torch.equal(padded.view(torch.int16), result.view(torch.int16)):
            yield padded

    def windowed_attention(self) -> Iterator[Tensor]:
        qkv, sinks = self._bf16(1, _PROMPT + 1, (_HEADS + 2) * _HEAD_SIZE), self._bf16(2, _HEADS)
        norms = HeadNorms(self._fp32(1, _HEAD_SIZE), self._fp32(1, _HEAD_SIZE), _EPSILON)
        shape = AttentionShape(1, _HEADS, 1, _HEAD_SIZE, 0.125, window=100, sinks=True, value_norm=True)
        for attention, tokens in self._steps(shape, pairs=_HEAD_SIZE // 4):
            yield attention.attend(0, qkv[tokens], norms, sinks)

    def delta_rule(self) -> Iterator[Tensor]:
        """A prefill, and a decode that advances the state."""
        shape, length = DeltaShape(1, _HEADS, _HEAD_SIZE, _HEAD_SIZE, 4), 3 * DELTA_SPAN + 1
        qkv, gates = self._bf16(1, length, shape.channels), self._bf16(1, length, 2 * _HEADS)
        weights = DeltaWeights(self._bf16(-1, shape.channels * shape.taps), *-self._bf16(2, 2, _HEADS).abs())
        capacity = Capacity(length, 1, length, KEY_TILE, CacheGroups(state_blocks=1))
        rule = DELTA_RULES[qkv.device.type](shape, capacity, qkv.new_zeros(length, dtype=torch.int32))
        rule.cache = qkv.new_zeros(1, rule.record.size)
        for step in ((0, length - 1, 0, 2 * DELTA_SPAN), (length - 1, 1, 2 * DELTA_SPAN, 3 * DELTA_SPAN)):
            start, count, before, after = np.array(step, np.int32)[:, None]
            rule.begin(
                StepLayout(start, count, count, count, count), StateLayout(0 * start[None], before, after)
            )
            yield rule.apply(0, qkv[step[0] :][: step[1]], gates[step[0] :][: step[1]], weights)

    def activations(self) -> Iterator[Tensor]:
        gate, x = self._bf16(3, _ROWS, _COLUMNS), self._bf16(3, _ROWS, _COLUMNS)
        for activation in (
            Activation("silu"),
            Activation("gelu"),
            Activation("sigmoid"),
            Activation("clamped", 1.702, 7),
        ):
            yield self.kernels.activate(gate, x, activation)
        yield self.kernels.softcap(self._fp32(5, _TOKENS, _VOCABULARY), 30)

    def mxfp4_experts(self) -> Iterator[Tensor]:
        kernels, codes = self.kernels, self._integers(8, _EXPERTS, _ROWS, _COLUMNS // 2).byte()
        exponents = (self._integers(3, _EXPERTS, _ROWS, _COLUMNS // MXFP4_BLOCK) + 120).byte()
        groups = kernels.group(self._integers(3, _TOKENS, _SLOTS).int().to(kernels.device), _EXPERTS)
        weight = kernels.pack(codes, exponents, self._bf16(12, _EXPERTS * _ROWS))
        yield kernels.expert_linear(self._inputs(_TOKENS, _SLOTS), weight, groups)


def answers(
    kernels: KernelSet[Any], *, mla: bool, experts: bool, fp8: bool, more: Collection[str] = ()
) -> dict[str, str]:
    """A digest of what `kernels` compute, for each operation that such a model uses. `more` names others."""
    operations: list[Callable[[_Probe], Iterator[Tensor]]] = [
        _Probe.linear,
        _Probe.norm,
        _Probe.sampler,
        _Probe.latent_attention if mla else _Probe.attention,
        *([_Probe.experts] if experts else []),
        *([_Probe.fp8_linear] if fp8 else []),
        *(getattr(_Probe, name) for name in more),
    ]
    digests = {}
    for operation in operations:
        digest = hashlib.sha256()
        for result in operation(_Probe(kernels, operation.__name__)):
            digest.update(result.cpu().contiguous().view(torch.uint8).numpy().tobytes())
        digests[operation.__name__] = digest.hexdigest()[:16]
    return digests


def deviation(
    kernels: KernelSet[Any], *, mla: bool, experts: bool, fp8: bool, more: Collection[str] = ()
) -> str | None:
    """None if the known answers match, else a digest of what this device computes."""
    found = answers(kernels, mla=mla, experts=experts, fp8=fp8, more=more)
    differing = [name for name, digest in found.items() if digest != KNOWN_ANSWERS[name]]
    if not differing:
        return None
    logger.warning("The self-test on %s gave other bits for: %s.", kernels.device, ", ".join(differing))
    return hashlib.sha256(repr(found).encode()).hexdigest()[:16]

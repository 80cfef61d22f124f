"""Calls that cover every GPU kernel. Each case takes a kernel set and returns tensors to compare."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from samebits.kernels.attention.base import (
    AttentionShape,
    Capacity,
    DeltaShape,
    HeadNorms,
    LatentWeights,
    StepLayout,
)
from samebits.kernels.cpu.attention import CpuAttention, CpuLatentAttention
from samebits.kernels.cpu.delta import CpuDeltaRule
from samebits.kernels.cpu.kernels import CpuKernels
from samebits.kernels.cuda.attention import TritonAttention, TritonLatentAttention
from samebits.kernels.cuda.recurrence import TritonDeltaRule
from samebits.kernels.interface import GREEDY, NO_EXPERT, Activation, Routing, Truncation
from tests.support.bits import assert_same_bits
from tests.support.delta_rule import Tokens

INF, NAN = float("inf"), float("nan")


def assert_agree(results, expected):
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*pair)


class Inputs:
    def __init__(self, kernels):
        self.kernels = kernels
        self.random = np.random.default_rng(0)

    def place(self, values, dtype=None):
        return torch.as_tensor(values).to(dtype).to(self.kernels.device)

    def normal(self, *shape, scale=1.0, spread=0, dtype=torch.bfloat16):
        exponents = self.random.integers(-spread, spread + 1, shape)
        return self.place(self.random.standard_normal(shape) * scale * 2.0**exponents, dtype)

    def matrix(self, *shape, fp8=False, bias=False, scale=0.1):
        if fp8:
            scales = self.normal(*shape[:-1], -(-shape[-1] // 128), scale=0.01, dtype=torch.float32)
            return self.kernels.pack(self.normal(*shape, scale=8, spread=3).to(torch.float8_e4m3fn), scales)
        return self.kernels.pack(
            self.normal(*shape, scale=scale), bias=self.normal(shape[0]) if bias else None
        )


def linear(kernels, tokens, rows, columns, **kind):
    make = Inputs(kernels)
    x = make.normal(tokens, columns + 16, spread=4)[:, :columns]
    return [kernels.linear(x, make.matrix(rows, columns, **kind), torch.float32)]


def dot_edges(kernels):
    """Underflow, subnormals, zeros beside huge factors, overflow, and terms that are not finite."""
    make = Inputs(kernels)
    exponents = (-130, -126, -70, -66, -60, 0, 61, 62, 63, 120)
    x, weight = (torch.cat([make.normal(4, 64, scale=2.0**e) for e in exponents]) for _ in range(2))
    x[::4] *= make.place(make.random.random((len(exponents), 64)) < 0.2)
    x[21], x[22, 3], x[23, 40], weight[21, 3], weight[22, 5] = 0, INF, NAN, 0, -INF
    return [kernels.linear(x, kernels.pack(weight), torch.float32)]


def gated(kernels, tokens, **kind):
    make = Inputs(kernels)
    return [kernels.gated_linear(make.normal(tokens, 192, spread=4), make.matrix(2 * 80, 192, **kind))]


def norms(kernels, width):
    make = Inputs(kernels)
    x, residual, gain = make.normal(5, width, spread=6), make.normal(5, width), make.normal(width)
    x[1], x[2], x[3] = 0, x[2] * 2.0**-70, x[3] * 2.0**70
    return [kernels.norm(x, gain, 1e-6), *kernels.add_norm(x, residual, gain, 1e-5, 0.22)]


def embedding_share(kernels):
    make = Inputs(kernels)
    return [kernels.embed_share(make.matrix(20, 1100), make.place([39, 0, 40, 59, 60, 47], torch.int32), 40)]


def gathered(kernels, tokens, **kind):
    """Every kernel that reads a gather in place. No tile's depth divides the second width."""
    make, results = Inputs(kernels), []
    groups = kernels.group(make.place(make.random.integers(0, 4, (tokens, 2)), torch.int32), 64)
    for width in (512, 80):
        x, slots = (make.normal(3, *rows, width).movedim(0, -2) for rows in ([tokens], [tokens, 2]))
        results += [
            kernels.linear(x, make.matrix(40, 3 * width, **kind)),
            kernels.expert_linear(slots, make.matrix(64, 16, 3 * width, **kind), groups),
            *kernels.add_norm(x, make.normal(tokens, 3 * width), make.normal(3 * width), 1e-6),
        ]
    return results


def activations(kernels):
    make = Inputs(kernels)
    both = make.normal(5, 2 * 1100, scale=3, spread=3)
    both[0, :4], both[0, 1102:1104] = make.place([NAN, INF, -INF, 0]), make.place([NAN, INF])
    gate, x = both.chunk(2, dim=1)
    kinds = [*map(Activation, ("silu", "gelu", "sigmoid", "identity")), Activation("clamped", 1.702, 7.0)]
    narrow = [kernels.activate(each, x, kinds[2]) for each in (gate[:, 5:6].contiguous(), gate[1:2, :1])]
    capped = kernels.softcap(both.float() * 1.1, 30.0)
    wide_gain = make.normal(1100, dtype=torch.float32)
    return [
        *(kernels.activate(gate, x, kind) for kind in kinds),
        *narrow,
        capped,
        kernels.norm(x, wide_gain, 1e-6),
        kernels.gated_norm(gate, x.contiguous(), make.normal(100), 1e-6),
    ]


def mxfp4_stack(make, rows, blocks):
    """The codes and the exponents of five experts."""
    codes = make.place(make.random.integers(0, 256, (5, rows, 16 * blocks)), torch.uint8)
    return codes, make.place(make.random.integers(118, 126, (5, rows, blocks)), torch.uint8)


def packed_experts(kernels, tokens, rows=96, blocks=5, with_bf16=True):
    """MXFP4 with biases, and bf16 with biases, over a depth that no tile divides."""
    make = Inputs(kernels)
    groups = kernels.group(make.place(make.random.choice([0, 1, 1, 4], (tokens, 2)), torch.int32), 5)
    codes, exponents = mxfp4_stack(make, rows, blocks)
    exponents[:, 0], exponents[:, 1], exponents[:, 2] = 0, 1, 200
    x, bias = make.normal(tokens, 2, 32 * blocks), make.normal(5 * rows)
    packed = kernels.pack(codes, exponents, bias)
    clamped = Activation("clamped", 1.702, 2.0)
    results = [
        kernels.expert_linear(x, packed, groups),
        kernels.expert_activated_linear(x[:, 0], packed, groups, clamped),
    ]
    if with_bf16:
        results.append(
            kernels.expert_linear(x, kernels.pack(make.normal(5, rows, 32 * blocks), None, bias), groups)
        )
    return results


def delta_rule(kernels, shape):
    """A prefill that is cut within a span, decodes over a span's end, a rejected draft, and faults."""
    tokens = Tokens(shape, [52, 36, 3])
    tokens.qkv[1][18, shape.key_heads * shape.key_size] = tokens.qkv[2][1, -1] = INF
    tokens.qkv[2][2, shape.key_heads * shape.key_size] = NAN
    tokens.attach(CpuDeltaRule if isinstance(kernels, CpuKernels) else TritonDeltaRule, kernels.device)
    steps = [
        [(0, 0, 37), (1, 0, 15)],
        [(1, 15, 16), (2, 0, 1)],
        [(0, 37, 52, 38), (1, 16, 17)],
        [(0, 49, 50), (1, 17, 18), (2, 1, 2)],
        [(0, 50, 51), (1, 18, 31)],
        [(0, 51, 52), (1, 31, 32), (2, 2, 3)],
        [(1, 32, 33)],
        [(1, 33, 36)],
    ]
    return [result for spans in steps for result in tokens.step(spans, padding=2)]


def route(kernels, experts, routing, biased):
    make = Inputs(kernels)
    logits = make.normal(9, experts, scale=2, dtype=torch.float32)
    logits[1], logits[2], logits[3] = 0, logits[2].round(), logits[3] * 100
    bias = (make.normal(experts, dtype=torch.float32) * 4).round() / 8 if biased else None
    return list(kernels.route(logits, routing, bias))


def packed_experts_with_empty_slots(kernels, tokens):
    make = Inputs(kernels)
    ids = np.resize([4, NO_EXPERT, 1, 1, NO_EXPERT], (tokens, 2))
    packed = kernels.pack(*mxfp4_stack(make, 96, 5))
    groups = kernels.group(make.place(ids, torch.int32), 5)
    return [kernels.expert_linear(make.normal(tokens, 2, 160), packed, groups)[make.place(ids != NO_EXPERT)]]


def experts(kernels, tokens, count=5, **kind):
    make = Inputs(kernels)
    ids = make.random.choice([NO_EXPERT, 0, 1, 1, 1, 4], (tokens, 3))
    groups = kernels.group(make.place(ids, torch.int32), count)
    gate_up = make.matrix(count, 128, 192, **kind)
    hidden = kernels.expert_gated_linear(make.normal(tokens, 192), gate_up, groups)
    present = make.place(ids != NO_EXPERT)[..., None]
    outputs = kernels.expert_linear(hidden, make.matrix(count, 80, 64, **kind), groups).where(present, 0)
    weights = make.normal(tokens, 3, dtype=torch.float32)
    return [
        outputs,
        kernels.combine(outputs, weights),
        kernels.combine(outputs, weights, make.normal(tokens, 80)),
        kernels.gated_combine(outputs, weights, make.normal(tokens, 80), make.normal(tokens, 1, scale=3)),
    ]


def sampler(kernels):
    make = Inputs(kernels)
    settings = [
        (1.0, 0, 1.0, 0.0),
        (0.6, 0, 0.95, 0.0),
        (1.3, 50, 1.0, 0.0),
        (0.8, 0, 1.0, 0.05),
        (2.0, 3000, 0.5, 0.001),
        (1.0, 1, 1e-12, 1.0),
        (0.01, 700, 0.999, 0.0),
        (3.0, 5000, 0.01, 0.0),
    ]
    rows = make.normal(len(settings), 9001, scale=3, dtype=torch.float32)
    sparse = rows.where(rows > 9, -INF)
    logits = torch.cat([rows, rows.round(), rows * 0, sparse])
    temperature, top_k, top_p, min_p = zip(*settings * 4, strict=True)
    floats = partial(make.place, dtype=torch.float32)
    truncation = Truncation(floats(temperature), make.place(top_k, torch.int32), floats(top_p), floats(min_p))
    noise = make.random.integers(0, 2**63, len(logits))
    noise[:3] = GREEDY, 0, 2**63 - 1
    noise = make.place(noise)
    kept = kernels.truncate(logits, truncation)
    tokens, scores = kernels.draw_and_score(logits, noise, truncation, 2)
    plain = kernels.draw(logits, noise)

    logits[0, 5000], logits[1, 7], logits[2] = NAN, INF, -INF
    report = kernels.logprobs(logits, tokens, 20)
    refusals = kernels.draw(logits, None), kernels.draw(logits, noise, truncation)
    return [kept, tokens, *scores, plain, *refusals, report.chosen, report.top_ids[3:], report.top[3:]]


def attention(kernels, shape, block_size, normed=False, prompt=3, forks=(), rotary=None):
    """Prefill across a chunk's end, beside decodes that are whole, split and short.

    The earlier keys are one short prompt's blocks, repeated in a random order. Each of `forks` is one more
    decode: its position, an earlier sequence, and how many of that one's keys it shares.
    """
    make = Inputs(kernels)
    starts, counts = np.array([[490, 1100, 0, 700, 0, 1535], [45, 1, prompt, 1, 1, 1]], np.int32)
    starts = np.int32([*starts, *(position for position, _, _ in forks)])
    counts = np.int32([*counts, *[1] * len(forks)])
    sizes = -(-(starts + counts) // block_size)
    block_offsets = np.cumsum([0, *sizes], dtype=np.int32)
    earlier = np.arange(128 // block_size, dtype=np.int32)
    written = np.concatenate(
        [np.arange(size) >= start // block_size for start, size in zip(starts, sizes, strict=True)]
    )
    blocks = make.random.choice(earlier, len(written))
    blocks[written] = len(earlier) + np.arange(written.sum())
    for fork, (_, source, keys) in enumerate(forks, len(starts) - len(forks)):
        shared = np.arange(keys // block_size)
        blocks[block_offsets[fork] + shared] = blocks[block_offsets[source] + shared]
    tokens, rows, length = counts.sum(), int(counts.sum()) + 12, int(starts.max()) + 1
    tables, pairs = rotary or (1, shape.head_size // 2)
    angles = make.normal(length, tables, pairs, scale=3, dtype=torch.float64).cpu()
    rotary = torch.stack([angles.cos(), angles.sin()], 2).float().flatten(1, 2)
    on_cpu = isinstance(kernels, CpuKernels)
    backends = (CpuAttention, CpuLatentAttention) if on_cpu else (TritonAttention, TritonLatentAttention)
    backend = backends[shape.uses_mla](
        kernels, shape, Capacity(length, len(starts) + 2, length, block_size), rotary
    )
    backend.allocate(int(blocks.max()) + 1)

    if shape.uses_mla:
        up = make.matrix(shape.heads, shape.latent_size, 32), make.matrix(shape.heads, 48, shape.latent_size)
        extras = LatentWeights(make.normal(shape.latent_size), 1e-6, *up)
        widths = [(shape.heads, 32 + shape.head_size), (shape.latent_size + shape.head_size,)]
    else:
        extras = (
            HeadNorms(make.normal(shape.head_size), make.normal(shape.head_size), 1e-6) if normed else None
        )
        widths = [((shape.heads + 2 * shape.kv_heads) * shape.head_size,)]

    backend.begin(StepLayout(*map(np.int32, ([0], [128], [128], [0, len(earlier)])), earlier), 128)
    backend.attend(0, *(make.normal(128, *width, scale=2) for width in widths), extras)

    inputs = [make.normal(rows, *width, scale=2) for width in widths]
    inputs[-1][47, -1] = INF
    layout = StepLayout(starts, counts, starts + counts, block_offsets, blocks)
    backend.begin(layout, rows)
    sinks = [make.normal(shape.heads, scale=4)] if shape.sinks else []
    outputs = [backend.attend(0, *inputs, extras, *sinks)[:tokens] for _ in range(2)]
    if shape.value_norm:  # as a layer that has no keys of its own
        outputs.append(backend.attend(0, make.normal(rows, shape.heads * shape.head_size), extras)[:tokens])
    outputs.append(backend.faults[:tokens] != 0)
    backend.begin(replace(layout, last_rows_only=True), rows)
    outputs.append(backend.attend(0, -inputs[0], *inputs[1:], extras, *sinks)[np.cumsum(counts) - 1])
    # With MLA, a step of few lanes has kernels of its own.
    for few, padded in (([1, 3], 2), ([4], 2), ([len(starts) - 1], 1)) if shape.uses_mla else ():
        tables = np.concatenate([blocks[block_offsets[each] : block_offsets[each + 1]] for each in few])
        offsets = np.cumsum([0, *sizes[few]], dtype=np.int32)
        backend.begin(StepLayout(starts[few], counts[few], starts[few], offsets, tables), padded)
        outputs.append(backend.attend(0, *(x[:padded] for x in inputs), extras)[: len(few)])
    return outputs


# Prefixes that end with a chunk and within one, one inside another, and before decodes that are split.
FORKS = [(1030, 1, 1024), (1024, 1, 1024), (2200, 1, 1024), (900, 1, 720), (1900, 9, 896), (300, 5, 200)]
FORKS += [(650 + index, 3, 640) for index in range(3)]

CASES = {
    "dot edges": dot_edges,
    "linear, one token": partial(linear, tokens=1, rows=72, columns=1024, bias=True),
    "linear, odd sizes": partial(linear, tokens=70, rows=33, columns=77),
    "linear, many tokens": partial(linear, tokens=1100, rows=144, columns=208),
    "linear, fp8": partial(linear, tokens=3, rows=80, columns=320, fp8=True),
    "gated": partial(gated, tokens=5),
    "gated, many tokens": partial(gated, tokens=1100),
    "gated, fp8, many tokens": partial(gated, tokens=1100, fp8=True),
    "linear, fp8, widened once": partial(linear, tokens=2050, rows=36, columns=1168, fp8=True),
    "gathered": partial(gathered, tokens=2),
    "gathered, fp8": partial(gathered, tokens=12, fp8=True),
    "gathered, many tokens": partial(gathered, tokens=300),
    "embedding share": embedding_share,
    "norms": partial(norms, width=4096),
    "norms, odd width": partial(norms, width=577),
    "softmax router": partial(route, experts=40, routing=Routing(8, normalize=True), biased=False),
    "grouped router": partial(
        route, experts=60, routing=Routing(6, "softmax", False, 16, 3, 2), biased=False
    ),
    "biased router": partial(
        route, experts=256, routing=Routing(8, "sigmoid", True, 2.5, 8, 4, 2), biased=True
    ),
    "experts": partial(experts, tokens=4),
    "experts, two tokens among many": partial(experts, tokens=2, count=64),
    "experts, a few tokens": partial(experts, tokens=7),
    "experts, grouped in two steps": partial(experts, tokens=60),
    "experts, many tokens": partial(experts, tokens=150),
    "experts, fp8": partial(experts, tokens=40, fp8=True),
    "sampler": sampler,
    "attention": partial(attention, shape=AttentionShape(1, 4, 2, 128, 0.09), block_size=64, normed=True),
    "attention, odd sizes": partial(attention, shape=AttentionShape(1, 3, 1, 80, 0.11), block_size=16),
    "attention, a short window and sinks": partial(
        attention, shape=AttentionShape(1, 8, 1, 64, 0.12, window=100, sinks=True), block_size=64
    ),
    "attention, a long window, no rotation": partial(
        attention, shape=AttentionShape(1, 2, 2, 32, 0.2, window=1050), block_size=16, rotary=(1, 0)
    ),
    "attention, heads of 256 that partly turn": partial(
        attention, shape=AttentionShape(1, 2, 1, 256, 0.06), block_size=64, normed=True, rotary=(2, 32)
    ),
    "attention, heads of 512 with normed values": partial(
        attention, shape=AttentionShape(1, 2, 1, 512, 0.04, value_norm=True), block_size=64, normed=True
    ),
    "delta rule": partial(delta_rule, shape=DeltaShape(2, 4, 128, 128, 4)),
    "delta rule, heads of 64": partial(delta_rule, shape=DeltaShape(1, 3, 64, 64, 3)),
    "delta rule, odd sizes": partial(delta_rule, shape=DeltaShape(1, 3, 32, 16, 3)),
    "activations": activations,
    "packed experts": partial(packed_experts, tokens=2),
    "packed experts, many tokens": partial(packed_experts, tokens=150),
    "packed experts, empty slots": partial(packed_experts_with_empty_slots, tokens=3),
    "packed experts, empty slots among many": partial(packed_experts_with_empty_slots, tokens=20),
    "packed experts, odd rows": partial(packed_experts, tokens=9, rows=72),
    "latent attention": partial(attention, shape=AttentionShape(1, 2, 1, 64, 0.07, 512), block_size=64),
    "shared prefixes": partial(
        attention, shape=AttentionShape(1, 40, 2, 128, 0.09), block_size=64, forks=FORKS
    ),
    "shared prefixes, odd sizes": partial(
        attention, shape=AttentionShape(1, 3, 1, 80, 0.11), block_size=16, forks=FORKS
    ),
    "shared latent prefixes": partial(
        attention, shape=AttentionShape(1, 2, 1, 64, 0.07, 512), block_size=64, forks=FORKS
    ),
}

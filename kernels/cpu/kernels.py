"""The kernel set of a CPU. It checks and allocates tensors, and hands their addresses to compiled code."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float32, int32, int64

from samebits.kernels.arithmetic import DOT_GROUP, FP8_BLOCK, MAX_VOCABULARY, MXFP4_BLOCK
from samebits.kernels.cpu import activations, experts, layers, matmul, sampling
from samebits.kernels.cpu.lanes import LANES
from samebits.kernels.cpu.memory import address
from samebits.kernels.interface import (
    SILU,
    Activation,
    KernelSet,
    Logprobs,
    Matrix,
    Routing,
    Truncation,
    weight_size,
)


class Groups(NamedTuple):
    """Matrix m of a stack takes the items order[bounds[m] : bounds[m + 1]], each token * slots + slot."""

    order: Tensor
    bounds: Tensor
    tokens: int
    slots: int
    matrices: int


@functools.lru_cache(maxsize=64)
def _group_by_slot(tokens: int, slots: int) -> Groups:
    order = torch.arange(tokens * slots).view(tokens, slots).T.contiguous()
    return Groups(order, torch.arange(slots + 1) * tokens, tokens, slots, slots)


@functools.lru_cache(maxsize=8)
def _fp32_bits(value: float) -> int:
    return int(torch.tensor(value, dtype=float32).view(int32))


def _multiply(x: Tensor, weight: Matrix, groups: Groups, out: Tensor, scale: float = 1.0) -> Tensor:
    """`x` is [tokens, slots, columns], or [tokens, columns] if a token's slots share their input."""
    order, bounds, tokens, slots, matrices = groups
    if weight.values.shape[0] != matrices:
        raise ValueError(f"Expected a stack of {matrices} matrices, got {weight.values.shape[0]}.")
    if x.ndim == 2:
        source, slot_stride = address(x, bfloat16, tokens, weight.columns), 0
    else:
        source, slot_stride = address(x, bfloat16, tokens, slots, weight.columns), x.stride(1)
    matmul.multiply(
        (tokens + matmul.PANEL_COST) * slots * weight.rows * weight.columns,
        *(source, slots, x.stride(0), slot_stride),
        *(order.data_ptr(), bounds.data_ptr(), matrices),
        weight.values.data_ptr(),
        0 if weight.scales is None else weight.scales.data_ptr(),
        weight.is_mxfp4,
        address(weight.bias, bfloat16, matrices * weight.rows),
        *(weight.rows, weight.columns, _fp32_bits(scale)),
        *(out.data_ptr(), out.dtype == float32),
    )
    return out


def _activate(gates: tuple[int, int], x: tuple[int, int], out: Tensor, activation: Activation) -> Tensor:
    """Each input is an address and a stride."""
    width, form = out.shape[-1], (float(activation.slope), float(activation.limit))
    kind = activations.KINDS.index(activation.kind)
    activations.activate(*gates, *x, out.numel() // width, width, kind, *form, out.data_ptr())
    return out


def _gate_halves(x: Tensor) -> Tensor:
    *leading, width = x.shape
    if width % 2:
        raise ValueError(f"A gated weight needs an even number of rows, not {width}.")
    gates, ups = x.data_ptr(), x.data_ptr() + width // 2 * bfloat16.itemsize
    return _activate((gates, width), (ups, width), torch.empty(*leading, width // 2, dtype=bfloat16), SILU)


def _settings(columns: Sequence[Tensor | None], rows: int) -> tuple[int, int, int, int]:
    temperature, top_k, top_p, min_p = map(address, columns, (float32, int32, float32, float32), [rows] * 4)
    return temperature, top_k, top_p, min_p


def _logit_rows(logits: Tensor) -> tuple[int, int]:
    """Their address and stride."""
    rows, size = logits.shape
    if not 0 < size <= MAX_VOCABULARY:
        raise ValueError(f"A row needs from 1 to {MAX_VOCABULARY} logits, not {size}.")
    return address(logits, float32, rows, size), logits.stride(0)


class CpuKernels(KernelSet[Groups]):
    """Matrix products and attention use up to `torch.get_num_threads()` threads."""

    invariant = True

    def pack(self, values: Tensor, scales: Tensor | None = None, bias: Tensor | None = None) -> Matrix:
        rows, columns = weight_size(values)
        if values.dtype not in ((bfloat16,) if scales is None else (torch.float8_e4m3fn, torch.uint8)):
            raise ValueError(
                f"A weight is bf16 without scales or FP8 or MXFP4 with them, and this is {values.dtype}."
            )
        panels = matmul.to_panels(values.reshape(-1, *values.shape[-2:]), DOT_GROUP)
        if scales is not None:
            kind, block = (torch.uint8, MXFP4_BLOCK) if values.dtype == torch.uint8 else (float32, FP8_BLOCK)
            scales = matmul.to_panels(scales.to(kind).reshape(len(panels), rows, -(-columns // block)), 1)
        return Matrix(rows, columns, panels, scales, None if bias is None else bias.cpu().contiguous())

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.values[0, ids // LANES, : table.columns, ids % LANES]

    def linear(self, x: Tensor, weight: Matrix, dtype: torch.dtype = bfloat16) -> Tensor:
        if dtype not in (bfloat16, float32):
            raise ValueError(f"A linear layer gives bf16 or fp32, not {dtype}.")
        out = torch.empty(len(x), weight.rows, dtype=dtype)
        return _multiply(x.flatten(1), weight, _group_by_slot(len(x), 1), out)

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return _gate_halves(self.linear(x, weight))

    def activate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        rows, width = x.shape
        gate = gate if gate.shape == x.shape else gate.expand(rows, width).contiguous()
        gates, source = ((address(each, bfloat16, rows, width), each.stride(0)) for each in (gate, x))
        return _activate(gates, source, torch.empty(rows, width, dtype=bfloat16), activation)

    def softcap(self, logits: Tensor, cap: float) -> Tensor:
        logits, out = logits.contiguous(), torch.empty(logits.shape, dtype=float32)
        activations.softcap(address(logits, float32, *out.shape), out.numel(), float(cap), out.data_ptr())
        return out

    def head_linear(self, x: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        tokens, heads, _ = x.shape
        out = torch.empty(tokens, heads, weight.rows, dtype=bfloat16)
        return _multiply(x, weight, _group_by_slot(tokens, heads), out, scale)

    def norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        x = x.flatten(1)
        rows, width = x.shape
        out, gain = torch.empty(rows, width, dtype=bfloat16), gain.float()
        source, gains = address(x, bfloat16, rows, width), address(gain, float32, width)
        layers.norm(source, x.stride(0), gains, float(epsilon), rows, width, out.data_ptr())
        return out

    def add_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, epsilon: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        x = x.flatten(1)
        rows, width = x.shape
        total = torch.empty(rows, width, dtype=bfloat16)
        new, old = address(x, bfloat16, rows, width), address(residual, bfloat16, rows, width)
        layers.add(new, x.stride(0), old, residual.stride(0), float(scale), rows, width, total.data_ptr())
        return self.norm(total, gain, epsilon), total

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        tokens, count = logits.shape
        if not (0 < routing.top_k <= count and routing.top_groups > 0 and count % routing.groups == 0):
            raise ValueError(f"{routing} does not fit {count} experts.")
        ids = torch.empty(tokens, routing.top_k, dtype=int32)
        weights = torch.empty(tokens, routing.top_k, dtype=float32)
        experts.route(
            *_logit_rows(logits),
            *(address(bias, float32, count), tokens, count, routing.top_k),
            routing.scoring == "softmax",
            bool(routing.normalize),
            float(routing.scale),
            *(routing.groups, routing.top_groups, routing.group_leaders),
            *(ids.data_ptr(), weights.data_ptr()),
        )
        return ids, weights

    def group(self, expert_ids: Tensor, experts: int) -> Groups:
        tokens, slots = expert_ids.shape
        ids, order = expert_ids.flatten().sort(stable=True)
        bounds = torch.searchsorted(ids, torch.arange(experts + 1, dtype=ids.dtype))
        return Groups(order, bounds, tokens, slots, experts)

    def expert_gated_linear(self, x: Tensor, weight: Matrix, groups: Groups) -> Tensor:
        return _gate_halves(self.expert_linear(x, weight, groups))

    def expert_linear(self, x: Tensor, weight: Matrix, groups: Groups) -> Tensor:
        out = torch.zeros(groups.tokens, groups.slots, weight.rows, dtype=bfloat16)
        return _multiply(x.flatten(2) if x.ndim == 4 else x, weight, groups, out)

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        tokens, slots, width = outputs.shape
        outputs, weights = outputs.contiguous(), weights.contiguous()
        shared = None if shared is None else shared.contiguous()
        out = torch.empty(tokens, width, dtype=bfloat16)
        experts.combine(
            address(outputs, bfloat16, tokens, slots, width),
            address(weights, float32, tokens, slots),
            address(shared, bfloat16, tokens, width),
            *(tokens, slots, width, out.data_ptr()),
        )
        return out

    def truncate(self, logits: Tensor, truncation: Truncation) -> Tensor:
        rows, size = logits.shape
        columns = [column.contiguous() for column in truncation]
        out = torch.empty(rows, size, dtype=float32)
        sampling.truncate(*_logit_rows(logits), *_settings(columns, rows), rows, size, out.data_ptr())
        return out

    def draw(self, logits: Tensor, noise: Tensor | None, truncation: Truncation | None = None) -> Tensor:
        rows, size = logits.shape
        noise = None if noise is None else noise.contiguous()
        columns = [column.contiguous() for column in truncation] if truncation else [None] * 4
        tokens = torch.empty(rows, dtype=int32)
        sources = *_logit_rows(logits), *_settings(columns, rows), address(noise, int64, rows)
        sampling.draw(*sources, rows, size, tokens.data_ptr())
        return tokens

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> Logprobs:
        rows, size = logits.shape
        if count > size:
            raise ValueError(f"A row of {size} logits has no {count} best.")
        tokens = tokens.contiguous()
        chosen = torch.empty(rows, dtype=float32)
        ids, top = torch.empty(rows, count, dtype=int32), torch.empty(rows, count, dtype=float32)
        sampling.logprobs(
            *_logit_rows(logits),
            *(address(tokens, int32, rows), rows, size, count),
            *(chosen.data_ptr(), ids.data_ptr(), top.data_ptr()),
        )
        return Logprobs(chosen, ids, top)

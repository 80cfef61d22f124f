"""The operations from stock torch. They serve --no-invariant: the tests' control and the speed baseline.

A CPU multiplies in fp32. Its bf16 matmul happens to be invariant on some models, and would be no control.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from samebits.kernels.arithmetic import FP8_BLOCK, MXFP4_BLOCK, ROUTER_EPSILON
from samebits.kernels.interface import (
    GREEDY,
    NO_EXPERT,
    NO_TOKEN,
    SILU,
    Activation,
    KernelSet,
    Logprobs,
    Matrix,
    Routing,
    Truncation,
)


class SortedSlots(NamedTuple):
    order: Tensor  # indices into the flattened [tokens, slots], by expert
    ends: Tensor  # int32 [experts]: where each expert's run of `order` ends
    shape: torch.Size


def widen_mxfp4(values: Tensor, exponents: Tensor) -> Tensor:
    """To bf16, which holds every value exactly."""
    codes = torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)
    # E2M1's bits, at the foot of fp16's exponent, are its value times 2^-14.
    halves = ((codes & 7).short() << 9 | (codes & 8).short() << 12).view(torch.float16)
    powers = (exponents.int() << 23).view(torch.float32).repeat_interleave(MXFP4_BLOCK, dim=-1)
    return halves.float().mul_(2**14).mul_(powers).bfloat16()


def activated(gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
    if activation.kind == "clamped":
        gate, x = gate.clamp(max=activation.limit), x.clamp(-activation.limit, activation.limit)
        return gate * (gate * activation.slope).sigmoid() * (x + 1)
    if activation.kind == "gelu":
        return functional.gelu(gate, approximate="tanh") * x
    if activation.kind == "silu":
        return functional.silu(gate) * x
    return (gate.sigmoid() if activation.kind == "sigmoid" else gate) * x


def _dequantized(values: Tensor, scales: Tensor | None) -> Tensor:
    if scales is None:
        return values
    if values.dtype == torch.uint8:
        return widen_mxfp4(values, scales)
    scales = scales.repeat_interleave(FP8_BLOCK, dim=-1)[..., : values.shape[-1]]
    return values.float().mul_(scales).bfloat16()


def _gated(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    return activated(gate, up, SILU)


class StockKernels(KernelSet[SortedSlots]):
    invariant = False

    def _operand(self, x: Tensor) -> Tensor:
        return x if self.device.type == "cuda" else x.float()

    def linear(self, x: Tensor, weight: Matrix, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        x, values = self._operand(x), self._operand(_dequantized(weight.values, weight.scales))
        bias = None if weight.bias is None else self._operand(weight.bias)
        if x.dtype == torch.bfloat16 and dtype == torch.float32:
            product = torch.mm(x, values.T, out_dtype=dtype)
            return product if bias is None else product + bias
        return functional.linear(x, values, bias).to(dtype)

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return _gated(self.linear(x, weight))

    def head_linear(self, x: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        product = torch.bmm(self._operand(x).transpose(0, 1), self._operand(weight.values).mT)
        return (product * scale).transpose(0, 1).bfloat16().contiguous()

    def activate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return activated(self._operand(gate), self._operand(x), activation).bfloat16()

    def softcap(self, logits: Tensor, cap: float) -> Tensor:
        return (logits / cap).tanh() * cap

    def norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return functional.rms_norm(x.to(gain.dtype), gain.shape, gain, epsilon).bfloat16()

    def add_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, epsilon: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        total = torch.add(self._operand(residual), x, alpha=scale).bfloat16()
        return self.norm(total, gain, epsilon), total

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
        merits = scores if bias is None else scores + bias
        if routing.groups > 1:
            grouped = torch.unflatten(merits, -1, (routing.groups, -1))
            group_merits = grouped.topk(routing.group_leaders).values.sum(-1)
            best = group_merits.topk(routing.top_groups).indices
            left_out = torch.ones_like(group_merits, dtype=torch.bool).scatter_(-1, best, False)
            merits = grouped.masked_fill(left_out[..., None], -torch.inf).flatten(-2)
        ids = merits.topk(routing.top_k).indices
        weights = scores.gather(-1, ids)
        if routing.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + ROUTER_EPSILON)
        return ids.int(), weights * routing.scale

    def group(self, expert_ids: Tensor, experts: int) -> SortedSlots:
        ids, order = expert_ids.masked_fill(expert_ids == NO_EXPERT, experts).flatten().sort()
        every_expert = torch.arange(experts, dtype=torch.int32, device=self.device)
        ends = torch.searchsorted(ids, every_expert, right=True, out_int32=True)
        return SortedSlots(order, ends, expert_ids.shape)

    def expert_gated_linear(self, x: Tensor, weight: Matrix, groups: SortedSlots) -> Tensor:
        return _gated(self.expert_linear(x, weight, groups))

    def expert_linear(self, x: Tensor, weight: Matrix, groups: SortedSlots) -> Tensor:
        rows = x[groups.order // groups.shape[1]] if x.ndim == 2 else x.flatten(0, 1)[groups.order]
        return self._by_expert(rows, weight, groups)

    def _by_expert(self, x: Tensor, weight: Matrix, groups: SortedSlots) -> Tensor:
        """From rows in the order of `groups` to [tokens, slots, weight.rows]."""
        if self.device.type == "cuda":
            product = torch._grouped_mm(x, _dequantized(weight.values, weight.scales).mT, offs=groups.ends)
        else:  # Widening the whole stack to fp32 would cost far more than the few experts in use.
            product = x.new_zeros(len(x), weight.rows)
            ends = groups.ends.tolist()
            for expert, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
                if start < end:
                    scales = None if weight.scales is None else weight.scales[expert]
                    matrix = Matrix(weight.rows, weight.columns, weight.values[expert], scales)
                    product[start:end] = self.linear(x[start:end], matrix)
        if weight.bias is not None:
            rows = torch.arange(len(x), dtype=torch.int32, device=self.device)
            experts = torch.searchsorted(groups.ends[:-1], rows, right=True)
            product = product + weight.bias.view(-1, weight.rows)[experts]
        return x.new_empty(product.shape).index_copy_(0, groups.order, product).view(*groups.shape, -1)

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        total = (outputs * weights[..., None]).sum(1)
        return (total if shared is None else total + shared).bfloat16()

    def truncate(self, logits: Tensor, truncation: Truncation) -> Tensor:
        temperature, top_k, top_p, min_p = (column[:, None] for column in truncation)
        ranked, ids = (logits / temperature).sort(descending=True, stable=True)
        weights = (ranked - ranked[:, :1]).exp()
        ranks = torch.arange(logits.shape[1], device=self.device)
        removed = (weights < min_p) | ((top_k > 0) & (ranks >= top_k))
        reached = weights.masked_fill(removed, 0).cumsum(-1)
        removed[:, 1:] |= (top_p < 1) & (reached[:, :-1] >= top_p * reached[:, -1:])
        return torch.empty_like(ranked).scatter_(-1, ids, ranked.masked_fill(removed, -torch.inf))

    def draw(self, logits: Tensor, noise: Tensor | None, truncation: Truncation | None = None) -> Tensor:
        if truncation is not None:
            logits = self.truncate(logits, truncation)
        best, tokens = logits.max(-1)
        if noise is not None:
            reached = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
            uniform = (noise >> 10).double() / 2**53  # exact, so it stays below 1
            drawn = torch.searchsorted(reached, uniform[:, None] * reached[:, -1:], right=True)
            tokens = torch.where(noise == GREEDY, tokens, drawn[:, 0])
        return tokens.masked_fill(~best.isfinite(), NO_TOKEN).int()

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> Logprobs:
        logprobs = logits.log_softmax(-1)
        chosen = logprobs.gather(-1, tokens.clamp(min=0).long()[:, None])[:, 0]
        top, top_ids = logprobs.topk(count)
        return Logprobs(chosen.masked_fill(tokens == NO_TOKEN, torch.nan), top_ids.int(), top)

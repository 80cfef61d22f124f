"""The kernel set of a GPU."""

import torch
from torch import Tensor

from samebits.kernels.cuda.matmul import dense_product, expert_product
from samebits.kernels.cuda.norm import norm
from samebits.kernels.cuda.routing import ExpertGroups, combine, group, route
from samebits.kernels.cuda.sampling import Spans
from samebits.kernels.cuda.tiles import Product, Tile, product_tile
from samebits.kernels.cuda.truncation import truncate
from samebits.kernels.interface import KernelSet, Logprobs, Matrix, Routing, Truncation


def _tile(x: Tensor, weight: Matrix, *, gated: bool = False, heads: int = 1, experts: int = 0) -> Tile:
    product = Product(weight.rows, weight.columns, gated, weight.scales is not None, heads, experts)
    return product_tile(product, len(x))


class CudaKernels(KernelSet[ExpertGroups]):
    invariant = True

    def linear(self, x: Tensor, weight: Matrix, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return dense_product(x, weight, _tile(x, weight), dtype=dtype)

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return dense_product(x, weight, _tile(x, weight, gated=True), gated=True)

    def head_linear(self, x: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        return dense_product(x, weight, _tile(x, weight, heads=x.shape[1]), scale=float(scale))

    def norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return norm(x, None, gain, epsilon)[0]

    def add_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, epsilon: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        return norm(x, residual, gain, epsilon, scale)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return route(logits, routing, bias)

    def group(self, expert_ids: Tensor, experts: int) -> ExpertGroups:
        return group(expert_ids, experts)

    def expert_gated_linear(self, x: Tensor, weight: Matrix, groups: ExpertGroups) -> Tensor:
        tile = _tile(x, weight, gated=True, experts=groups.experts)
        return expert_product(x, weight, tile, groups, gated=True)

    def expert_linear(self, x: Tensor, weight: Matrix, groups: ExpertGroups) -> Tensor:
        return expert_product(x, weight, _tile(x, weight, experts=groups.experts), groups, gated=False)

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        return combine(outputs, weights, shared)

    def truncate(self, logits: Tensor, truncation: Truncation) -> Tensor:
        return truncate(logits, truncation)

    def draw(self, logits: Tensor, noise: Tensor | None, truncation: Truncation | None = None) -> Tensor:
        return Spans(logits, noise, truncation).draw()

    def draw_and_score(
        self, logits: Tensor, noise: Tensor | None, truncation: Truncation | None, count: int
    ) -> tuple[Tensor, Logprobs]:
        spans = Spans(logits, noise, truncation, scored=True)
        tokens = spans.draw()
        return tokens, spans.logprobs(tokens, count)

    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> Logprobs:
        return Spans(logits, scored=True).logprobs(tokens, count)

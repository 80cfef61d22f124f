"""The kernel set of a GPU."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from samebits.kernels.cuda.activations import activate, softcap
from samebits.kernels.cuda.embedding import embed_share
from samebits.kernels.cuda.matmul import dense_product, expert_product, mxfp4_product
from samebits.kernels.cuda.mxfp4 import repack
from samebits.kernels.cuda.norm import gated_norm, norm
from samebits.kernels.cuda.routing import ExpertGroups, combine, group, route
from samebits.kernels.cuda.sampling import Spans
from samebits.kernels.cuda.tiles import Product, Tile, product_tile
from samebits.kernels.cuda.truncation import truncate
from samebits.kernels.cuda.widen import widened
from samebits.kernels.interface import (
    Activation,
    FirstT,
    KernelSet,
    Logprobs,
    Matrix,
    Routing,
    SecondT,
    Truncation,
)

# From this many tokens on, FP8 weights are widened once, and take the faster bf16 product.
_WIDENED_FROM = 2048


def _product(
    weight: Matrix, gated: bool = False, heads: int = 1, experts: int = 0, slots: int = 1
) -> Product:
    fp8 = weight.scales is not None and not weight.is_mxfp4
    return Product(weight.rows, weight.columns, gated, fp8, heads, experts, slots, weight.is_mxfp4)


class CudaKernels(KernelSet[ExpertGroups]):
    invariant = True

    def pack(self, values: Tensor, scales: Tensor | None = None, bias: Tensor | None = None) -> Matrix:
        matrix = super().pack(values, scales, bias)
        if matrix.is_mxfp4 and matrix.scales is not None:
            values, scales = repack(matrix.values, matrix.scales)
            matrix = replace(matrix, values=values, scales=scales)
        # Products read weights before they wait. This launch waits for a kernel that just wrote them.
        torch.zeros(1, device=self.device)
        return matrix

    def multiply(self, product: Product, tokens: int, run: Callable[[Tile], Tensor]) -> Tensor:
        """Every matrix product gets its tile here, so that a tuner can try others."""
        tile = product_tile(product, tokens)
        if self.overlaps and tile.streamed and tile.persistent:  # it would leave a gather no registers
            tile = tile.portable(fp8=False, dense=not product.experts)
        return run(replace(tile, pace=0) if tile.pace and not self.runs_ahead else tile)

    def embed_share(self, table: Matrix, ids: Tensor, first: int) -> Tensor:
        return embed_share(table.values, ids, first)

    def linear(self, x: Tensor, weight: Matrix, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return self._dense(x, weight, False, dtype)

    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        return self._dense(x, weight, True, torch.bfloat16)

    def _dense(self, x: Tensor, weight: Matrix, gated: bool, dtype: torch.dtype) -> Tensor:
        widening = weight.scales is not None and len(x) >= _WIDENED_FROM
        source = widened(weight) if widening else weight

        def run(tile: Tile) -> Tensor:
            # The other streamed kernels would read the widened weights before they are written.
            tile = tile.portable(fp8=False) if widening and not tile.persistent else tile
            return dense_product(x, source, tile, gated=gated, dtype=dtype)

        return self.multiply(_product(source, gated), len(x), run)

    def head_linear(self, x: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        run = partial(dense_product, x, weight, scale=float(scale))
        return self.multiply(_product(weight, heads=x.shape[1]), len(x), run)

    def activate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        return activate(gate, x, activation)

    def softcap(self, logits: Tensor, cap: float) -> Tensor:
        return softcap(logits, cap)

    def norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return norm(x, None, gain, epsilon)[0]

    def gated_norm(self, gate: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return gated_norm(gate, x, gain, epsilon)

    def add_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, epsilon: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        return norm(x, residual, gain, epsilon, scale)

    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return route(logits, routing, bias)

    def group(self, expert_ids: Tensor, experts: int) -> ExpertGroups:
        return group(expert_ids, experts)

    def expert_gated_linear(self, x: Tensor, weight: Matrix, groups: ExpertGroups) -> Tensor:
        return self._by_expert(x, weight, groups, gated=True)

    def expert_linear(self, x: Tensor, weight: Matrix, groups: ExpertGroups) -> Tensor:
        if weight.is_mxfp4:
            return self._by_mxfp4(x, weight, groups, None)
        return self._by_expert(x, weight, groups, gated=False)

    def expert_activated_linear(
        self, x: Tensor, weight: Matrix, groups: ExpertGroups, activation: Activation
    ) -> Tensor:
        if weight.is_mxfp4:
            return self._by_mxfp4(x, weight, groups, activation)
        return super().expert_activated_linear(x, weight, groups, activation)

    def _expert_product(self, weight: Matrix, groups: ExpertGroups, gated: bool) -> Product:
        """With EP, a row of one slot was sent here for it. A row of several has most of them elsewhere.

        A model that picks one expert is taken for the first, which costs it only time.
        """
        slots = groups.ids.shape[1]
        experts = groups.experts * (self.expert_ranks if slots > 1 else 1)
        return _product(weight, gated, experts=experts, slots=slots)

    def _by_mxfp4(
        self, x: Tensor, weight: Matrix, groups: ExpertGroups, activation: Activation | None
    ) -> Tensor:
        product = self._expert_product(weight, groups, activation is not None)
        return self.multiply(
            product, len(x), partial(mxfp4_product, x, weight, groups=groups, activation=activation)
        )

    def _by_expert(self, x: Tensor, weight: Matrix, groups: ExpertGroups, *, gated: bool) -> Tensor:
        product = self._expert_product(weight, groups, gated)
        return self.multiply(product, len(x), partial(expert_product, x, weight, groups=groups, gated=gated))

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        return combine(outputs, weights, shared)

    def gated_combine(self, outputs: Tensor, weights: Tensor, shared: Tensor, gate: Tensor) -> Tensor:
        return combine(outputs, weights, shared, gate)

    def together(self, first: Callable[[], FirstT], second: Callable[[], SecondT]) -> tuple[FirstT, SecondT]:
        """In a graph they become two branches. An eager step is so large that each kernel fills the GPU."""
        if not (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return first(), second()
        main = torch.cuda.current_stream()
        branch = self._branches[main]
        branch.wait_stream(main)
        with torch.cuda.stream(branch):
            result = first()
        results = result, second()
        main.wait_stream(branch)
        return results

    @cached_property
    def _branches(self) -> dict[torch.cuda.Stream, torch.cuda.Stream]:
        """One for each stream, since what a branch allocates is used there."""
        return defaultdict(torch.cuda.Stream)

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

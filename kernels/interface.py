"""The operations that a model is built from. docs/internals/arithmetic.md defines each to the bit.

Activations are bf16 unless a method says otherwise. Their last dimension is contiguous; the others may be
strided views. No method changes its arguments, and on a GPU none waits for the device.

In an invariant set, `linear`, `expert_linear`, `norm`, `add_norm` and `add` also take an `x` in the form of
gathered.py.
"""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

GroupsT = TypeVar("GroupsT")
FirstT = TypeVar("FirstT")
SecondT = TypeVar("SecondT")


@dataclass(frozen=True)
class Matrix:
    """A weight of `rows` outputs by `columns` inputs, or a stack of them, as a kernel set packed it."""

    rows: int
    columns: int
    values: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None

    @property
    def is_mxfp4(self) -> bool:
        return self.values.dtype == torch.uint8

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.values, self.scales, self.bias) if part is not None)


def weight_size(values: Tensor) -> tuple[int, int]:
    """The rows and columns of what `KernelSet.pack` takes."""
    return values.shape[-2], values.shape[-1] * (2 if values.dtype == torch.uint8 else 1)


@dataclass(frozen=True)
class Routing:
    """How router logits become a choice of experts."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = False
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    # A group's score is the sum of this many of its best experts' scores.
    group_leaders: Literal[1, 2] = 1


@dataclass(frozen=True)
class Activation:
    """What a gate goes through before it multiplies. The slope and the limit belong to `clamped`."""

    kind: Literal["silu", "gelu", "clamped", "sigmoid", "identity"]
    slope: float = 0.0
    limit: float = 0.0


SILU, SIGMOID, IDENTITY = Activation("silu"), Activation("sigmoid"), Activation("identity")


class Truncation(NamedTuple):
    """For each row of logits, how to reshape its distribution. The neutral values are 1, 0, 1 and 0."""

    temperature: Tensor  # fp32, above 0
    top_k: Tensor  # int32
    top_p: Tensor  # fp32
    min_p: Tensor  # fp32


class Logprobs(NamedTuple):
    chosen: Tensor  # fp32 [rows]
    top_ids: Tensor  # int32 [rows, count], best first
    top: Tensor  # fp32 [rows, count]


# As a row's noise: take its best token.
GREEDY = -1
# As a drawn token: the row holds NaN or +inf, or nothing but -inf.
NO_TOKEN = -1
# As an expert's id: this slot is left out.
NO_EXPERT = -1


class DecoderKernels(Protocol[GroupsT]):
    """The operations that the decoder calls. A trainer has its own, with gradients.

    The decoder must not merge the tokens' dimension with another. Where a trainer's padding decides their
    number, the inductor of torch 2.13 compiles the gradient of such a view wrongly.
    """

    @abstractmethod
    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        """The rows of a bf16 `table` that the int32 `ids` name."""

    def embed_share(self, table: Matrix, ids: Tensor, first: int) -> Tensor:
        """`embed`, by a `table` that has only the rows from `first` on. Any other id gets zero bytes."""
        own = ids - first
        nearest = own.clamp(0, table.rows - 1)
        return self.embed(table, nearest).masked_fill((own != nearest)[:, None], 0).contiguous()

    @abstractmethod
    def linear(self, x: Tensor, weight: Matrix, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """[tokens, columns] to [tokens, rows], in bf16 or fp32."""

    @abstractmethod
    def gated_linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """silu(gate) * up, where the first half of the rows gives gate and the second gives up. No bias."""

    @abstractmethod
    def activate(self, gate: Tensor, x: Tensor, activation: Activation) -> Tensor:
        """activation(gate) * x, for [tokens, width]. Either size of `gate` may be 1."""

    @abstractmethod
    def gate_halves(self, both: Tensor, activation: Activation) -> Tensor:
        """`activate`, of the first half of the last dimension and the second."""

    @abstractmethod
    def scale(self, x: Tensor, factor: float) -> Tensor: ...

    @abstractmethod
    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        """The sum of `add_norm`, alone."""

    @abstractmethod
    def softcap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap), in fp32."""

    @abstractmethod
    def norm(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        """RMSNorm of each row of [tokens, width]. Any gain, here or in attention, may be fp32."""

    @abstractmethod
    def norm_heads(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        """`norm` of each part of a contiguous row that is as long as `gain`."""

    def gated_norm(self, gate: Tensor, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return self.activate(gate, self.norm_heads(x, gain, epsilon), SILU)

    @abstractmethod
    def add_norm(
        self, x: Tensor, residual: Tensor, gain: Tensor, epsilon: float, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Add `x * scale` to the residual. Returns the RMSNorm of the sum, and the sum."""

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """From fp32 [tokens, experts], each token's experts (int32) and their weights (fp32), best first.

        The fp32 `bias` counts in the choice and not in the weights. Ids are in range even for NaN logits.
        """

    @abstractmethod
    def group(self, expert_ids: Tensor, experts: int) -> GroupsT:
        """Sort int32 [tokens, slots] by expert, for the two methods below.

        What they return for a slot that holds NO_EXPERT is undefined.
        """

    @abstractmethod
    def expert_gated_linear(self, x: Tensor, weight: Matrix, groups: GroupsT) -> Tensor:
        """`gated_linear` by each slot's expert: [tokens, columns] to [tokens, slots, rows / 2]."""

    @abstractmethod
    def expert_linear(self, x: Tensor, weight: Matrix, groups: GroupsT) -> Tensor:
        """`linear` by each slot's expert: [tokens, (slots,) columns] to [tokens, slots, rows]."""

    def expert_activated_linear(
        self, x: Tensor, weight: Matrix, groups: GroupsT, activation: Activation
    ) -> Tensor:
        return self.gate_halves(self.expert_linear(x, weight, groups), activation)

    @abstractmethod
    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        """The weighted sum of [tokens, slots, width] over its slots, plus the shared experts' output."""

    def gated_combine(self, outputs: Tensor, weights: Tensor, shared: Tensor, gate: Tensor) -> Tensor:
        """The shared experts' output is scaled by the sigmoid of `gate`, [tokens, 1]."""
        return self.combine(outputs, weights, self.activate(gate, shared, SIGMOID))

    def together(self, first: Callable[[], FirstT], second: Callable[[], SecondT]) -> tuple[FirstT, SecondT]:
        """Two pieces of work that do not need each other. In a graph, only the second may use the link."""
        return first(), second()


class KernelSet(DecoderKernels[GroupsT]):
    """One implementation of all the operations, on one device."""

    invariant: bool

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # What the layout means for the choice of tiles.
        self.runs_ahead = True  # not where NCCL's kernels come between, since they let no other start early
        self.overlaps = False  # a large step's gathers run beside its products
        self.expert_ranks = 1  # with EP, those that share a token's slots

    def pack(self, values: Tensor, scales: Tensor | None = None, bias: Tensor | None = None) -> Matrix:
        """Move a weight to the device, in the layout that this set multiplies by.

        `values` is [rows, columns] or [stack, rows, columns], in bf16 or float8_e4m3fn. FP8 comes with fp32
        `scales`, one for each row and each FP8_BLOCK columns, so that rows can be cut and joined freely.
        MXFP4, which only experts have, is uint8 with two columns to a byte. Its `scales` are uint8 too: an
        exponent for each MXFP4_BLOCK columns. `bias` is bf16, one for each row of each matrix.
        """

        def place(part: Tensor | None) -> Tensor | None:
            return None if part is None else part.to(self.device).contiguous()

        rows, columns = weight_size(values)
        return Matrix(rows, columns, values.to(self.device).contiguous(), place(scales), place(bias))

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return table.values.index_select(0, ids)

    def gate_halves(self, both: Tensor, activation: Activation) -> Tensor:
        gate, up = both.flatten(0, -2).chunk(2, dim=1)
        return self.activate(gate, up, activation).view(*both.shape[:-1], up.shape[1])

    def norm_heads(self, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        return self.norm(x.view(-1, len(gain)), gain, epsilon).view(x.shape)

    # torch rounds these single operations alike on every device.
    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.float().mul_(factor).bfloat16()

    def add(self, x: Tensor, residual: Tensor, scale: float = 1.0) -> Tensor:
        x = x.flatten(1)
        return residual + x if scale == 1 else x.float().mul_(scale).add_(residual).bfloat16()

    @abstractmethod
    def head_linear(self, x: Tensor, weight: Matrix, scale: float = 1.0) -> Tensor:
        """[tokens, heads, columns] to [tokens, heads, rows], through a bf16 stack of one matrix a head."""

    @abstractmethod
    def truncate(self, logits: Tensor, truncation: Truncation) -> Tensor:
        """fp32 logits over their temperature, with -inf for each token that top-k, top-p or min-p removes.

        A row that `draw` would refuse is still refused afterwards.
        """

    @abstractmethod
    def draw(self, logits: Tensor, noise: Tensor | None, truncation: Truncation | None = None) -> Tensor:
        """One int32 token for each row of fp32 logits, or NO_TOKEN.

        `noise` is int64: 63 random bits, or GREEDY, which goes with a neutral truncation. None makes every
        row greedy. The token follows the distribution that `truncate` gives, at a fraction of its cost.
        """

    def draw_and_score(
        self, logits: Tensor, noise: Tensor | None, truncation: Truncation | None, count: int
    ) -> tuple[Tensor, Logprobs]:
        """`draw`, and `logprobs` of the same logits at its tokens."""
        tokens = self.draw(logits, noise, truncation)
        return tokens, self.logprobs(logits, tokens, count)

    @abstractmethod
    def logprobs(self, logits: Tensor, tokens: Tensor, count: int) -> Logprobs:
        """The log-softmax of fp32 logits at the int32 `tokens`, and at each row's `count` best.

        `chosen` is NaN for NO_TOKEN. For a row that `draw` would refuse, it is NaN and the rest is undefined.
        """

"""The mixture of experts that a configuration asks for."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    layers: tuple[int, ...]  # the others have a dense MLP
    count: int
    width: int
    shared_width: int = 0  # of all shared experts, side by side
    shared_gate: bool = False  # a sigmoid of the input scales their output
    router_bias: bool = False  # which counts in the choice alone
    biases: bool = False  # ordinary ones, in the router and in each expert
    # As in Gemma 4: the layer has an MLP too, each has its own norms, and each expert a scale.
    beside_mlp: bool = False
    # The rest are the fields of kernels.interface.Routing, which cannot be imported without torch.
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_leaders: Literal[1, 2] = 1

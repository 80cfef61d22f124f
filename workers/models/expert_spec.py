"""The mixture of experts that a configuration asks for."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ExpertSpec:
    layers: tuple[int, ...]  # the others have a dense MLP
    count: int
    width: int
    shared_width: int = 0  # of all shared experts, side by side
    router_bias: bool = False
    # The rest are the fields of kernels.interface.Routing, which cannot be imported without torch.
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_leaders: Literal[1, 2] = 1

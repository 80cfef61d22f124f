"""What a family may state about itself. What it leaves out is as in Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samebits.workers.checkpoints.expert_names import SEPARATE, STACKED, ExpertNames
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import LatentSpec, Multipliers


class Biases(NamedTuple):
    """Which of attention's projections have a bias."""

    qkv: bool
    output: bool


def _read_biases(config: Settings) -> Biases:
    bias = config.flag("attention_bias")
    return Biases(qkv=bias, output=bias)


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    # For keys that config.json leaves out, as in transformers. A null in the file also hides the default.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rope_theta: float = 10000.0  # the default, which stands apart because the key has several places
    head_norms: bool = False

    read_biases: Callable[[Settings], Biases] = _read_biases
    read_latent: Callable[[Settings], LatentSpec] | None = None
    read_experts: Callable[[Settings, int], ExpertSpec] | None = None  # also takes the number of layers
    read_multipliers: Callable[[Settings], Multipliers] = lambda config: Multipliers()
    # A sliding window, if there is one, applies from this layer on.
    read_first_window_layer: Callable[[Settings], int] = lambda config: 0

    published_experts: ExpertNames = SEPARATE
    # As transformers 5 holds them in memory, and saves them with save_original_format=False.
    in_memory_experts: ExpertNames = STACKED

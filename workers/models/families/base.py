"""What a family may state about itself. What it leaves out is as in Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samebits.workers.checkpoints.expert_names import SEPARATE, STACKED, ExpertNames
from samebits.workers.models.expert_spec import ExpertSpec
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import LatentSpec, ModelSpec, Multipliers

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


class Biases(NamedTuple):
    """Which of attention's projections have a bias."""

    qkv: bool
    output: bool


def _read_biases(config: Settings) -> Biases:
    bias = config.flag("attention_bias")
    return Biases(qkv=bias, output=bias)


def every_nth_full(period: int, layers: int, other: str = SLIDING) -> list[str]:
    return [other if (layer + 1) % period else FULL for layer in range(layers)]


def all_sliding(config: Settings, layers: int) -> list[str]:
    return [SLIDING if config.has("sliding_window") else FULL] * layers


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architecture: str
    # The model types that may hold this one as their `text_config`, each with its architecture.
    wrappers: Mapping[str, str] = field(default_factory=dict)
    # For keys that config.json leaves out, as in transformers. A null in the file also hides the default.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    rope_theta: float = 10000.0  # the default, which stands apart because the key has several places
    head_norms: bool = False
    # Settings that most families lack, and are refused for.
    extra_keys: tuple[str, ...] = ()
    layer_types: tuple[str, ...] = (FULL,)
    quantization: str = "fp8"

    read_biases: Callable[[Settings], Biases] = _read_biases
    read_latent: Callable[[Settings], LatentSpec] | None = None
    read_experts: Callable[[Settings, int], ExpertSpec | None] | None = (
        None  # also takes the number of layers
    )
    read_multipliers: Callable[[Settings], Multipliers] = lambda config: Multipliers()
    # For a file without `layer_types`.
    read_layer_types: Callable[[Settings, int], list[str]] = lambda config, layers: [FULL] * layers
    # If windowed layers have a rope of their own: its theta in an older file, given that of the others.
    read_window_theta: Callable[[Settings, float], float] | None = None
    # Whatever else differs. It takes a spec that has all its `layer_specs`, and the type of each layer.
    finish: Callable[[Settings, ModelSpec, list[str]], ModelSpec] = lambda config, spec, types: spec

    published_experts: ExpertNames = SEPARATE
    # As transformers 5 holds them in memory, and saves them with save_original_format=False.
    in_memory_experts: ExpertNames = STACKED

"""OLMo 3: OLMo 2 with a window in three layers of four. Only the fourth has its rope scaled."""

from dataclasses import replace

from samebits.workers.models.families import olmo2
from samebits.workers.models.families.base import FULL, SLIDING, every_nth_full

FAMILY = replace(
    olmo2.FAMILY,
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    defaults={"rms_norm_eps": 1e-5, "sliding_window": 4096},
    rope_theta=5e5,
    layer_types=(FULL, SLIDING),
    read_layer_types=lambda config, layers: every_nth_full(4, layers),
    read_window_theta=lambda config, theta: theta,
)

"""OLMo 2: a norm after each block and none before, and norms over all query heads and all key heads."""

from dataclasses import replace

from samebits.workers.models.families.base import (
    Family,
)

FAMILY = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    defaults={"rms_norm_eps": 1e-5},
    finish=lambda config, spec, types: replace(spec, norms="after", wide_norms=True),
)

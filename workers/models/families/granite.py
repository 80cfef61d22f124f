"""Granite: Llama with four constant multipliers."""

from samebits.workers.models.families.base import Family
from samebits.workers.models.settings import Settings
from samebits.workers.models.spec import Multipliers


def read_multipliers(config: Settings) -> Multipliers:
    return Multipliers(
        embedding=config.number("embedding_multiplier", 1),
        attention=config.number("attention_multiplier", 1),
        residual=config.number("residual_multiplier", 1),
        logits=1 / config.number("logits_scaling", 1),
    )


FAMILY = Family(model_type="granite", architecture="GraniteForCausalLM", read_multipliers=read_multipliers)

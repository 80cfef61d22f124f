"""Llama, from which the other families state their differences."""

from samebits.workers.models.families.base import Family

FAMILY = Family(model_type="llama", architecture="LlamaForCausalLM")

"""The families that are served."""

from samebits.workers.models.families import (
    deepseek_v2,
    deepseek_v3,
    granitemoe,
    llama,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
)

FAMILIES = {
    family.model_type: family
    for family in (
        llama.FAMILY,
        qwen2.FAMILY,
        qwen3.FAMILY,
        qwen3_moe.FAMILY,
        granitemoe.FAMILY,
        mixtral.FAMILY,
        deepseek_v2.FAMILY,
        deepseek_v3.FAMILY,
    )
}

# A spec does not record its family, so any family's checkpoint may use any of these. Published names come
# first, and so win a tie.
EXPERT_NAMINGS = (
    *(family.published_experts for family in FAMILIES.values()),
    *(family.in_memory_experts for family in FAMILIES.values()),
)

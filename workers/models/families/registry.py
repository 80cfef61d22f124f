"""The families that are served."""

from samebits.workers.models.families import (
    deepseek_v2,
    deepseek_v3,
    gemma3_text,
    gemma4_text,
    gemma4_unified_text,
    glm4_moe,
    glm4_moe_lite,
    gpt_oss,
    granite,
    granitemoe,
    kimi_k2,
    llama,
    ministral3,
    mistral,
    mixtral,
    olmo2,
    olmo3,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5_moe_text,
    qwen3_5_text,
    qwen3_moe,
    qwen3_next,
    smollm3,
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
        gemma3_text.FAMILY,
        gemma4_text.FAMILY,
        gemma4_unified_text.FAMILY,
        glm4_moe.FAMILY,
        glm4_moe_lite.FAMILY,
        gpt_oss.FAMILY,
        granite.FAMILY,
        kimi_k2.FAMILY,
        mistral.FAMILY,
        ministral3.FAMILY,
        olmo2.FAMILY,
        olmo3.FAMILY,
        qwen2_moe.FAMILY,
        qwen3_5_text.FAMILY,
        qwen3_5_moe_text.FAMILY,
        qwen3_next.FAMILY,
        smollm3.FAMILY,
    )
}
# For each multimodal model type, its text model's type where the file does not name one.
WRAPPERS = {wrapper: name for name, family in reversed(FAMILIES.items()) for wrapper in family.wrappers}

# A spec does not record its family, so any family's checkpoint may use any of these. Published names come
# first, and so win a tie.
EXPERT_NAMINGS = (
    *(family.published_experts for family in FAMILIES.values()),
    *(family.in_memory_experts for family in FAMILIES.values()),
)

"""Mistral: Llama with a sliding window, which its later versions turn off."""

from samebits.workers.models.families.base import FULL, SLIDING, Biases, Family, all_sliding

FAMILY = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    wrappers={"mistral3": "Mistral3ForConditionalGeneration"},
    defaults={"sliding_window": 4096, "num_key_value_heads": 8},
    layer_types=(FULL, SLIDING),
    read_biases=lambda config: Biases(qkv=False, output=False),
    read_layer_types=all_sliding,
)

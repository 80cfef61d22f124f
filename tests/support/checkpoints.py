"""A tiny random checkpoint of each family.

transformers writes the configuration and decides the tensors' names and shapes. The values come from an
integer hash of those names, so they are the same on every machine. Attention is sharp, and norms and biases
are random, so that a wrong rotation or scale shows in the logprobs.
"""

import copy
import hashlib
import json
import math
import os
import re
import tempfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from samebits.workers.checkpoints import dummy, hashing
from samebits.workers.checkpoints.rows import FP8, Rows

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"

# Families share their sizes, so that they share compiled kernels.
_COMMON = {
    "vocab_size": 384,
    "hidden_size": 256,
    "intermediate_size": 320,  # two and a half FP8 blocks
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_STACKED_EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 64}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 256}
_DEEPSEEK = {
    "num_key_value_heads": 8,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 64,
    "v_head_dim": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "n_group": 4,
    "topk_group": 2,
}
_CONFIGS = {
    "llama": {
        "attention_bias": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e4,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 256,
        },
    },
    "qwen2": {"tie_word_embeddings": True, "rope_parameters": _YARN},
    "qwen3": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "qwen3_moe": {
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "granitemoe": {
        **_STACKED_EXPERTS,
        "tie_word_embeddings": True,
        "embedding_multiplier": 3.3,
        "attention_multiplier": 0.125,
        "residual_multiplier": 0.6,
        "logits_scaling": 1.7,
    },
    "mixtral": _STACKED_EXPERTS,
    "deepseek_v2": {
        **_DEEPSEEK,
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 1.5,
        "rope_parameters": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": {
        **_DEEPSEEK,
        "q_lora_rank": 128,
        "n_shared_experts": 1,
        "rope_parameters": {**_YARN, "mscale": 1.3, "mscale_all_dim": 1.0},
    },
}
# These have full attention in every layer, and heads that divide among eight ranks.
BASIC = (*_CONFIGS, "qwen3_fp8", "deepseek_v3_fp8")

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# Windows end within a tile, and are shorter than the tests' texts.
_WINDOWS = {"sliding_window": 24, "num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL]}
_GEMMA = {**_WINDOWS, "head_dim": 32, "final_logit_softcapping": 12.0}
_GEMMA_4 = {**_GEMMA, "global_head_dim": 64, "vocab_size_per_layer_input": 384}
_SHARED_EXPERT = {
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
_DELTA = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 64,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 8192,
}
_GLM = {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
_CONFIGS |= {
    "granite": {key: value for key, value in _CONFIGS["granitemoe"].items() if key not in _STACKED_EXPERTS},
    "mistral": {"sliding_window": 24},
    "ministral3": {"head_dim": 32, "rope_parameters": {**_YARN, "llama_4_scaling_beta": 0.3}},
    "smollm3": {"no_rope_layers": [1, 0], "pad_token_id": 0},
    "olmo2": {"pad_token_id": None},
    "olmo3": {
        **_WINDOWS,
        "pad_token_id": None,
        "rope_parameters": {FULL: _YARN, SLIDING: {"rope_type": "default"}},
    },
    "qwen2_moe": _SHARED_EXPERT,
    "glm4_moe": {**_GLM, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.5},
    "glm4_moe_lite": {**{key: _DEEPSEEK[key] for key in list(_DEEPSEEK)[:5]}, **_GLM, "q_lora_rank": 128},
    "gpt_oss": {
        **_STACKED_EXPERTS,
        **_WINDOWS,
        "head_dim": 32,
        "swiglu_limit": 2.0,
        "rope_parameters": _YARN,
    },
    "gemma3_text": {
        **_GEMMA,
        "query_pre_attn_scalar": 40,
        "rope_parameters": {FULL: {"rope_type": "linear", "factor": 8.0}, SLIDING: {"rope_type": "default"}},
    },
    "gemma4_text": {
        **_GEMMA_4,
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL, SLIDING, FULL],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 32,
    },
    "gemma4_text_experts": {
        **_GEMMA_4,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 16,
        "top_k_experts": 4,
        "moe_intermediate_size": 64,
    },
    "gemma4_unified_text": {**_GEMMA, "global_head_dim": 64, "attention_k_eq_v": True},
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA | _SHARED_EXPERT,
    # Heads of this size take Hopper's decode kernel.
    "qwen3_next": _DELTA | _SHARED_EXPERT | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
}
FAMILIES = tuple(dict.fromkeys([*BASIC, *_CONFIGS, "qwen3_5_moe_text_fp8", "gpt_oss_mxfp4"]))
UNQUANTISED = tuple(_CONFIGS)
# These stand for the later families where a test of each would take long.
_QUICK = (*BASIC, "gpt_oss", "gemma4_text", "qwen3_5_moe_text")


def quick_or_slow(families):
    return [pytest.param(name, marks=[] if name in _QUICK else pytest.mark.slow) for name in families]


def tiny_checkpoint(family):
    """The folder is cached between runs and shared: copy it before changing it. It has no tokenizer."""
    folder = _cache() / family
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch) / family
            _write(family, draft)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # Otherwise another process was first.
                    raise
    return folder


def edit_config(folder, *, without=(), **changes):
    path = folder / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(config | changes, indent=2))


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def dequantize(folder, only=None):
    """Turn a checkpoint's quantised matrices into bf16: all of them, or those of the modules in `only`."""
    tensors = read_tensors(folder)
    for name in [name for name, tensor in tensors.items() if tensor.dtype == FP8]:
        if only is None or name.removesuffix(".weight").endswith(only):
            scales = _spread_scales(tensors.pop(f"{name}_scale_inv"), tensors[name].shape)
            tensors[name] = (tensors[name].float() * scales).bfloat16()
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        tensors[name] = convert_moe_packed_tensors(
            tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        )
    write_tensors(folder, tensors)
    if only is None:
        edit_config(folder, without=["quantization_config"])


def _spread_scales(scales, shape):
    """From one scale for each 128 x 128 block to one for each element."""
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


def _cache():
    recipe = b"".join(Path(file).read_bytes() for file in (__file__, dummy.__file__, hashing.__file__))
    version = hashlib.sha256(recipe + metadata.version("transformers").encode()).hexdigest()[:12]
    folder = Path(tempfile.gettempdir()) / f"samebits-checkpoints-{os.getuid()}-{version}"
    folder.mkdir(exist_ok=True)
    return folder


def _write(family, folder):
    import transformers  # Slow, and not needed once the checkpoints are cached.

    plain = family.removesuffix("_fp8").removesuffix("_mxfp4")
    settings = copy.deepcopy(_COMMON | _CONFIGS[plain])
    config = transformers.AutoConfig.for_model(plain.removesuffix("_experts"), **settings)
    with torch.random.fork_rng(devices=[]):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tensors = {name: _values(name, tensor.shape, plain) for name, tensor in read_tensors(folder).items()}
    if family.endswith("_mxfp4"):
        for name in [name for name in tensors if name.endswith("_proj")]:
            tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = _random_mxfp4(
                name, *tensors.pop(name).shape
            )
        edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    if family.endswith("_fp8"):
        # As published, the gates of linear attention stay in bf16.
        for name in [name for name in tensors if "_proj" in name and not re.search(r"in_proj_[ab]\b", name)]:
            tensors[name], tensors[f"{name}_scale_inv"] = _quantize(name, tensors[name])
        fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        edit_config(folder, quantization_config={**fp8, "weight_block_size": [128, 128]})
    write_tensors(folder, tensors)


def _noise(name, shape):
    """fp32, near N(0, 1)."""
    rows = Rows.whole(f"{name}.noise", math.prod(shape[:-1]), shape[-1])
    return dummy.DummyWeights(torch.device("cpu"), fp8=False).read([rows], torch.float32).view(shape) * 50


def _values(name, shape, family):
    noise = _noise(name, shape)
    if name.endswith("A_log"):  # from states that last for thousands of tokens to those that last for one
        return torch.linspace(-8, 1, len(noise)).bfloat16()
    if name.endswith(("dt_bias", "sinks")):
        return (noise * (3 if "sinks" in name else 1)).bfloat16()
    if name.endswith(("scale", "scalar", "norm_1.weight", "norm_2.weight")):
        return (noise * 0.15 + 1).bfloat16()
    if family == "gpt_oss" and name.endswith("_proj"):  # which is transposed
        return (noise / math.sqrt(shape[1])).bfloat16()
    if name.endswith("e_score_correction_bias"):
        return noise * 0.2
    if name.endswith("bias"):
        return (noise * 0.3).bfloat16()
    sharpness = 3.0 if any(part in name for part in (".q_proj.", ".q_b_proj.", ".q_norm.")) else 1.0
    if name.endswith("norm.weight"):
        offset = family.startswith(("gemma3", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
        if family.startswith("gemma4") and "q_norm" in name:  # its scores have no other scale
            sharpness = 0.4
        return ((noise * 0.25 + 1) * sharpness - int(offset)).bfloat16()
    gain = 2.0 if "embed_tokens" in name or "lm_head" in name else sharpness
    return (noise * (gain / math.sqrt(shape[-1]))).bfloat16()


def _random_mxfp4(name, experts, columns, rows):
    shape = experts, rows, columns // 32
    codes = (_noise(f"{name}_blocks", (*shape, 16)) * 4096).int().byte()
    usual = 127 - round(math.log2(3 * math.sqrt(columns)))
    return codes, (_noise(f"{name}_scales", shape).clamp(-1, 1).round() + usual).byte()


def _quantize(name, weight):
    # Each block gets its own scale, up to 4 times what is needed, so that a mix-up of blocks shows.
    blocks = [math.ceil(size / 128) for size in weight.shape]
    scales = (_noise(f"{name}_scale_inv", blocks).abs().clamp(max=1.5) * 2 + 1) * (
        weight.abs().max().item() / 440
    )
    return (weight.float() / _spread_scales(scales, weight.shape)).to(FP8), scales

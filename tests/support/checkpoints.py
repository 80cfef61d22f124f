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
import tempfile
from importlib import metadata
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from samebits.workers.checkpoints import dummy, hashing
from samebits.workers.checkpoints.rows import FP8, Rows

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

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
FAMILIES = (*_CONFIGS, "qwen3_fp8", "deepseek_v3_fp8")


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
    """Turn a checkpoint's FP8 matrices into bf16: all of them, or those of the modules in `only`."""
    tensors = read_tensors(folder)
    for name in [name for name, tensor in tensors.items() if tensor.dtype == FP8]:
        if only is None or name.removesuffix(".weight").endswith(only):
            scales = _spread_scales(tensors.pop(f"{name}_scale_inv"), tensors[name].shape)
            tensors[name] = (tensors[name].float() * scales).bfloat16()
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

    model_type = family.removesuffix("_fp8")
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(_COMMON | _CONFIGS[model_type]))
    with torch.random.fork_rng(devices=[]):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tensors = {name: _values(name, tensor.shape) for name, tensor in read_tensors(folder).items()}
    if family != model_type:
        for name in [name for name in tensors if "_proj" in name]:
            tensors[name], tensors[f"{name}_scale_inv"] = _quantize(name, tensors[name])
        fp8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        edit_config(folder, quantization_config={**fp8, "weight_block_size": [128, 128]})
    write_tensors(folder, tensors)


def _noise(name, shape):
    """fp32, near N(0, 1)."""
    rows = Rows.whole(f"{name}.noise", math.prod(shape[:-1]), shape[-1])
    return dummy.DummyWeights(torch.device("cpu"), fp8=False).read([rows], torch.float32).view(shape) * 50


def _values(name, shape):
    noise = _noise(name, shape)
    if name.endswith("e_score_correction_bias"):
        return noise * 0.2
    if name.endswith(".bias"):
        return (noise * 0.3).bfloat16()
    sharpness = 3.0 if any(part in name for part in (".q_proj.", ".q_b_proj.", ".q_norm.")) else 1.0
    if name.endswith("norm.weight"):
        return ((noise * 0.25 + 1) * sharpness).bfloat16()
    gain = 2.0 if "embed_tokens" in name or "lm_head" in name else sharpness
    return (noise * (gain / math.sqrt(shape[-1]))).bfloat16()


def _quantize(name, weight):
    # Each block gets its own scale, up to 4 times what is needed, so that a mix-up of blocks shows.
    blocks = [math.ceil(size / 128) for size in weight.shape]
    scales = (_noise(f"{name}_scale_inv", blocks).abs().clamp(max=1.5) * 2 + 1) * (
        weight.abs().max().item() / 440
    )
    return (weight.float() / _spread_scales(scales, weight.shape)).to(FP8), scales

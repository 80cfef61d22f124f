"""Fingerprints, recomputed from docs/internals/fingerprint.md alone."""

import hashlib
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import tiny_checkpoint

G = np.uint64(0x9E3779B97F4A7C15)


def mix(h):
    h = (h ^ (h >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    h = (h ^ (h >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return h ^ (h >> np.uint64(31))


def digest(tensors):
    total = 0
    for name, tensor in tensors.items():
        if name.endswith("_scale_inv"):
            tensor = tensor.float().repeat_interleave(128, 0)[: len(tensors[name.removesuffix("_scale_inv")])]
        elif tensor.dtype != torch.float8_e4m3fn:
            tensor = tensor.float() if name.endswith("e_score_correction_bias") else tensor.bfloat16()
        rows = tensor.reshape(len(tensor), -1).view(torch.uint8).numpy()
        words = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 8)]).view("<u8")
        named = np.frombuffer(hashlib.sha256(name.encode()).digest()[:8], "<u8")
        r, j = np.arange(len(rows), dtype=np.uint64), np.arange(1, words.shape[1] + 1, dtype=np.uint64)
        total += int(mix(named + r * G + mix(words + mix(j * G)).sum(1)).sum())
    return f"{total % 2**64:016x}"


def rope(settings):
    kind, scaling = settings["rope_type"], None
    floats = {
        "linear": {},
        "llama3": {"low_freq_factor": None, "high_freq_factor": None},
        "yarn": {"beta_fast": 32, "beta_slow": 1, "attention_factor": 0, "mscale": 0, "mscale_all_dim": 0},
    }
    if kind != "default":
        scaling = {
            key: float(settings.get(key, usual)) for key, usual in (floats[kind] | {"factor": 0}).items()
        }
    if kind in ("llama3", "yarn"):
        scaling["original_max_position_embeddings"] = settings["original_max_position_embeddings"]
    if kind == "yarn":
        scaling["truncate"] = settings.get("truncate", True)
    return {"theta": float(settings["rope_theta"]), "scaling": scaling}


def experts(c):
    grouped, first = c["model_type"] == "deepseek_v3", c.get("first_k_dense_replace", 0)
    return {
        "layers": list(range(first, c["num_hidden_layers"])),
        "count": c.get("n_routed_experts") or c.get("num_experts") or c["num_local_experts"],
        "width": c["moe_intermediate_size"],
        "shared_width": c["moe_intermediate_size"] * c.get("n_shared_experts", 0),
        "top_k": c["num_experts_per_tok"],
        "normalize": c["norm_topk_prob"],
        "scoring": "sigmoid" if grouped else "softmax",
        "router_bias": grouped,
        "scale": float(c.get("routed_scaling_factor", 1)),
        "groups": c.get("n_group", 1),
        "top_groups": c.get("topk_group", 1),
        "group_leaders": 2 if grouped else 1,
    }


def configuration(c):
    family, mla, ropes = c["model_type"], "kv_lora_rank" in c, c["rope_parameters"]
    mixture = experts(c) if "moe_intermediate_size" in c else None
    head = c.get("head_dim") or c["hidden_size"] // c["num_attention_heads"]
    layer = {
        "kv_heads": 1 if mla else c["num_key_value_heads"],
        "head_size": c["qk_rope_head_dim"] if mla else head,
        "mlp_width": 0 if mixture and mixture["layers"][0] == 0 else c["intermediate_size"],
        "rope": rope(ropes.get("full_attention", ropes)),
    }
    written = layer | {
        "vocab_size": c["vocab_size"],
        "hidden_size": c["hidden_size"],
        "layers": c["num_hidden_layers"],
        "heads": c["num_attention_heads"],
        "epsilon": c["rms_norm_eps"],
        "tied_embeddings": c["tie_word_embeddings"],
        "qkv_bias": family == "qwen2" or c["attention_bias"],
        "output_bias": family != "qwen2" and c["attention_bias"],
        "head_norms": family.startswith(("qwen3", "gemma")),
        "multipliers": {"embedding": 1.0, "residual": 1.0, "logits": 1.0, "attention": None},
        "latent": None,
        "experts": mixture,
    }
    if mla:
        written["latent"] = {
            "query_rank": c["q_lora_rank"] or 0,
            "size": c["kv_lora_rank"],
            "plain_size": c["qk_nope_head_dim"],
            "value_size": c["v_head_dim"],
            "interleaved": c.get("rope_interleave", True),
        }
    if "sliding_attention" in ropes:
        sliding = layer | {"window": c["sliding_window"], "rope": rope(ropes["sliding_attention"])}
        written["layer_specs"] = [layer if kind == "full_attention" else sliding for kind in c["layer_types"]]
    if family == "olmo3":
        written |= {"norms": "after", "wide_norms": True}
    if family == "gemma3_text":
        written |= {"norms": "around", "gain_offset": 1.0, "activation": {"kind": "gelu"}}
        written |= {"logit_cap": float(cap)} if (cap := c["final_logit_softcapping"]) else {}
        written["multipliers"]["embedding"] = math.sqrt(c["hidden_size"])
        written["multipliers"]["attention"] = 1 / math.sqrt(c["query_pre_attn_scalar"])
    return json.dumps(written, sort_keys=True, separators=(",", ":"))


def fingerprint(config, tensors):
    text = json.dumps(["samebits-1", configuration(config), digest(tensors), [], None])
    return "fp_" + hashlib.sha256(text.encode()).hexdigest()[:32]


def files(family):
    folder = tiny_checkpoint(family)
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_fp8", "qwen3_moe", "deepseek_v3"])
def test_the_page_gives_an_h100s_fingerprint(family):
    receipts = Path(__file__).with_name("receipts") / f"{family}.jsonl"
    recorded = json.loads(receipts.read_text().splitlines()[0])["fingerprint"]
    config, tensors = files(family)
    assert fingerprint(config, tensors) == recorded
    assert fingerprint(config | {"rms_norm_eps": 0.5}, tensors) != recorded
    tensors["model.norm.weight"] = tensors["model.norm.weight"].roll(1)
    assert fingerprint(config, tensors) != recorded


@pytest.mark.slow
@pytest.mark.parametrize("family", ["olmo3", "gemma3_text"])
def test_the_page_gives_an_engines_fingerprint_for_a_family_without_a_recording(family):
    from samebits import LLM

    with LLM(tiny_checkpoint(family), device="cpu", skip_tokenizer_init=True) as llm:
        assert fingerprint(*files(family)) == llm.info.fingerprint

"""Checkpoints as their makers publish them: inside multimodal models, and with older or missing keys."""

import json
import re
from contextlib import closing

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from samebits import make_exact, served_weights
from samebits.errors import RequestError, StartupError
from samebits.workers.models.rope import rotary_table
from samebits.workers.models.spec_reader import read_spec
from samebits.workers.training.model import TrainableModel
from tests.support.bits import assert_same_bits
from tests.support.checkpoints import edit_config, read_tensors, tiny_checkpoint, write_tensors
from tests.support.engine import tiny_engine
from tests.support.exact import stock_model
from tests.support.forward import load, logits, random_tokens

TOKENS = random_tokens(40)
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 256,
}
WRAPPERS = [
    ("qwen3_5", "qwen3_5_text", _QWEN_VISION),
    pytest.param("qwen3_5_moe", "qwen3_5_moe_text", _QWEN_VISION, marks=pytest.mark.slow),
    ("gemma3", "gemma3_text", _VISION | {"image_size": 32}),
    pytest.param("gemma4", "gemma4_text", _VISION | {"num_key_value_heads": 2}, marks=pytest.mark.slow),
    pytest.param("gemma4_unified", "gemma4_unified_text", {"mm_embed_dim": 32}, marks=pytest.mark.slow),
    pytest.param("mistral3", "ministral3", _VISION | {"model_type": "pixtral"}, marks=pytest.mark.slow),
]


def wrapped(wrapper, family, vision):
    text = stock_model(family, torch.bfloat16)
    tied = text.config.tie_word_embeddings
    config = transformers.AutoConfig.for_model(
        wrapper, text_config=text.config.to_dict(), vision_config=dict(vision), tie_word_embeddings=tied
    )
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


@pytest.mark.parametrize(("wrapper", "family", "vision"), WRAPPERS)
def test_a_multimodal_model_is_served_and_trained_as_its_text_model(wrapper, family, vision, tmp_path):
    model, alone = wrapped(wrapper, family, vision), load(tiny_checkpoint(family))
    model.save_pretrained(tmp_path)
    write_tensors(tmp_path, read_tensors(tmp_path) | {"mtp.fc.weight": torch.ones(2, 2)})
    served, expected = load(tmp_path), logits(alone, TOKENS)
    assert (served.spec.canonical(), served.weights_digest) == (alone.spec.canonical(), alone.weights_digest)

    with closing(tiny_engine(family, num_gpu_blocks_override=256)) as engine:
        tensors = {name: tensor for name, tensor in model.state_dict().items() if "lm_head" not in name}
        for update in (tensors, dict(served_weights(make_exact(model)))):
            assert engine.stage_weights(update) == engine.info.fingerprint
    assert_same_bits(model(torch.tensor([TOKENS])).logits[0].detach(), expected)
    with pytest.raises(RequestError, match="text alone"):
        model(torch.tensor([TOKENS]), pixel_values=torch.zeros(1))

    TrainableModel(tmp_path, device="cpu").save_pretrained(tmp_path / "text")
    reloaded = make_exact(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text"))
    assert_same_bits(reloaded(torch.tensor([TOKENS])).logits[0].detach(), expected)


_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
OLDER = [
    ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8}, "rope_local_base_freq": 500}),
    ("gemma3_text", {"sliding_window_pattern": 2, "rope_theta": 3e5}),
    ("gemma4_text", {"global_head_dim": 128, "num_kv_shared_layers": 0}),
    ("gemma4_text_experts", {"num_global_key_value_heads": 4}),
    ("olmo3", {"rope_scaling": _YARN, "rope_theta": 5e5, "num_hidden_layers": 8}),
    ("gpt_oss", {}),
    ("gpt_oss", {"rope_scaling": _YARN, "rope_theta": 1e5}),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}),
    ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 64}),
    ("smollm3", {"num_hidden_layers": 8, "use_sliding_window": True, "sliding_window": 64}),
    ("ministral3", {}),
    ("glm4_moe", {"rope_theta": 1e6}),
    ("glm4_moe_lite", {}),
    ("qwen3_next", {"full_attention_interval": 2, "rope_theta": 1e7, "rope_scaling": None}),
    (
        "qwen3_5_text",
        {"num_hidden_layers": 4, "rope_parameters": {"mrope_section": [3, 3, 2], "rope_theta": 1e7}},
    ),
]


@pytest.mark.parametrize(("family", "given"), OLDER)
def test_what_a_file_leaves_out_is_as_transformers_fills_it_in(family, given, copy_of, tmp_path):
    derived = "layer_types", "rope_parameters", "per_layer_config", "no_rope_layers", "mlp_layer_types"
    folder = copy_of(family)
    edit_config(folder, without=(*derived, "_sliding_window_pattern", "partial_rotary_factor"), **given)
    transformers.AutoConfig.from_pretrained(folder).save_pretrained(tmp_path / "filled")
    assert "rope_parameters" in json.loads((tmp_path / "filled/config.json").read_text())
    assert read_spec(folder).canonical() == read_spec(tmp_path / "filled").canonical()


def wrap_config(folder, wrapper):
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": text}))
    return folder


def test_a_fault_in_the_text_config_is_named_with_its_place(copy_of):
    with pytest.raises(StartupError, match=r"sets text_config\.head_dim to 33"):
        read_spec(wrap_config(copy_of("qwen3_5_text", head_dim=33), "qwen3_5"))


@pytest.mark.parametrize("wrap", [False, True])
def test_overrides_are_merged_into_the_text_config(copy_of, wrap):
    folder = wrap_config(copy_of("qwen3_5_text"), "qwen3_5") if wrap else copy_of("qwen3_5_text")
    rope = json.loads((tiny_checkpoint("qwen3_5_text") / "config.json").read_text())["rope_parameters"]
    edited = copy_of("qwen3_5_text", rope_parameters=rope | _YARN, rms_norm_eps=0.1)
    spec = read_spec(folder, {"text_config": {"rope_parameters": _YARN}, "rms_norm_eps": 0.1})
    assert spec == read_spec(edited) != read_spec(folder)

    frequencies, _ = ROPE_INIT_FUNCTIONS["yarn"](transformers.AutoConfig.from_pretrained(edited), "cpu")
    cosines, sines = rotary_table(spec, 2, layer=1)[1]
    torch.testing.assert_close(torch.atan2(sines, cosines), frequencies, rtol=1e-5, atol=0)


def _stacked(tensors):
    """Qwen3.5's experts, as its bf16 checkpoints have them."""
    for first in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        prefix = first.removesuffix(".0.down_proj.weight")
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{expert}.{role}_proj.weight") for expert in range(16)])
            for role in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    return tensors


def _as_qwen3_5(tensors):
    wide = ("A_log", "linear_attn.norm.weight")
    return {
        re.sub(r"^model\.(language_model\.)?", "model.language_model.", name): (
            tensor.float() if name.endswith(wide) else tensor
        )
        for name, tensor in (tensors | {"mtp.norm.weight": torch.ones(2)}).items()
    }


def _as_gemma_3(tensors):
    towers = "vision_tower.vision_model.post_layernorm.bias", "multi_modal_projector.mm_soft_emb_norm.weight"
    return {f"language_model.{name}": x for name, x in tensors.items()} | {n: torch.ones(2) for n in towers}


def _with_unused_keys(tensors):
    """Gemma 4 E2B and E4B have them in the layers that share another's keys."""
    modules = "k_proj", "v_proj", "k_norm"
    return tensors | {f"model.layers.3.self_attn.{module}.weight": torch.ones(2) for module in modules}


def _with_prediction_layer(tensors):
    modules = "eh_proj", "embed_tokens", "shared_head.head", "self_attn.k_proj", "self_attn.kv_b_proj"
    return tensors | {f"model.layers.2.{module}.weight": torch.ones(2) for module in modules}


@pytest.mark.parametrize(
    ("family", "rewrite", "wrapper", "changes"),
    [
        ("qwen3_5_moe_text", lambda tensors: _as_qwen3_5(_stacked(tensors)), "qwen3_5_moe", {}),
        ("qwen3_5_moe_text_fp8", _as_qwen3_5, "qwen3_5_moe", {"output_gate_type": "swish"}),
        ("qwen3_5_text", _as_qwen3_5, None, {"architectures": ["Qwen3_5ForConditionalGeneration"]}),
        ("gemma3_text", _as_gemma_3, "gemma3", {}),
        ("mistral", _as_gemma_3, "mistral3", {}),
        ("gemma4_text", _with_unused_keys, "gemma4", {}),
        ("glm4_moe", _with_prediction_layer, None, {"num_nextn_predict_layers": 1}),
        ("glm4_moe_lite", _with_prediction_layer, None, {"partial_rotary_factor": 1.0}),
    ],
)
def test_published_tensors_are_the_same_model(copy_of, family, rewrite, wrapper, changes):
    folder = copy_of(family, **changes)
    write_tensors(folder, rewrite(read_tensors(folder)))
    published, alone = (
        load(each, invariant=False)
        for each in (wrap_config(folder, wrapper) if wrapper else folder, tiny_checkpoint(family))
    )
    assert published.spec.canonical() == alone.spec.canonical()
    assert published.weights_digest == alone.weights_digest

"""vLLM's keywords, as `LLM` and Ray Serve get them."""

from dataclasses import dataclass

import pytest
import torch

from samebits import StartupError
from samebits.cluster.options.combined import from_keywords
from samebits.cluster.options.vllm import undeclared_flags
from samebits.cluster.options.vllm_table import TABLE
from samebits.workers.options import option, options_of

# What lm-eval 0.4.13, TRL 1.20 and verl 0.9.1 pass: samebits' options, and the others.
CALLERS = {
    "lm-eval": (
        {"tensor_parallel_size": 1, "max_model_len": None, "max_num_seqs": None, "seed": 1234},
        {"revision": None, "dtype": "auto", "tokenizer": None, "tokenizer_mode": "auto", "quantization": None}
        | {"tokenizer_revision": None, "trust_remote_code": False, "enable_lora": False, "max_lora_rank": 16},
    ),
    "TRL": (
        {"max_num_seqs": 8, "max_num_batched_tokens": 4096, "logprobs_mode": "processed_logprobs", "seed": 0},
        {"enable_sleep_mode": False, "model_impl": "vllm", "enable_extensible_kv_cache": False}
        | {"distributed_executor_backend": "external_launcher", "trust_remote_code": False},
    ),
    "TRL's server": (
        {"gpu_memory_utilization": 0.9, "enforce_eager": False, "logprobs_mode": "processed_logprobs"}
        | {"revision": None, "enable_prefix_caching": None, "speculative_config": None},
        {"dtype": "auto", "kv_cache_dtype": "auto", "worker_extension_cls": "trl.Worker"}
        | {"model_impl": "vllm", "distributed_executor_backend": None, "trust_remote_code": False},
    ),
    "verl with LoRA": (
        {"enable_lora": True, "skip_tokenizer_init": False, "enable_prefix_caching": True},
        {"max_loras": 1, "max_lora_rank": 32, "fully_sharded_loras": True, "cuda_graph_sizes": [1, 2]},
    ),
    "verl": (
        {"load_format": "dummy", "tensor_parallel_size": 2, "override_generation_config": '{"top_k": -1}'}
        | {"seed": 0, "disable_log_stats": True},
        {"dtype": "bfloat16", "distributed_executor_backend": "mp", "worker_extension_cls": "verl.Worker"}
        | {
            "enable_chunked_prefill": True,
            "enable_sleep_mode": True,
            "quantization": None,
            "hf_overrides": {},
        }
        | {"scheduling_policy": "fcfs", "compilation_config": '{"cudagraph_mode": "FULL_AND_PIECEWISE"}'},
    ),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_the_keywords_of_other_programs_are_taken(caller):
    ours, others = CALLERS[caller]
    assert from_keywords("m", **ours, **others) == from_keywords("m", **ours)


def test_what_asks_for_nothing_is_taken_in_silence(caplog):
    keywords = {
        "dtype": torch.bfloat16,
        "tokenizer": "m",
        "cpu_offload_gb": 0.0,
        "load_format": "safetensors",
    }
    keywords |= {"max_model_len": -1, "data_parallel_size_local": 1, "seed": None, "logits_processors": []}
    assert from_keywords("m", **keywords) == from_keywords("m")
    assert not caplog.records


def test_what_tunes_vllm_gets_one_line(caplog):
    options = from_keywords(
        "m", trust_remote_code=True, enable_chunked_prefill=False, load_format="runai_streamer"
    )
    assert options == from_keywords("m")
    [line] = caplog.messages
    assert "--trust-remote-code, --enable-chunked-prefill, --load-format" in line


def test_all_that_is_not_implemented_is_named_in_one_message():
    refused = {
        "dtype": "float16",
        "seed": -1,
        "tokenizer_mode": "mistral",
        "rope_theta": 1e6,
        "hf_token": "hunter2",
        "distributed_executor_backend": "external_launcher",
        "speculative_config": {"method": "mtp"},
        "load_format": "gguf",
        "reasoning_parser": "other",
        "tool_call_parser": "other",
    }
    with pytest.raises(StartupError) as refusal:
        from_keywords("m", **refused, tensor_parallel_size=2, max_num_seq=None, trust_remote_code=True)
    lines = str(refusal.value).splitlines()[1:]
    assert sorted(line.split()[1] for line in lines if "--" in line.split()[1]) == sorted(
        "--" + name.replace("_", "-") for name in refused
    )
    assert "`max_num_seq`. Did you mean `max_num_seqs`?" in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_ray_serves_strings_are_read_alike():
    pytest.importorskip("ray")
    from samebits.deploy.serve import read_arguments

    given = {"model": "m", "max-model-len": "2K", "load_format": "safetensors", "served_model_name": ["a"]}
    given |= {"enable_lora": "false", "pipeline-parallel-size": "1", "max_num_batched_tokens": "64"}
    expected = from_keywords("m", max_model_len=2048, served_model_name="a", max_num_batched_tokens=64)
    assert read_arguments(given) == expected
    with pytest.raises(StartupError, match=r"(?s)--enable-prompt-embeds .*--kv-cache-dtype fp8"):
        read_arguments(given | {"enable_prompt_embeds": "true", "kv_cache_dtype": "fp8"})


def test_a_flag_is_in_the_table_once_and_a_declared_option_wins():
    @dataclass
    class Holder:
        swap_space: int = option(1, "")

    assert len(undeclared_flags({})) == len(TABLE)
    declared = {each.name: each for each in options_of(Holder)}
    assert undeclared_flags({}).keys() - undeclared_flags(declared) == {"swap_space"}

import math
import subprocess
import sys

import pytest

from samebits.errors import RequestError, StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.messages import Sampling
from samebits.workers.validation import check_request
from tests.support.info import engine_info

INFO = engine_info(max_model_len=16, vocab_size=100)
NGRAM = {"method": "ngram", "num_speculative_tokens": 4}
BAD_VALUES = {
    "max_tokens": [-1, 1.5, 16, True],
    "temperature": [-0.1, math.nan, math.inf, 1e39, "1"],
    "top_p": [0, 1.1, math.nan],
    "min_p": [-0.1, 1.1],
    "top_k": [-2, 0.5, 2**63],
    "seed": [2**63, -(2**63) - 1, None],
    "choice": [-1],
    "logprobs": [-1, 10**6, True],
    "prompt_logprobs": [-1, 10**6],
    "stop_token_ids": [(100,), (-1,)],
    "presence_penalty": [-2.1, 2.1, math.nan],
    "frequency_penalty": [-2.1, math.inf, None],
    "repetition_penalty": [0, -1, 1e39, math.nan],
    "logit_bias": [((-1, 1),), ((100, 1),), ((1, 101),), ((1, math.nan),), ((1, 1), (1, 2)), (("1", 1),)],
    "min_tokens": [-1, 2, 0.5],
    "grammar": [{"type": "object"}],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, v) for name, values in BAD_VALUES.items() for v in values]
)
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(RequestError, match=name) as caught:
        check_request([1], Sampling(**{"max_tokens": 1} | {name: value}), INFO)
    assert caught.value.param == name


@pytest.mark.parametrize("prompt", [[], [-1], [5, 100], [1.0], ["a"], [2**70], [1] * 16])
def test_a_bad_prompt_is_named(prompt):
    with pytest.raises(RequestError, match="prompt") as caught:
        check_request(prompt, Sampling(max_tokens=1), INFO)
    assert caught.value.param == "prompt"


@pytest.mark.parametrize(
    "option",
    [
        {"device": "tpu"},
        {"load_format": "gguf"},
        {"attention_backend": 3},
        {"block_size": 0},
        {"max_model_len": -1},
        {"max_num_seqs": None},
        {"max_num_batched_tokens": 1.5},
        {"num_gpu_blocks_override": 0},
        {"gpu_memory_utilization": 90},
        {"gpu_memory_utilization": math.nan},
        {"logprobs_mode": "raw_logits"},
        {"speculative_config": "ngram"},
        {"speculative_config": {"method": "eagle", "num_speculative_tokens": 4}},
        {"speculative_config": {"method": "ngram"}},
        {"speculative_config": NGRAM | {"num_speculative_tokens": 65}},
        {"speculative_config": NGRAM | {"model": "a/b"}},
        {"speculative_config": NGRAM | {"prompt_lookup_min": 0}},
        {"speculative_config": NGRAM | {"prompt_lookup_min": 3, "prompt_lookup_max": 2}},
    ],
)
def test_a_bad_option_is_named_by_its_flag(option):
    [name] = option
    with pytest.raises(StartupError, match="--" + name.replace("_", "-")):
        EngineConfig(model="a/b", **option)


def test_a_switch_is_not_read_from_text():
    with pytest.raises(StartupError, match="`invariant` must be True or False"):
        EngineConfig(model="a/b", invariant="false")


def test_one_lookup_bound_stands_for_both():
    given = [{}, {"prompt_lookup_min": 2}, {"prompt_lookup_max": 3}]
    configs = [EngineConfig(model="a/b", speculative_config=NGRAM | bounds) for bounds in given]
    assert [config.speculation for config in configs] == [(4, 5, 5), (4, 2, 2), (4, 3, 3)]


def test_validation_and_scheduling_need_neither_torch_nor_llguidance():
    modules = ", ".join(
        f"samebits.workers.{name}" for name in ("config", "validation", "scheduling.scheduler")
    )
    subprocess.run(
        [
            sys.executable,
            "-c",
            f"import sys, {modules}; assert not {{'torch', 'llguidance'}} & {{*sys.modules}}",
        ],
        check=True,
    )

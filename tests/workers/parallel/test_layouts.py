"""Every layout gives the bits and the fingerprint of one rank, from a share of the weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from samebits.kernels.sets import kernel_set
from samebits.workers.config import EngineConfig
from samebits.workers.messages import Sampling
from samebits.workers.models.load import load_model
from samebits.workers.models.spec_reader import read_spec
from samebits.workers.parallel.layout import shard_of
from samebits.workers.parallel.rank_info import RankInfo
from tests.support.checkpoints import BASIC, FAMILIES, read_tensors, tiny_checkpoint
from tests.support.engine import DENSE, LATENT
from tests.support.padding import padded
from tests.support.workload import REQUESTS, alone, copy_with, prompt_error, reference, request

EP = {"enable_expert_parallel": True}
ROUND_ROBIN = {"expert_placement_strategy": "round_robin"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def bytes_held(family, tp, ranks, spread):
    """What a rank should hold of a bf16 checkpoint, worked out from the tensors' names."""
    whole = ("norm.", ".mlp.gate.", ".gate.weight", ".router.", "q_a_proj", "kv_a_proj")
    total = 0
    for name, tensor in read_tensors(tiny_checkpoint(family)).items():
        if any(part in name for part in whole) or (spread and "shared_experts" in name):
            holders = 1
        elif ".experts." in name or "put_linear" in name:
            holders = ranks if spread else tp
        else:
            holders = min(tp, 2) if "k_proj" in name or "v_proj" in name else tp
        total += tensor.nbytes // holders
    return total


@pytest.mark.parametrize(
    ("family", "tp", "dp", "options"),
    [
        ("llama", 4, 1, {}),  # more ranks than KV heads, and biases
        ("deepseek_v3_fp8", 2, 1, {}),
        ("granitemoe", 2, 1, {"around": padded}),
        ("deepseek_v2", 2, 2, ROUND_ROBIN | {"around": padded}),
        ("qwen3_moe", 1, 3, {}),  # uneven shares of the experts
        ("qwen3_5_moe_text", 2, 1, {}),
        slow("gpt_oss_mxfp4", 2, 2, {"around": padded}),
        slow("gemma4_text_experts", 2, 2, {"around": padded}),
        slow("qwen3_next", 2, 2, {"around": padded}),
        *(slow(family, 8 if family in BASIC else 4, 1, {}) for family in FAMILIES),
        slow("mixtral", 1, 8, {"around": padded}),
        slow("deepseek_v3_fp8", 8, 1, EP | ROUND_ROBIN),
        slow("granitemoe", 4, 2, {}),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else None,
)
def test_a_layout_gives_the_bits_of_one_rank(rank_pool, family, tp, dp, options):
    info, expected = reference(family)
    with rank_pool.serving(family, tp=tp, dp=dp, **options) as front:
        assert front.run(*[REQUESTS] * dp) == [expected] * dp
    assert {(each.fingerprint, each.all_reduce) for each in front.infos} == {(info.fingerprint, "off")}
    assert all(stats.graph_replays > 0 for stats in front.stats) == ("around" in options)
    # Not exact, because the CPU's kernels pad each matrix to whole panels.
    assert all(each.weight_bytes < info.weight_bytes * 0.6 for each in front.infos)


@pytest.mark.parametrize(("tp", "dp"), [(8, 1), (2, 4)])
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "mixtral"])
def test_each_rank_holds_exactly_its_share(family, tp, dp):
    folder, unpadded = tiny_checkpoint(family), kernel_set(torch.device("meta"), invariant=False)
    config = EngineConfig(
        model=family, tensor_parallel_size=tp, data_parallel_size=dp, enable_expert_parallel=dp > 1
    )
    shards = [shard_of(config, RankInfo(*divmod(rank, tp), "", 0)) for rank in range(tp * dp)]
    models = [load_model(read_spec(folder), folder, unpadded, dummy=False, shard=shard) for shard in shards]
    assert {model.weight_bytes for model in models} == {bytes_held(family, tp, tp * dp, dp > 1)}


def test_dummy_weights_and_an_uneven_vocabulary_are_the_same_on_every_layout(rank_pool, tmp_path):
    options = {"model": copy_with(tmp_path, "deepseek_v3_fp8", vocab_size=385), "load_format": "dummy"}
    requests = [replace(REQUESTS[0], prompt=[0, 192, 193, 384])]
    info, expected = alone(LATENT, requests, **options)
    with rank_pool.serving(LATENT, tp=2, **EP, **options) as front:
        assert front.run(requests) == [expected]
    assert (
        {each.fingerprint for each in front.infos} == {info.fingerprint} != {reference(LATENT)[0].fingerprint}
    )


def test_followers_get_every_part_of_every_order(rank_pool):
    steered = request(3, 9, 8, logit_bias=((7, 2.5),), repetition_penalty=1.3, seed=np.int64(-1))
    resumed = replace(request(4, 6, 8, prompt_logprobs=None), answered=(9, 8, 7), cache_salt="a\n\u2028b")
    repeating = replace(REQUESTS[2], prompt=[5, 6, 7] * 6, sampling=Sampling(max_tokens=8, logprobs=1))
    requests = [steered, resumed, repeating]
    _, expected = alone(DENSE, requests)
    speculation = {"method": "ngram", "num_speculative_tokens": 3}
    with rank_pool.serving(DENSE, tp=2, speculative_config=speculation) as front:
        [[*answers, aborted]] = front.run([*requests, request(5, 20, 200), (3, 5)])
    assert answers == expected
    assert aborted.finish_reason is None
    assert front.stats[0] == front.stats[1]


def test_a_fault_in_one_ranks_heads_fails_the_request_on_all(rank_pool, tmp_path):
    def overflow(tensors):
        # Only token 300 has a large first element, and only the second KV head reads that.
        embedding = tensors["model.embed_tokens.weight"]
        embedding[:, 0], embedding[300, 0] = 0, 100
        tensors["model.layers.0.self_attn.v_proj.weight"][-1, 0] = torch.finfo(torch.bfloat16).max

    model = copy_with(tmp_path, DENSE, overflow)
    requests = [replace(REQUESTS[0], prompt=[4, 300, 5]), REQUESTS[2]]
    with rank_pool.serving(DENSE, tp=2, model=model) as front:
        [answers] = front.run(requests)
    assert answers == alone(DENSE, requests, model=model)[1]
    assert [answer.finish_reason for answer in answers] == ["error", "length"]


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("deepseek_v3_fp8", {}), slow(LATENT, EP)])
def test_without_invariance_two_ranks_are_accurate_and_differ_from_one(rank_pool, family, options):
    scored = [request(0, 128, 2)]
    exact, stock = (alone(family, scored, invariant=invariant)[1] for invariant in (True, False))
    with rank_pool.serving(family, tp=2, invariant=False, **options) as front:
        [summed] = front.run(scored)
    assert {(each.fingerprint, each.all_reduce) for each in front.infos} == {(None, "gloo")}
    assert summed != stock
    one, two = prompt_error(stock, exact), prompt_error(summed, exact)
    print(f"one rank {one:.4f}, two ranks {two:.4f}")
    assert two < 2 * one < 0.3

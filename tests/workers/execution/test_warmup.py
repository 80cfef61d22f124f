"""No request waits for a compile."""

import random
from bisect import bisect_left
from functools import cache, partial
from unittest.mock import Mock

import pytest
import torch
import triton

from samebits.kernels import selftest
from samebits.kernels.attention.base import Capacity
from samebits.kernels.backends.selector import select
from samebits.kernels.cpu.kernels import CpuKernels
from samebits.kernels.cuda import tiles
from samebits.kernels.cuda.kernels import CudaKernels
from samebits.kernels.cuda.launch import HOPPER, Hardware, hardware
from samebits.workers import startup
from samebits.workers.execution import warmup
from samebits.workers.execution.graphs import buckets
from samebits.workers.models.mlp_blocks import Experts
from samebits.workers.parallel.ranks import Ranks
from samebits.workers.parallel.tensor import ALONE
from tests.support.checkpoints import BASIC, FAMILIES
from tests.support.engine import run, tiny_engine
from tests.support.random_requests import LENGTH, NGRAM, crowd, hidden_request
from tests.support.triton_offline import AbsentGpu


def test_the_warm_up_meets_every_tile_of_deepseek_v3s_experts(monkeypatch):
    monkeypatch.setattr(tiles, "hardware", lambda: Hardware(HOPPER, 132, 232448))
    monkeypatch.setattr(tiles, "_nearest", tiles._nearest.__wrapped__)
    product = tiles.Product(7168, 2048, experts=256, slots=8)
    capacity = Capacity(tokens=8192, sequences=8, length=8192, block_size=64)
    runner = Mock(speculation=None, attention=Mock(capacity=capacity))
    runner.model.tensor.overlap = None
    warmup.run_largest(runner)
    warmup.run_sizes(runner, capture=False)

    def tiles_of(sizes):
        return {tiles.product_tile(product, rows) for rows in sizes}

    needed = tiles_of(range(1, capacity.tokens, 7))
    assert needed <= tiles_of(len(call.args[0].token_ids) for call in runner.launch.call_args_list)
    assert needed - tiles_of([1, *buckets(capacity, decoding=False), capacity.tokens])


@pytest.fixture
def launched(monkeypatch):
    """Engines get the GPU's kernels, which run nothing. This gains what each would be compiled for."""
    forms, binder = set(), cache(lambda kernel: kernel.create_binder()[-1])

    def note(kernel, *arguments, grid, warmup, **options):
        _, specialization, options = binder(kernel)(*arguments, **options)
        forms.add((kernel.__name__, repr(specialization), repr(options)))

    monkeypatch.setattr(triton.JITFunction, "run", note)
    monkeypatch.setattr(triton.runtime.driver, "_active", AbsentGpu(90))
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # so every draw is token 0
    monkeypatch.setattr(Ranks, "kernels", lambda ranks: CudaKernels(ranks.device))
    monkeypatch.setattr(startup, "select", lambda shape, _, *rest: select(shape, "cuda", *rest))
    monkeypatch.setattr(selftest, "deviation", lambda *args, **kwargs: None)
    yield forms
    hardware.cache_clear()
    tiles._nearest.cache_clear()


@pytest.mark.slow
@pytest.mark.parametrize("family", [*BASIC, "gpt_oss_mxfp4", "gemma4_text", "qwen3_5_moe_text"])
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_requests_launch_only_gpu_kernels_that_the_warm_up_did(launched, family, mode):
    sizes = {"max_model_len": LENGTH, "max_num_seqs": 40, "max_num_batched_tokens": 300}
    engine = tiny_engine(family, logprobs_mode=mode, speculative_config=NGRAM, **sizes)
    without_sizes = set(launched)
    warmup.run_largest(engine.runner)
    warmup.run_sizes(engine.runner, capture=False)
    warm = set(launched)
    launched.clear()
    requests = crowd(random.Random(0), hidden_request(0), count=50)
    run(engine, requests, [max(0, 4 * (index - 40)) for index in range(len(requests))])
    assert launched <= warm
    assert not launched <= without_sizes


def test_a_few_drafts_meet_only_tiles_that_the_warm_up_did(launched, monkeypatch):
    engine, rows = tiny_engine(BASIC[0], max_num_seqs=2, speculative_config=NGRAM), []
    monkeypatch.setattr(
        engine.runner.model.kernels,
        "multiply",
        lambda _, tokens, run: rows.append(tokens) or run(tiles.Tile(16, 16, 64, 4, 2)),
    )
    warmup.run_sizes(engine.runner, capture=False)
    assert {bisect_left(tiles.TOKEN_BUCKETS, count) for count in rows} >= {0, 1, 2}


def test_any_number_of_received_rows_launches_only_expert_kernels_that_the_warm_up_did(launched):
    kernels, most = CudaKernels(torch.device("cpu")), 9000
    gate_up, down = (kernels.pack(torch.zeros(8, *shape).bfloat16()) for shape in ((64, 64), (64, 32)))
    experts = partial(Experts(8, gate_up, down, ALONE), kernels)

    def forms(sizes):
        launched.clear()
        for rows in sizes:
            experts(torch.zeros(rows, 64).bfloat16(), torch.zeros(rows, 1).int())
        return set(launched)

    warmup.run_received_rows(experts, most, 64, kernels.device)
    warm = set(launched)
    needed = forms([*range(1, 300), *range(300, most, 37), most])
    assert needed <= warm
    assert not needed <= forms([1, most])


@pytest.mark.slow
def test_torchs_default_dtype_changes_no_kernel_and_no_known_answer(launched):
    def start():
        launched.clear()
        tiny_engine(FAMILIES[0])
        return set(launched), selftest.answers(
            CpuKernels(torch.device("cpu")), mla=False, experts=False, fp8=False
        )

    usual = start()
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert start() == usual
    finally:
        torch.set_default_dtype(torch.float32)

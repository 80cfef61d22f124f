import logging
import math
from contextlib import closing

import pytest
import torch

from samebits.errors import StartupError
from samebits.kernels import selftest
from samebits.workers import progress, startup
from samebits.workers.execution import memory
from samebits.workers.messages import Request, Sampling
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE, EXPERTS, run, tiny_engine


def fingerprint(family=DENSE, **options):
    return tiny_engine(family, **options).info.fingerprint


def test_the_fingerprint_follows_the_model_and_not_the_engine_options():
    usual = fingerprint()
    assert usual == fingerprint(block_size=4, max_model_len=32, max_num_seqs=1, enable_prefix_caching=False)
    assert len({usual, fingerprint(load_format="dummy"), fingerprint(EXPERTS)}) == 3
    assert fingerprint(invariant=False) is None


def test_a_device_that_fails_the_self_test_says_so_and_gets_its_own_fingerprint(monkeypatch, caplog):
    usual = fingerprint()
    assert "self-test" not in caplog.text
    monkeypatch.setattr(selftest, "deviation", lambda *args, **kwargs: "other bits")
    assert fingerprint() != usual
    assert "self-test" in caplog.text


def test_an_engine_made_in_inference_mode_serves_outside_it():
    request = Request(0, [5, 6, 7], Sampling(max_tokens=2, logprobs=1))
    expected = run(tiny_engine(DENSE), [request])
    with torch.inference_mode():
        engine = tiny_engine(DENSE)
    assert run(engine, [request]) == expected


def test_each_stage_of_a_slow_start_is_logged(monkeypatch, caplog):
    def stages():
        caplog.clear()
        with caplog.at_level(logging.INFO, progress.logger.name):
            tiny_engine(DENSE)
        return [record.getMessage() for record in caplog.records if record.name == progress.logger.name]

    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", math.inf)
    quick = stages()
    assert [line.split()[0] for line in quick] == ["Loading", "Running", "Sizing", "Warming"]
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    tenths = [f"Loading the weights: {percent}%." for percent in range(10, 100, 10)]
    assert stages() == [quick[0], *tenths, *quick[1:]]


def test_another_default_device_is_refused():
    tiny_checkpoint(DENSE)
    with torch.device("meta"), pytest.raises(StartupError, match="default device is meta"):
        tiny_engine(DENSE)


def test_a_length_that_nobody_set_is_lowered_to_fit_the_cache(caplog):
    with caplog.at_level(logging.WARNING):
        engine = tiny_engine(DENSE, max_model_len=None, block_size=16, num_gpu_blocks_override=3)
    assert engine.info.max_model_len == 48
    assert "limited to the cache's 48 tokens" in caplog.text


def test_the_default_cache_holds_the_longest_sequence():
    info = tiny_engine(DENSE, max_model_len=None, num_gpu_blocks_override=None).info
    assert info.cache_blocks * info.block_size >= info.max_model_len > 256


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 16, "num_gpu_blocks_override": 3}, "holds 48 tokens.*--max-model-len 256"),
        ({"num_gpu_blocks_override": 2**31 - 1}, "--num-gpu-blocks-override .* Lower it"),
        ({"max_model_len": 10**9}, "above this model's"),
        ({"device": "cuda"}, "--device cuda cannot be used"),
    ],
)
def test_what_cannot_be_served_is_refused_clearly(options, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StartupError, match=message):
        tiny_engine(DENSE, **options)


@pytest.mark.parametrize(
    ("amounts", "message"), [([100], "weights need at least"), ([2**30, 100], "no memory for the cache")]
)
def test_too_little_host_memory_is_refused_clearly(amounts, message, monkeypatch):
    monkeypatch.setattr(memory, "available_host_memory", iter(amounts).__next__)
    with pytest.raises(StartupError, match=message):
        tiny_engine(DENSE, num_gpu_blocks_override=None)


def test_running_out_of_device_memory_is_refused_clearly(monkeypatch):
    def run_out(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(startup, "load_model", run_out)
    with pytest.raises(StartupError, match="too little free memory"):
        tiny_engine(DENSE)


@pytest.mark.gpu
def test_a_gpu_cache_stays_within_its_share_of_memory_and_close_returns_it():
    share = 0.05
    allowed = share * torch.cuda.mem_get_info()[1]
    options = {"device": "cuda", "num_gpu_blocks_override": None, "gpu_memory_utilization": share}
    with closing(tiny_engine(DENSE, **options)) as engine:
        cache_bytes = engine.runner.attention.cache.nbytes
        assert allowed / 2 < cache_bytes < torch.cuda.memory_reserved() <= allowed * 1.02
    assert torch.cuda.memory_reserved() < cache_bytes

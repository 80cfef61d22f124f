"""What ranks refuse, and what they settle, as they start."""

import logging
import os
import socket
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from samebits.errors import StartupError
from samebits.workers import startup
from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.execution import memory
from samebits.workers.models.load import load_model
from samebits.workers.parallel import ranks
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.rank_info import RankInfo
from tests.support.engine import DENSE, EXPERTS, tiny_engine
from tests.support.workload import REQUESTS, copy_with


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_under_invariance_a_float_all_reduce_raises(dtype):
    with pytest.raises(TypeError, match="no float is added across ranks"):
        Communicator().add_(torch.ones(2, dtype=dtype))
    assert Communicator(invariant=False).add_(torch.ones(2, dtype=dtype)).tolist() == [1, 1]


@contextmanager
def asking_for_symmetric_memory():
    def prepare(engine):
        with pytest.raises(TypeError, match="no float is added"):
            engine.lockstep.ranks.tensor.group.add_(torch.ones(2))
        return [call.args[0] % call.args[1:] for call in warning.call_args_list]

    logger = logging.getLogger("samebits.workers.parallel.ranks")
    with patch.dict(os.environ, VLLM_ALLREDUCE_USE_SYMM_MEM="1"), patch.object(logger, "warning") as warning:
        yield prepare


def test_under_invariance_asking_for_symmetric_memory_gets_one_warning(rank_pool):
    with rank_pool.serving(DENSE, tp=2, around=asking_for_symmetric_memory) as front:
        assert [info.all_reduce for info in front.infos] == ["off", "off"]
    [warning], [] = front.findings
    assert "VLLM_ALLREDUCE_USE_SYMM_MEM=1 is ignored" in warning


@contextmanager
def second_rank_short_of_memory():
    def available():
        return 2**30 if torch.distributed.get_rank() == 0 else 2**23

    with patch.object(memory, "available_host_memory", available):
        yield lambda engine: None


def test_all_ranks_take_the_smallest_cache(rank_pool):
    with rank_pool.serving(
        DENSE, tp=2, num_gpu_blocks_override=None, around=second_rank_short_of_memory
    ) as front:
        # Two ranks share the 8 MiB, and a CPU's cache takes half of a rank's part. A block has 4 KiB.
        assert [info.cache_blocks for info in front.infos] == [512, 512]


def _drop_a_tensor(tensors):
    del tensors["model.norm.weight"]


def _change_a_gain(tensors):
    tensors["model.norm.weight"][0] += 1


@pytest.mark.parametrize(
    ("change", "config", "message"),
    [
        (_drop_a_tensor, {}, "lacks the tensor model.norm.weight"),
        (_change_a_gain, {}, "Rank 1 has loaded other weights"),
        (None, {"rms_norm_eps": 1e-3}, "would compute different bits"),
    ],
)
def test_what_is_wrong_on_one_rank_stops_all(rank_pool, tmp_path, change, config, message):
    errors = rank_pool.start(
        DENSE, tp=2, by_rank={1: {"model": copy_with(tmp_path, DENSE, change, **config)}}
    )
    assert all(isinstance(error, StartupError) and message in str(error) for error in errors), errors


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a host without a GPU")
def test_a_device_that_one_rank_lacks_stops_all(rank_pool):
    errors = rank_pool.start(DENSE, tp=2, by_rank={1: {"device": "cuda"}})
    assert all("--device cuda cannot be used" in str(error) for error in errors)


@contextmanager
def on_gpus_in_reverse_order():
    """Stops at the first NCCL group, and names the device that it would be bound to."""
    new_group = torch.distributed.new_group

    def watched(members, timeout, backend, options, device_id):
        if backend == "nccl":
            torch.distributed.destroy_process_group()
            raise StartupError(str(device_id))
        return new_group(members, timeout, backend, options, device_id=device_id)

    with (
        patch.dict(os.environ, LOCAL_RANK="0"),
        patch.object(ranks, "_choose_device", lambda _, info: torch.device("cuda", 1 - info.tp_rank)),
        patch.object(torch.distributed, "new_group", watched),
        patch.object(torch.distributed, "ProcessGroupNCCL", create=True),  # a CPU's torch lacks it
    ):
        yield lambda engine: None


def test_nccl_is_told_each_ranks_gpu(rank_pool):
    assert list(map(str, rank_pool.start(DENSE, tp=2, around=on_gpus_in_reverse_order))) == [
        "cuda:1",
        "cuda:0",
    ]


def test_a_reserved_gpu_that_torch_cannot_use_is_an_error_that_names_the_driver(monkeypatch):
    def initialize():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12040). Please update."
        )

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", initialize)
    config = EngineConfig(model="unread")
    with pytest.raises(StartupError, match=r"too old \(found version 12040\).* driver for CUDA 13\.0"):
        Engine(config, RankInfo(0, 0, "127.0.0.1", 0, gpu_reserved=True))
    assert ranks.Ranks(config, RankInfo(0, 0, "127.0.0.1", 0)).device.type == "cpu"


@contextmanager
def second_rank_running_out():
    def load(*args, **options):
        if torch.distributed.get_rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return load_model(*args, **options)

    with patch.object(startup, "load_model", load):
        yield lambda engine: None


def test_one_rank_running_out_of_memory_stops_all(rank_pool):
    first, second = map(str, rank_pool.start(DENSE, tp=2, around=second_rank_running_out))
    assert first == "Rank 1 could not start: CUDA out of memory."
    assert "too little free memory" in second


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (DENSE, {"tp": 3}, "8 attention heads. Use one of: 1, 2, 4, 8."),
        (DENSE, {"dp": 2}, "has no experts"),
    ],
)
def test_a_layout_that_the_model_cannot_take_is_refused_on_all_ranks(rank_pool, family, options, message):
    assert all(message in str(error) for error in rank_pool.start(family, **options))


def test_one_process_refuses_a_layout_of_several_ranks():
    with pytest.raises(StartupError, match="2 ranks, which one process cannot run"):
        tiny_engine(EXPERTS, tensor_parallel_size=2)


def test_a_port_that_is_taken_is_refused_clearly():
    config = EngineConfig(model="unread", device="cpu", tensor_parallel_size=2)
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        patch.dict(os.environ),
        pytest.raises(StartupError, match=r"could not meet at 127\.0\.0\.1"),
    ):
        Engine(config, RankInfo(0, 0, *taken.getsockname()))


@pytest.mark.slow
def test_a_rank_does_not_wait_for_a_peer_that_has_died(rank_pool):
    with pytest.raises(AssertionError, match="Rank 0 crashed"), rank_pool.serving(DENSE, tp=2) as front:
        rank_pool.processes[1].kill()
        front.run(REQUESTS)

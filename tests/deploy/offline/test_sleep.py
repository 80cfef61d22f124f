"""An `LLM` that gives its memory back, and takes it again."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from samebits import RequestError, SamebitsError
from samebits.workers.execution import sleep
from samebits.workers.execution.memory import GIB
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE, FP8, LATENT, RECURRENT, WINDOWED
from tests.support.sleep_cost import measure_sleeps
from tests.support.versions import checkpoint, fresh_state, later_tensors, state, tiny_llm

OPTIONS = {"num_gpu_blocks_override": 256}


def memory_of(llm):
    """A reference expires only once no view of that memory is left."""
    runner = llm._host._engine.runner
    tensors = [runner.attention.cache, *(tensor for held in runner.model.held for tensor in held.tensors)]
    return [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]


@pytest.mark.parametrize(
    ("family", "device"),
    [
        (RECURRENT, "cpu"),
        *(pytest.param(family, "cpu", marks=pytest.mark.slow) for family in (LATENT, FP8, WINDOWED)),
        *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in (DENSE, LATENT, RECURRENT, FP8)),
    ],
)
def test_the_memory_is_given_back_and_the_bits_stay(family, device, tmp_path):
    later, options = checkpoint(family, tmp_path, later_tensors(family)), OPTIONS | {"device": device}
    expected = fresh_state(later, **options)
    with tiny_llm(tiny_checkpoint(family), enable_sleep_mode=True, **options) as llm:
        before, memory, engine = state(llm), memory_of(llm), llm._host._engine
        size = engine.runner.attention.cache.nbytes
        assert not any(each.expired() for each in memory)
        llm.sleep()
        assert all(each.expired() for each in memory)
        assert engine.runner.attention.cache.nbytes == size // 256
        replays = engine.stats.graph_replays
        with torch.inference_mode():
            llm.wake_up()
        assert state(llm) == before
        assert (engine.stats.graph_replays > replays) == (device == "cuda")

        llm.sleep(level=2)
        llm.update_weights(later)
        for tag in ("weights", "kv_cache"):
            assert llm.is_sleeping()
            with pytest.raises(SamebitsError, match="asleep"):
                state(llm)
            llm.wake_up(tags=[tag])
        assert state(llm) == expected != before


def test_the_block_that_stays_cannot_be_cut_from_the_cache_that_goes(monkeypatch):
    """On a GPU, that would keep all of the cache's memory from other processes."""
    with tiny_llm(tiny_checkpoint(RECURRENT)) as llm:
        attention, (cache, *weights), freed = llm._host._engine.runner.attention, memory_of(llm), []

        def allocate(blocks, real=attention.allocate):
            real(blocks)
            freed.append((cache.expired(), all(each.expired() for each in weights)))

        monkeypatch.setattr(attention, "allocate", allocate)
        llm.sleep()
        assert freed == [(False, True)] and cache.expired()


def out_of_memory(*_):
    raise torch.OutOfMemoryError


def test_a_device_with_no_room_for_the_graphs_stays_asleep(monkeypatch):
    with tiny_llm(tiny_checkpoint(DENSE)) as llm:
        before, engine, captures = state(llm), llm._host._engine, []
        monkeypatch.setattr(engine._sleeper, "_graphs", True)
        monkeypatch.setattr(sleep, "capture_graphs", out_of_memory)
        llm.sleep()
        with pytest.raises(RequestError, match="too little free memory"):
            llm.wake_up()
        assert llm.is_sleeping() and engine.runner.attention.cache.shape[1] == 1
        monkeypatch.setattr(sleep, "capture_graphs", captures.append)
        llm.wake_up()
        assert state(llm) == before and captures == [engine.runner]


@pytest.mark.parametrize("room", [0, 1], ids=["no room", "room for one block"])
def test_bad_arguments_and_a_full_device_lose_nothing(room, monkeypatch):
    with tiny_llm(tiny_checkpoint(DENSE)) as llm:
        before, attention = state(llm), llm._host._engine.runner.attention
        with pytest.raises(RequestError, match="`level` must be"):
            llm.sleep(3)
        llm.wake_up()
        llm.sleep(0)
        assert llm.is_sleeping()
        llm.sleep()
        with pytest.raises(RequestError, match="not 'cache'"):
            llm.wake_up(["cache"])

        def allocate(blocks, real=attention.allocate):
            attention.cache = torch.empty(0)
            if blocks > room:
                raise torch.OutOfMemoryError
            real(blocks)

        with monkeypatch.context() as patch, pytest.raises(RequestError, match="too little free memory"):
            patch.setattr(attention, "allocate", allocate)
            llm.wake_up()
        assert llm.is_sleeping() and attention.cache.nbytes == room * attention.block_bytes
        llm.wake_up()
        assert state(llm) == before


@pytest.mark.gpu
def test_a_model_of_real_size_holds_under_2_gib_asleep():
    """In a process of its own, so that its CUDA context counts too."""
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        cycles = pool.submit(measure_sleeps, "qwen3-8b").result()
    for cycle in cycles:
        assert free - cycle.free_awake > 30 * GIB
        assert free - cycle.free_asleep < 2 * GIB
        assert cycle.same_bits

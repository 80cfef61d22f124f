"""An `LLM` that gives its memory back, and takes it again."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from samebits import LLM, RequestError, SamebitsError
from samebits.deploy.bench.command import PRESETS
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE, FP8, LATENT, RECURRENT, WINDOWED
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
        *(pytest.param(family, "cuda", marks=pytest.mark.gpu) for family in (DENSE, LATENT, RECURRENT)),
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


def test_bad_arguments_and_a_full_device_lose_nothing(monkeypatch):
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
            if blocks > 1:
                raise torch.OutOfMemoryError
            real(blocks)

        with monkeypatch.context() as patch, pytest.raises(RequestError, match="too little free memory"):
            patch.setattr(attention, "allocate", allocate)
            llm.wake_up()
        assert llm.is_sleeping() and attention.cache.shape[1] == 1
        llm.wake_up()
        assert state(llm) == before


@pytest.mark.gpu
def test_a_model_of_real_size_holds_under_2_gib_asleep():
    options = {"load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 4096}
    free = torch.cuda.mem_get_info()[0]
    with LLM(PRESETS["qwen3-8b"], gpu_memory_utilization=0.5, **options) as llm:
        before = state(llm)
        assert free - torch.cuda.mem_get_info()[0] > 16 * 2**30
        llm.sleep()
        assert free - torch.cuda.mem_get_info()[0] < 2 * 2**30
        llm.wake_up()
        assert state(llm) == before

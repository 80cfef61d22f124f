"""The digest of the weights in a live engine's memory."""

from types import SimpleNamespace

import pytest
import torch

from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.memory_digest import MemoryDigest
from samebits.workers.orders import SelfCheck
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE, EXPERTS, FP8, LATENT, RECURRENT, SMALL
from tests.support.faults.sitecustomize import flip
from tests.support.versions import later_tensors


def checking_engine(family):
    config = EngineConfig(model=str(tiny_checkpoint(family)), device="cpu", max_model_len=256, **SMALL)
    return Engine(config, self_checks=True)


def complaint(engine, self_test=False):
    engine.execute(SelfCheck(-1, self_test))
    updates = []
    while engine.busy:
        updates += engine.step()
    [update] = updates
    return update.error


@pytest.mark.parametrize("size", [1, 7, 4096, 4097, 20_000])
def test_the_digest_sees_a_flipped_bit_anywhere(size):
    octets = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(size))
    for place in {0, size // 2, size - 1}:
        for bit in range(8):
            digest = MemoryDigest([SimpleNamespace(name="w", tensors=(octets,))], 8192)
            with digest.rewriting():
                assert digest.changed is None
            octets[place] ^= 1 << bit
            with digest.rewriting():
                assert digest.changed == "w"


@pytest.mark.parametrize("family", [DENSE, EXPERTS, LATENT, FP8, RECURRENT, "gpt_oss_mxfp4"])
def test_an_engine_names_the_weight_that_changed(family):
    engine = checking_engine(family)
    assert complaint(engine, self_test=family == DENSE) is None
    flip(engine.runner.model)
    assert "weight embedding has changed" in complaint(engine)


def test_an_update_or_a_sleep_is_no_fault_and_hides_none():
    engine = checking_engine(DENSE)

    def update(version):
        engine.stage_weights(later_tensors(DENSE, version))
        engine.commit_weights()

    update(1)
    engine.release(("weights", "kv_cache"))
    engine.release(())
    assert complaint(engine) is None
    flip(engine.runner.model)
    update(2)
    assert "has changed" in complaint(engine)


def test_an_aborted_check_gives_no_update():
    engine = checking_engine(DENSE)
    engine.execute(SelfCheck(-1, False))
    engine.step()
    engine.abort(-1)
    assert not engine.busy

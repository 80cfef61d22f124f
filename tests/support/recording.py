"""What a file of recorded answers holds, and how its answers are computed."""

from contextlib import closing
from dataclasses import asdict

from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.messages import Request, Sampling
from tests.support.checkpoints import GRANITE, SMOLLM2, tiny_checkpoint
from tests.support.engine import run

REAL_MODELS = {"smollm2": SMOLLM2, "granite-3.1": GRANITE}
LENGTH = 1280


def model_of(name):
    return REAL_MODELS.get(name) or str(tiny_checkpoint(name))


def compute(name, waves, **options):
    """The fingerprint, answers and counters of an engine that is sent each wave of requests together."""
    config = EngineConfig(
        model=model_of(name), max_model_len=LENGTH, max_num_seqs=8, num_gpu_blocks_override=256, **options
    )
    answers = []
    with closing(Engine(config)) as engine:
        for wave in waves:
            requests = [
                Request(i, sent["prompt"], Sampling(**sent["sampling"])) for i, sent in enumerate(wave)
            ]
            answers += [asdict(answer) for answer in run(engine, requests)]
        for answer in answers:
            assert answer.pop("error") is None
            del answer["cached_tokens"]  # follows the block size
        return engine.info.fingerprint, answers, engine.stats

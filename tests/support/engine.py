"""Driving an engine, and reading its answers as integers."""

import struct
from dataclasses import dataclass, field
from types import SimpleNamespace

from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.parallel.logits import Logits
from tests.support.checkpoints import tiny_checkpoint

DENSE, EXPERTS, LATENT, FP8 = "qwen3", "qwen3_moe", "deepseek_v3", "qwen3_fp8"
WINDOWED, RECURRENT = "gpt_oss", "qwen3_5_text"
# Few buckets, so that a GPU compiles few kernels.
SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 128}


def tiny_engine(family, **options):
    defaults = SMALL | {"model": str(tiny_checkpoint(family)), "device": "cpu", "max_model_len": 256}
    return Engine(EngineConfig(**defaults | options))


def watch_logits(engine):
    """A list that gains each array of logits that the engine computes. A step's first is for its draws."""
    model, computed = engine.runner.model, []

    def logits(hidden):
        computed.append(model.logits(hidden))
        return Logits.whole(computed[-1])

    engine.runner.model = SimpleNamespace(divided_logits=logits)
    return computed


def logprob_bits(entry):
    """The token's own logprob, the best tokens' logprobs, and then those tokens."""
    floats = [entry.logprob, *entry.top_logprobs]
    return [*struct.unpack(f"{len(floats)}I", struct.pack(f"{len(floats)}f", *floats)), *entry.top_ids]


@dataclass
class Answer:
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None
    cached_tokens: int = field(default=0, compare=False)

    def take(self, update):
        assert self.finish_reason is None, "an update came after the last one"
        self.token_ids += update.token_ids
        self.logprobs += map(logprob_bits, update.logprobs or [])
        self.prompt_logprobs += map(logprob_bits, update.prompt_logprobs or [])
        self.cached_tokens += update.cached_tokens
        self.finish_reason, self.error = update.finish_reason, update.error


def run(engine, requests, arrivals=None):
    """Each request's answer. `arrivals` gives the step before which each is added, by default the first."""
    arrivals = arrivals or [0] * len(requests)
    answers = {request.id: Answer() for request in requests}
    step = 0
    while engine.busy or step <= max(arrivals):
        for request, arrival in zip(requests, arrivals, strict=True):
            if arrival == step:
                engine.add(request)
        for update in engine.step():
            answers[update.id].take(update)
        step += 1
    assert engine.stats.free_blocks == engine.info.cache_blocks
    return list(answers.values())


def run_singly(engine, requests):
    return [run(engine, [request])[0] for request in requests]

import math
import random
import struct
import tracemalloc

import numpy as np
import pytest

from samebits import SamplingParams
from samebits.cluster.requests.packed import PackedLogprobs
from samebits.workers.execution.sampling import Draws
from samebits.workers.messages import Request, Sampling, TokenLogprobs, Update
from samebits.workers.scheduling.batch import Batch
from samebits.workers.scheduling.sequence import Sequence
from tests.support.info import engine_info

INFO = engine_info(fingerprint="f", max_model_len=10_000, vocab_size=49152)


def bits(entries):
    return [(each.top_ids, struct.pack("<21d", each.logprob, *each.top_logprobs)) for each in entries]


def entry(rng):
    """Any fp32 value that is not above 0."""
    values = [struct.unpack("<f", struct.pack("<I", rng.randint(2**31, 0xFF800000)))[0] for _ in range(21)]
    return TokenLogprobs(values[0], rng.sample(range(49152), 20), values[1:])


def test_every_bit_of_a_logprob_is_kept():
    rng = random.Random(0)
    edges = TokenLogprobs(-0.0, list(range(20)), [0.0, -(2.0**-149), -math.inf, -0.0] * 5)
    entries = [edges, *(entry(rng) for _ in range(200))]
    packed = PackedLogprobs(entries)
    assert bits(packed) == bits([*packed[:7], *packed.since(7)]) == bits(entries)
    assert bits([packed[-1]]) == bits(entries[-1:]) != bits(entries[-2:-1])


def test_a_step_packs_the_logprobs_that_it_would_have_listed():
    counts = [20, None, 0, 3, 20]
    requests = [Request(i, [5], Sampling(max_tokens=1, logprobs=count)) for i, count in enumerate(counts)]
    draws = Draws(Batch(16, map(Sequence, requests)))
    rng = np.random.default_rng(0)
    values = -rng.random((len(counts), 21), np.float32)
    values[2:4], values[4, -1] = 0, -math.inf  # a record may end in zero bytes
    ids = rng.integers(49152, size=(len(counts), 20), dtype=np.int32)
    outputs = {"chosen": values[:, 0], "top_ids": ids, "top": values[:, 1:]}
    for record, listed in zip(draws.read(outputs, packed=True), draws.read(outputs), strict=True):
        assert (record is None) == (listed is None)
        if record is not None:
            packed = PackedLogprobs()
            packed.append(record)
            packed.append(record)
            assert (packed, packed.chosen()) == ([listed] * 2, [listed.logprob] * 2)


@pytest.mark.parametrize(("read", "most"), [(False, 400), (True, 16)])
def test_a_token_with_20_alternatives_is_held_in_few_bytes(intake, read, most):
    rng, count = random.Random(0), 1000
    [[answer]] = intake.open([intake.prompt([5])], [SamplingParams(max_tokens=count, logprobs=20)], INFO)
    intake.tokenizer.token_bytes(1000)
    tracemalloc.start()
    try:
        for _ in range(count):
            answer.absorb(Update(0, [1000], [entry(rng)]))
            if read:
                answer.take(forget=True)
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    print(f"{held / count:.0f} bytes a token")
    assert len(answer.token_ids) == count
    assert held / count < most
    assert held < answer.held_bytes * 9 / 8 + 20_000  # what the budget is told

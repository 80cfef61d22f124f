import math
import random
import struct
import tracemalloc

import pytest

from samebits import SamplingParams
from samebits.cluster.requests.packed import PackedLogprobs
from samebits.workers.messages import TokenLogprobs, Update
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

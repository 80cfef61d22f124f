"""Ranks that each sample some rows give the bits of one rank."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest

from samebits.workers.parallel.logits import Logits
from samebits.workers.parallel.tensor import TensorParallel
from tests.support.engine import DENSE
from tests.support.workload import alone, copy_with, request

SETTINGS = [
    {},
    {"temperature": 0.0, "logprobs": None},
    {"top_p": 0.5, "top_k": 40, "logprobs": 0},
    {"logit_bias": ((384, 6.0),), "min_p": 0.05},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.7},
    {"allowed_token_ids": (3, 200, 384), "prompt_logprobs": None},
    {"presence_penalty": -2.0, "logprobs": 5},
    {"temperature": 1.7},
    {"temperature": 0.0, "prompt_logprobs": 4},
]
# They end one after another, so the steps have every number of rows.
MIXED = [request(number, 3 + number, 3 + number, **each) for number, each in enumerate(SETTINGS)]


@contextmanager
def noting_rows(*, misplaced=False):
    """Finds each step's number of rows, and how many of them this rank got."""
    divide, seen = TensorParallel.divide_logits, set()

    def noted(tensor, logits, vocabulary):
        divided: Logits = divide(tensor, logits, vocabulary)
        seen.add((divided.rows, len(divided.values)))
        return (
            replace(divided, values=divided.values.flip(0))
            if misplaced and divided.group.size > 1
            else divided
        )

    with patch.object(TensorParallel, "divide_logits", noted):
        yield lambda engine: seen


@pytest.mark.parametrize(
    ("tp", "device"),
    [
        (2, "cpu"),
        pytest.param(4, "cpu", marks=pytest.mark.slow),
        pytest.param(2, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_every_way_of_sampling_gives_the_bits_of_one_rank(rank_pool, tmp_path, tp, device):
    options = {"model": copy_with(tmp_path, DENSE, vocab_size=385), "load_format": "dummy", "device": device}
    options |= {"max_num_seqs": len(MIXED)}
    _, expected = alone(DENSE, MIXED, **options)
    with rank_pool.serving(DENSE, tp=tp, around=noting_rows, **options) as front:
        assert front.run(MIXED) == [expected]
    assert {(1, 1), (9, 9 // tp)} <= front.findings[0] and (9, 9 // tp + 1) in front.findings[-1]

    with rank_pool.serving(DENSE, tp=tp, around=partial(noting_rows, misplaced=True), **options) as front:
        assert front.run(MIXED) != [expected]

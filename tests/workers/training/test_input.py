from dataclasses import replace

import numpy as np
import pytest
import torch

from samebits.errors import RequestError, StartupError
from tests.support.bits import assert_same_bits
from tests.support.engine import DENSE
from tests.support.rollouts import tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model(DENSE).requires_grad_(False)


@pytest.mark.parametrize(
    ("prompts", "answers", "temperature", "message"),
    [
        ("Hello", [[1]], 1, "prompts must be a list of lists of token ids, not str"),
        (["Hello"], [[1]], 1, r"prompts\[0\] must be a list of token ids, not str"),
        ([1, 2], [[1]], 1, r"prompts\[0\] must be a list of token ids, not int"),
        ([[1], [2]], [[1]], 1, "2 prompts and 1 answers"),
        ([[1], []], [[1], [1]], 1, r"prompts\[1\] is empty"),
        ([], [], 1, "nothing to score"),
        ([[1]], [[]], 1, "nothing to score"),
        ([[1]], [[384]], 1, r"answers\[0\] holds 384.* 0 to 383"),
        ([[1]], [[5, -100]], 1, "holds -100.*no padding"),
        ([[1.5]], [[1]], 1, "holds 1.5"),
        ([[True]], [[1]], 1, "holds True"),
        ([[1] * 2048], [[1]], 1, "2049 tokens.*2048 positions"),
        ([[1]], [[1]], -1, "from 0 to 1000000, not -1"),
        ([[1]], [[1]], float("nan"), "not nan"),
        ([[1]], [[1]], None, "must be a number"),
        ([[1]], [[1]], [1, 1], "2 values for 1 answers"),
    ],
)
def test_a_bad_batch_is_refused_with_the_cause(model, prompts, answers, temperature, message):
    with pytest.raises(RequestError, match=message):
        model.pack(prompts, answers, temperature=temperature)


def test_the_model_takes_only_a_batch_that_was_checked_for_it(model):
    with pytest.raises(RequestError, match="pack"):
        model(torch.tensor([[1, 2]]))
    with pytest.raises(RequestError, match="larger model"):
        model(replace(model.pack([[1]], [[2]]), limits=(385, 2048)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float16}, "torch.float32 or torch.bfloat16"),
        ({"device": "gpu"}, "'cpu', 'cuda'"),
        ({"device": "cuda:99"}, "no device cuda:99"),
    ],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(StartupError, match=message):
        tiny_model(DENSE, **options)


def test_tensors_and_arrays_serve_as_lists(model):
    expected = model(model.pack([[1, 2], [3, 4]], [[5], [6, 7]], temperature=0.5))
    batch = model.pack(
        torch.tensor([[1, 2], [3, 4]]),
        [np.array([5]), (np.int64(6), 7)],
        temperature=torch.tensor([0.5, 0.5]),
    )
    assert_same_bits(model(batch), expected)


def test_an_empty_answer_keeps_its_place(model):
    batch = model.pack([[1], [2], [3]], [[4, 5], [], [6]])
    first, empty, last = batch.split(model(batch))
    assert (len(first), len(empty)) == (2, 0)
    assert_same_bits(last, model(model.pack([[3]], [[6]])))
    assert batch.spread([0.5, 9.0, -1.0]).tolist() == [0.5, 0.5, -1.0]
    with pytest.raises(RequestError, match="each of the 3 answers"):
        batch.spread([1.0])

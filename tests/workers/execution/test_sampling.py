import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from samebits.errors import RequestError
from samebits.kernels.sets import kernel_set
from samebits.workers.execution.sampling import Draws
from samebits.workers.execution.transfer import upload
from samebits.workers.messages import Request, Sampling
from samebits.workers.parallel.logits import Logits
from samebits.workers.scheduling.batch import Batch
from samebits.workers.scheduling.sequence import Sequence
from tests.support.engine import DENSE, run, run_singly, tiny_engine

PROMPT = [3, 1, 4, 1, 5]
RANDOM = Sampling(max_tokens=16, temperature=1.0, logprobs=2)


@pytest.fixture(scope="module")
def engine():
    return tiny_engine(DENSE)


def requests_for(*samplings):
    return [Request(index, PROMPT, sampling) for index, sampling in enumerate(samplings)]


def test_each_seed_and_choice_has_its_own_answer_in_any_slot(engine):
    requests = requests_for(*(replace(RANDOM, seed=seed, choice=i) for seed in (7, 8) for i in range(4)))
    answers = run(engine, requests)
    assert len({tuple(answer.token_ids) for answer in answers}) == len(requests)
    assert run(engine, requests[::-1])[::-1] == answers


def test_an_answer_does_not_depend_on_what_its_neighbours_ask_for(engine):
    requests = requests_for(
        Sampling(max_tokens=16),
        RANDOM,
        replace(RANDOM, logprobs=0, prompt_logprobs=4),
        replace(RANDOM, logprobs=20, prompt_logprobs=0, temperature=0.3),
        replace(RANDOM, logprobs=None, top_k=2**40, top_p=0.5, min_p=0.1),
    )
    assert run(engine, requests) == run_singly(engine, requests)


def test_a_tiny_temperature_is_greedy_and_logprobs_are_raw(engine):
    greedy, *others = run(
        engine,
        requests_for(
            replace(RANDOM, temperature=0),
            replace(RANDOM, temperature=1e-300),
            replace(RANDOM, temperature=2.0, top_k=1),
        ),
    )
    assert others == [greedy, greedy]


def test_a_draw_depends_on_its_position_and_not_on_where_the_prompt_ends(engine):
    [whole] = run(engine, requests_for(RANDOM))
    [rest] = run(engine, [Request(0, PROMPT + whole.token_ids[:6], replace(RANDOM, max_tokens=10))])
    assert (rest.token_ids, rest.logprobs) == (whole.token_ids[6:], whole.logprobs[6:])


def test_a_stop_token_ends_the_answer_and_is_part_of_it(engine):
    [whole] = run(engine, requests_for(RANDOM))
    stop = whole.token_ids[5]
    [stopped] = run(engine, requests_for(replace(RANDOM, stop_token_ids=(stop,))))
    assert (whole.finish_reason, stopped.finish_reason) == ("length", "stop")
    assert stopped.token_ids == whole.token_ids[: whole.token_ids.index(stop) + 1]


def test_a_request_may_fill_the_context(engine):
    length = engine.info.max_model_len
    requests = [Request(n, [1] * (length - n), Sampling(max_tokens=n)) for n in (0, 1, 3)]
    assert [len(answer.token_ids) for answer in run(engine, requests)] == [0, 1, 3]


def test_a_bad_request_harms_no_other(engine):
    [request] = requests_for(RANDOM)
    expected = run(engine, [request])
    for token in (-1, engine.info.vocab_size):
        with pytest.raises(RequestError, match="token ids"):
            engine.add(Request(1, [token], RANDOM))
        with pytest.raises(RequestError, match="logit_bias"):
            engine.add(Request(1, PROMPT, replace(RANDOM, logit_bias=((token, 1.0),))))
    assert not engine.busy
    assert run(engine, [request]) == expected


@pytest.mark.parametrize(
    ("changes", "kept"),
    [({"top_k": 2}, [1, 4]), ({}, [0, 1, 3, 4]), ({"min_tokens": 100, "stop_token_ids": (1, 3)}, [0, 4])],
)
def test_100_000_draws_stay_in_the_set_and_pass_a_chi_square_test(changes, kept):
    logits = torch.tensor([0.5, 2.0, -math.inf, 0.0, 1.5])
    batch = Batch(block_size=16)
    for seed in range(1000):
        batch.add_known(
            Sequence(Request(seed, [0], replace(RANDOM, seed=seed, logprobs=None, **changes))), 1000
        )
    device, counts = torch.device("cpu"), Counter()
    kernels = kernel_set(device, invariant=True)
    for position in range(100):
        batch.drawn_positions = [position] * 1000
        draws = Draws(batch)
        drawn = draws.launch(kernels, Logits.whole(logits.repeat(1000, 1)), upload(draws.inputs, device))
        counts.update(drawn["tokens"].tolist())
    assert sorted(counts) == kept
    expected = logits[kept].double().softmax(0).numpy() * counts.total()
    chi_square = np.sum(([counts[token] for token in kept] - expected) ** 2 / expected)
    assert chi_square < {2: 10.83, 4: 16.27}[len(kept)]  # p = 0.001

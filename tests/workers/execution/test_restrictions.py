"""`allowed_token_ids` and `bad_words_token_ids`."""

from dataclasses import replace

import pytest

from samebits.errors import RequestError
from samebits.workers.execution.order_encoding import decode, encode
from samebits.workers.messages import Request, Sampling
from samebits.workers.orders import Add
from tests.support.engine import DENSE, run, run_singly, tiny_engine

PROMPT = [5, 6, 7, 8, 5, 6, 5]
WORDS = (5, 5), (6, 7, 5), (9,)
FEW = Sampling(max_tokens=40, temperature=50.0, logprobs=1, allowed_token_ids=(5, 6, 7, 8, 9))
REQUESTS = [Request(seed, PROMPT, replace(FEW, seed=seed, bad_words_token_ids=WORDS)) for seed in range(6)]


@pytest.fixture(scope="module")
def engine():
    return tiny_engine(DENSE)


def words_in(answers):
    runs = [each.token_ids for each in answers]
    return {w for w in WORDS for ids in runs for at in range(len(ids)) if tuple(ids[at : at + len(w)]) == w}


def test_no_answer_holds_a_bad_word_though_the_prompt_may_begin_one(engine):
    answers = run(engine, REQUESTS)
    assert {token for each in answers for token in each.token_ids} == {5, 6, 7, 8}
    assert words_in(answers) == set()
    assert words_in(
        run(engine, [Request(seed, PROMPT, replace(FEW, seed=seed)) for seed in range(6)])
    ) == set(WORDS)
    pushed = replace(REQUESTS[0].sampling, temperature=0, logit_bias=((5, 100.0),), max_tokens=3)
    [answer] = run(engine, [Request(0, PROMPT, pushed)])
    assert [token == 5 for token in answer.token_ids] == [True, False, True]


def test_the_bits_hold_beside_others_under_speculation_and_after_a_resume(engine):
    requests = [*REQUESTS, Request(6, PROMPT, replace(FEW, allowed_token_ids=()))]
    alone = run_singly(engine, requests)
    assert run(engine, requests, range(7)) == alone
    drafting = tiny_engine(
        DENSE, speculative_config={"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 1}
    )
    assert run(drafting, requests) == alone and drafting.stats.accepted_tokens
    tokens = alone[0].token_ids
    resumed = [replace(REQUESTS[0], id=cut, answered=tuple(tokens[:cut])) for cut in range(1, 9)]
    assert [each.token_ids for each in run(engine, resumed)] == [tokens[cut:] for cut in range(1, 9)]
    assert run(engine, [Request(0, PROMPT, FEW)]) != alone[:1]


def test_they_reach_a_leaders_followers():
    assert decode(encode(Add(REQUESTS[0]))) == Add(REQUESTS[0])


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"allowed_token_ids": (-1,)}, "allowed_token_ids"),
        ({"bad_words_token_ids": ((),)}, "bad_words"),
        ({"bad_words_token_ids": (5,)}, "bad_words"),
        ({"bad_words_token_ids": ((10**6, 5),)}, "bad_words"),
        ({"allowed_token_ids": (5,), "bad_words_token_ids": ((6, 5),)}, "allowed_token_ids"),
    ],
)
def test_refusals(engine, changes, param):
    with pytest.raises(RequestError) as refusal:
        engine.add(Request(0, PROMPT, replace(FEW, **changes)))
    assert refusal.value.param == param

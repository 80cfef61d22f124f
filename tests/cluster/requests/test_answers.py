import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits import RequestError, SamplingParams
from samebits.cluster.requests.params import Resolver
from samebits.cluster.text.tokenizer import Prompt
from samebits.workers.messages import TokenLogprobs, Update
from tests.support.info import engine_info

EOS = 2
INFO = engine_info(fingerprint="f", max_model_len=100, vocab_size=49152, eos_token_ids=(EOS,))


def play(intake, token_ids, sizes, finish_reason="length", **params):
    """Feeds an answer in updates of the given sizes, and takes a piece after each."""
    [[answer]] = intake.open([intake.prompt([5])], [SamplingParams(**params)], INFO)
    pieces, start = [], 0
    for size in sizes:
        ids, start = token_ids[start : start + size], start + size
        entries = [TokenLogprobs(-float(token_id), [], []) for token_id in ids]
        last = finish_reason if start >= len(token_ids) else None
        finished = answer.absorb(Update(0, ids, entries, finish_reason=last))
        pieces.append(answer.take())
        if finished:
            return answer, pieces
    raise AssertionError("The answer never finished.")


def joined(pieces):
    lists = ("token_ids", "logprobs", "offsets")
    return "".join(piece.text for piece in pieces), *(
        [item for piece in pieces for item in getattr(piece, name)] for name in lists
    )


def test_no_part_of_a_stop_that_spans_tokens_is_sent(intake):
    words = ["The", " E", "N", "V", " E", "N", "D", " more"]
    token_ids = [intake.prompt(word).token_ids[0] for word in words]
    answer, pieces = play(intake, token_ids, [1] * 8, stop=["END"])
    assert [piece.text for piece in pieces] == ["The", " ", "", "ENV", " ", "", ""]
    assert (answer.finish_reason, answer.stop_reason, answer.token_ids) == ("stop", "END", token_ids[:7])


def texts(most):
    return st.text("ab é🙂", min_size=1, max_size=most)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(
    words=st.lists(texts(4), min_size=1, max_size=8),
    stops=st.lists(texts(3), max_size=3),
    sizes=st.lists(st.integers(1, 5), min_size=1, max_size=5),
    keep=st.booleans(),
)
def test_an_answer_does_not_depend_on_how_updates_were_grouped(intake, words, stops, sizes, keep):
    token_ids = [token_id for word in words for token_id in intake.prompt(word).token_ids]
    params = {"stop": stops, "include_stop_str_in_output": keep}
    streamed, pieces = play(intake, token_ids, sizes * len(token_ids), **params)
    whole, [piece] = play(intake, token_ids, [len(token_ids)], **params)
    assert joined(pieces) == joined([piece])
    assert (streamed.finish_reason, streamed.stop_reason) == (whole.finish_reason, whole.stop_reason)

    # The slow way: decode every prefix afresh.
    for count in range(1, len(token_ids) + 1):
        text = b"".join(map(intake.tokenizer.token_bytes, token_ids[:count])).decode(errors="ignore")
        if found := sorted((text.index(stop), len(stop)) for stop in stops if stop in text):
            text = text[: found[0][0] + keep * found[0][1]]
            break
    assert (piece.text, list(piece.token_ids), len(piece.logprobs)) == (text, token_ids[:count], count)
    assert whole.finish_reason == ("stop" if found else "length")


def test_a_stop_token_is_among_the_ids_and_not_in_the_text(intake):
    token_ids = intake.prompt("one two").token_ids
    answer, pieces = play(intake, token_ids, [2], "stop", stop_token_ids=token_ids[1:])
    assert (pieces[0].text, answer.token_ids, answer.stop_reason) == ("one", token_ids, token_ids[1])


def test_a_character_that_is_cut_short_ends_the_text_as_a_replacement(intake):
    token_ids = intake.prompt("a🙂").token_ids[:-1]
    _, pieces = play(intake, token_ids, [1] * len(token_ids))
    assert joined(pieces)[0] == "a\N{REPLACEMENT CHARACTER}"


def test_choices_share_a_seed_and_differ_in_their_index():
    samplings = Resolver(SamplingParams(n=3), INFO).for_prompt(4)
    assert [sampling.choice for sampling in samplings] == [0, 1, 2]
    assert len({sampling.seed for sampling in samplings}) == 1


def test_a_given_seed_goes_to_each_prompt_and_a_missing_one_is_drawn_for_each(intake):
    def seeds(seed):
        random.seed(0)
        opened = intake.open([intake.prompt([5])] * 2, [SamplingParams(seed=seed)] * 2, INFO)
        return [answer.request.sampling.seed for [answer] in opened]

    assert seeds(0) == [0, 0]
    assert len({*seeds(None), *seeds(None)}) == 4


@pytest.mark.parametrize("max_tokens", [0, 10, None])
@pytest.mark.parametrize(
    "ids", [[], [-1], [49152], [True], [5.0], [5] * 91, [5] * 100, [5] * 101, [0, 49151]]
)
def test_a_prompt_is_judged_alike_first_and_after_others_with_its_parameters(intake, ids, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, min_tokens=0 if max_tokens == 0 else 10, seed=1)

    def outcome(*prompts):
        try:
            return intake.open(prompts, [params] * len(prompts), INFO)[-1][0].request.sampling
        except RequestError as refusal:
            return str(refusal).removeprefix("The prompt at index 1: ")

    assert outcome(Prompt([5]), Prompt(ids)) == outcome(Prompt(ids))


def test_defaults_are_resolved():
    [plain] = Resolver(SamplingParams(max_tokens=None, top_k=-1, stop_token_ids=[9]), INFO).for_prompt(30)
    assert (plain.max_tokens, plain.top_k, plain.stop_token_ids) == (70, 0, (EOS, 9))
    [endless] = Resolver(SamplingParams(ignore_eos=True, stop_token_ids=[9]), INFO).for_prompt(30)
    assert endless.stop_token_ids == (9,)


@pytest.mark.parametrize(
    "bad",
    [{"n": 0}, {"seed": 1.5}, {"temperature": "1"}, {"stop": [""]}, {"min_tokens": 17}, {"top_k": -2}],
    ids=str,
)
def test_a_bad_parameter_is_named(intake, bad):
    with pytest.raises(RequestError) as refusal:
        intake.open([intake.prompt([5])], [SamplingParams(**bad)], INFO)
    assert [refusal.value.param] == list(bad)

"""Receipts of answers that several versions of the weights gave."""

import copy
from dataclasses import replace

import pytest

from samebits import SamplingParams
from samebits.cluster.text.tokenizer import Prompt
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.receipt_files import replay, with_another_token, with_sampling
from tests.support.versions import checkpoint, later_tensors, tiny_llm

ASKED = {"seed": 1, "max_tokens": 12, "min_tokens": 7, "logprobs": 1, "prompt_logprobs": 1, "n": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tiny_checkpoint(DENSE), checkpoint(DENSE, tmp_path_factory.mktemp("later"), later_tensors(DENSE))


@pytest.fixture(scope="module")
def receipts(folders):
    """Choice 0 has the weights 0, 1 and 0 again. Choice 1 starts after the first update."""
    params = SamplingParams(**ASKED, frequency_penalty=1, ignore_eos=True, return_receipt=True)
    with tiny_llm(folders[0]) as llm:
        engine = llm._host._engine
        [answers] = llm._intake.open([Prompt([5, 6, 7])], [params], llm.info)
        for answer in answers:
            answer.fingerprint = llm.info.fingerprint
        for folder, lengths in ((0, (3, 0)), (1, (8, 12)), (0, (12, 12))):
            fingerprint = llm.update_weights(folders[folder])
            for answer, length in zip(answers, lengths, strict=True):
                if answer.finish_reason is None:
                    answer.go_on_with(fingerprint)
                    engine.add(replace(answer.request, answered=tuple(answer.token_ids)))
                while len(answer.token_ids) < length:
                    for update in engine.step():
                        answer.absorb(update)
                engine.abort(answer.request.id)
    return [answer.receipt() for answer in answers]


def test_each_span_is_checked_under_its_own_weights(folders, receipts):
    bounds = [[(span["start"], span["end"]) for span in each["weight_spans"]] for each in receipts]
    assert bounds == [[(0, 3), (3, 8), (8, 12)], [(0, 0), (0, 12)]]
    moved, rehashed, unscored = map(copy.deepcopy, (receipts[0], *receipts))
    moved["weight_spans"][0]["end"] = moved["weight_spans"][1]["start"] = 4
    rehashed["weight_spans"][1]["logprobs_sha256"] = unscored["weight_spans"][0]["logprobs_sha256"] = "0" * 64
    stopped = with_sampling(receipts[0], min_tokens=0, stop_token_ids=receipts[0]["token_ids"][7:8])
    faults = {
        "Token 6 of 12 differs": with_another_token(receipts[0], 5),
        "Token 12 of 12 differs": with_another_token(receipts[0], 11),
        "differ": moved,
        f"logprobs differ under {rehashed['weight_spans'][1]['fingerprint']}": rehashed,
        f"logprobs differ under {unscored['weight_spans'][0]['fingerprint']}": unscored,
        "Token 9 of 12 differs: the model's answer has ended": stopped,
        "Token 13 is missing": with_sampling(receipts[0], max_tokens=13),
    }
    status, [*lines, summary], _ = replay(
        folders[1], [*receipts, *faults.values()], "--weights", str(folders[0])
    )
    assert (status, summary) == (1, f"2 matched, {len(faults)} differed, 0 unchecked.")
    assert [message in line for message, line in zip(faults, lines, strict=True)] == [True] * len(faults)


def test_without_a_version_the_other_spans_are_still_checked(folders, receipts):
    status, lines, _ = replay(folders[0], [receipts[0], with_another_token(receipts[0], 1)])
    assert "for tokens 4 to 8" in lines[0] and "--weights" in lines[0]
    assert (status, lines[-1]) == (1, "0 matched, 1 differed, 1 unchecked.")

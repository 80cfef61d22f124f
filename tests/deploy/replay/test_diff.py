"""`samebits diff`."""

import copy
import json

import pytest

from tests.support.receipt_files import diff, with_another_token, with_sampling


def receipts_of(batch):
    return [each["receipt"] for line in batch.answers for each in line["response"]["body"]["choices"]]


def without_receipts(batch):
    lines = copy.deepcopy(batch.answers)
    for line in lines:
        for choice in line["response"]["body"]["choices"]:
            del choice["receipt"]
    return lines


def test_two_runs_agree_in_any_order_and_with_their_receipts(batch, run_batch):
    equal = 0, ["12 equal, 0 different, 0 unknown."]
    again = run_batch(max_num_seqs=2, block_size=4)
    assert diff(batch.answers, again.answers[::-1]) == (*equal, "")
    assert diff(receipts_of(batch), again.answers)[:2] == equal
    status, lines, errors = diff(batch.answers, without_receipts(again))
    assert (status, lines) == equal and "Not checked in 4 answers: the logprobs" in errors


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"load_format": "dummy"}, "The weights: A has 'fp_"),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, "The configuration: the models' config.json differ."),
        pytest.param(
            {"logprobs_mode": "processed_logprobs"},
            "The configuration: A has --logprobs-mode raw_logprobs",
            marks=pytest.mark.slow,
        ),
        (
            {"chat_template": "> {{ messages[0].content }}"},
            "The chat template: `prompt_token_ids[0]` differs",
        ),
        ({"changes": {"messages": [{"role": "user", "content": "Ho"}]}}, "The prompt: `prompt_token_ids[1]`"),
        ({"changes": {"top_k": 1}}, "A parameter: `top_k` differs: A has 0, and B has 1. Token "),
        ({"changes": {"seed": 5}}, "The seed: A has "),
        ({"changes": {"top_k": 1}, "receipts": False}, "The request: its hash differs. `message.content`"),
        ({"seed": 5, "receipts": False}, "The configuration: `settings.seed` differs"),
    ],
)
def test_it_names_the_first_cause(batch, run_batch, given, cause):
    status, [said, summary], _ = diff(batch.answers[2:3], run_batch(["chat"], **given).answers)
    assert said.startswith(f"A, line 1 ('chat'), and B, line 1: different. {cause}")
    assert (status, summary) == (1, "0 equal, 1 different, 0 unknown.")


def test_without_a_cause_it_names_the_first_token_or_logprob(batch):
    receipt, line = receipts_of(batch)[1], copy.deepcopy(batch.answers[0])
    line["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"][4] += 1e-9
    old = {name: value for name, value in receipt.items() if name != "samebits_source"}
    token, [span] = receipt["token_ids"][2], receipt["weight_spans"]
    pairs = {
        f"Token 3 differs: A has id {token}, and B has id {token ^ 1}.": (
            receipt,
            with_another_token(receipt, 2),
        ),
        "The tokens are the same, but the hash": (
            receipt,
            receipt | {"weight_spans": [span | {"logprobs_sha256": "0" * 64}]},
        ),
        "`logprobs.token_logprobs[4]` differs": (batch.answers[0], line),
        "The weights or the configuration": (
            old,
            with_another_token(old, 0) | {"weight_spans": [span | {"fingerprint": "fp_" + "0" * 32}]},
        ),
    }
    for start, (first, second) in pairs.items():
        status, [said, _], _ = diff([first], [second])
        assert status == 1 and f": different. {start}" in said
    assert diff([receipt], [with_sampling(receipt, seed=1)]).status == 0  # the answer is what counts


def test_a_missing_answer_differs_and_an_unreadable_one_is_unknown(batch):
    a, b, c = batch.answers[:3]
    assert diff([a, b], [c, a])[:2] == (
        1,
        [
            "A, line 2 ('seeded'): different. B has no such answer.",
            "B, line 1 ('chat'): different. A has no such answer.",
            "1 equal, 2 different, 0 unknown.",
        ],
    )
    torn = f"{json.dumps(a)}\n{json.dumps(b)[:-5]}".encode()
    failed = {"custom_id": "seeded", "response": None, "error": {"message": "No."}}
    receipts = receipts_of(batch)[:3]
    for first, second, message in [
        ([a, b], torn, "unless it is on line 2"),
        ([a, b], [a, failed], "In B: It holds an error"),
        ([a, b], [a, b, b], "An earlier line has the `custom_id` 'seeded'"),
        (receipts, [{"hello": 1}, receipts[2]], "may not be a pair"),
        (receipts[1:2], without_receipts(batch)[1:2], "neither token ids nor text"),
    ]:
        status, lines, _ = diff(first, second)
        assert status == 2 and message in "".join(lines)


def test_a_file_that_cannot_be_read_exits_with_2(batch, tmp_path):
    for other, message in [
        (tmp_path / "none", "Cannot read"),
        (b"", "holds no answer"),
        ([[1]], "JSON array"),
    ]:
        status, lines, errors = diff(batch.answers, other)
        assert (status, lines) == (2, []) and message in errors

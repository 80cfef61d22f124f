"""A receipt's JSON, without a model."""

import hashlib
import json
import math
from dataclasses import MISSING, fields, replace

import pytest

from samebits.cluster.receipts import serialization
from samebits.cluster.receipts.receipt import Receipt, Span, logprobs_sha256
from samebits.cluster.receipts.source import Source
from samebits.workers.messages import Sampling, TokenLogprobs
from tests.support.receipt_files import replay, with_sampling
from tests.support.server import REPOSITORY

SAMPLING = Sampling(
    max_tokens=9,
    temperature=0.1,
    top_k=3,
    top_p=1 / 3,
    min_p=1e-9,
    seed=2**63 - 1,
    choice=2,
    stop_token_ids=(2, 5),
    logprobs=4,
    prompt_logprobs=0,
    presence_penalty=-1.0,
    frequency_penalty=0.5,
    repetition_penalty=1.1,
    logit_bias=((7, -100.0), (8, 0.3)),
    min_tokens=1,
    grammar='start: "é"\n',
)
SPAN = Span(start=0, end=2, fingerprint="fp_" + "0" * 32, logprobs_sha256="f" * 64)
RECEIPT = Receipt(
    arithmetic=1,
    prompt_token_ids=[1, 6],
    sampling=SAMPLING,
    logprobs_mode="processed_logprobs",
    llguidance="1.9.1",
    stop_strings=("\n", "é"),
    silent_token_ids=(1,),
    token_ids=(1, 3),
    weight_spans=(SPAN,),
)
WRITTEN = serialization.write(RECEIPT)
RESTRICTED = replace(SAMPLING, allowed_token_ids=(1, 3), bad_words_token_ids=((3, 3), (4,)))
KEPT = replace(
    RECEIPT,
    sampling=RESTRICTED,
    source=Source(commit="a" * 40, tokenizer_sha256="b" * 64, tool_call_parser="hermes"),
    weight_spans=(replace(SPAN, end=1), replace(SPAN, start=1, fingerprint="fp_" + "1" * 32)),
)
LATEST = serialization.write(KEPT)
NO_MODEL = "/no/such/model"  # what is wrong with a file is found before the model is looked for


def test_a_receipt_holds_every_field_of_sampling():
    """If this fails, add the field in a new format. Format 1 must read on, as if it were at its default."""
    assert LATEST["sampling"].keys() == {field.name for field in fields(Sampling)}
    names = {field.name for field in fields(Receipt)} - {"source"}
    assert LATEST.keys() == {serialization.FORMAT_KEY, serialization.SOURCE_KEY, *names}
    for field in fields(Sampling):
        assert field.default is MISSING or getattr(KEPT.sampling, field.name) != field.default
    assert serialization.read(json.loads(json.dumps(LATEST))) == KEPT
    assert serialization.read(json.loads(json.dumps(WRITTEN))) == RECEIPT
    assert (WRITTEN["samebits_receipt"], LATEST["samebits_receipt"]) == (1, 2)


def test_a_released_receipt_is_written_again_byte_for_byte():
    lines = (REPOSITORY / "tests/e2e/released/data/receipts.jsonl").read_text().splitlines()
    for found in map(json.loads, lines):
        assert json.dumps(serialization.write(serialization.read(found))) == json.dumps(found)
    assert len(lines) == 3


def with_spans(*bounds):
    spans = [LATEST["weight_spans"][0] | {"start": start, "end": end} for start, end in bounds]
    return LATEST | {"weight_spans": spans}


@pytest.mark.parametrize("seed", [0, 2**53 - 1, 2**53, 2**53 + 1, -(2**53) - 1, 2**63 - 1, -(2**63)])
def test_it_survives_a_tool_that_holds_numbers_as_doubles(seed):
    receipt = replace(RECEIPT, sampling=replace(SAMPLING, seed=seed))
    text = json.dumps(serialization.write(receipt) | {"source": "mine"}, sort_keys=True)
    for numbers in ({"parse_int": float}, {"parse_float": lambda word: json.loads(word.removesuffix(".0"))}):
        assert repr(serialization.read(json.loads(text, **numbers))) == repr(receipt)


def test_the_digest_is_that_of_the_documented_bytes():
    prompt, answer = [TokenLogprobs(-1.0, [], [])], [TokenLogprobs(-0.0, [258, 3], [-0.0, -math.inf])]
    documented = bytes.fromhex("000080bf 00000080 02010000 00000080 03000000 000080ff")
    assert logprobs_sha256(prompt, answer) == hashlib.sha256(documented).hexdigest()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (WRITTEN | {"samebits_receipt": 3, "sampling": 0}, "Unknown version: it is in format 3"),
        (LATEST | {"weight_spans": [{"start": 0}]}, "damaged: it has no `weight_spans.end`"),
        *(
            (with_spans(*bounds), "damaged: `weight_spans` must cover")
            for bounds in ([], [(0, 1)], [(1, 2)], [(0, 2), (1, 2)], [(0, 2), (2, 2)], [(0, -1), (-1, 2)])
        ),
        (WRITTEN | {"arithmetic": 2}, "Unknown version: it needs arithmetic 2"),
        (WRITTEN | {"samebits_source": {"commit": 1}}, "damaged: `samebits_source.commit` must be"),
        ({"hello": 1}, "damaged: it has no `samebits_receipt`"),
        (WRITTEN | {"token_ids": [1, "2"]}, "`token_ids` must be a list in which each item is a whole"),
        (WRITTEN | {"token_ids": [True]}, "damaged: `token_ids` must be"),
        (WRITTEN | {"logprobs_sha256": "ff"}, "damaged: `logprobs_sha256` must be 64 hex digits"),
        (WRITTEN | {"sampling": {}}, "damaged: it has no `sampling.seed`"),
        (with_sampling(WRITTEN, seed=2.0**60), "damaged: `sampling.seed` must be"),
        (with_sampling(WRITTEN, top_p=10**400), "damaged: `sampling.top_p` must be"),
        (with_sampling(WRITTEN, typical_p=0.5), "damaged: format 1 has no 'typical_p'"),
        (with_sampling(WRITTEN, allowed_token_ids=[1]), "damaged: format 1 has no 'allowed_token_ids'"),
        ({"choices": [{"text": "Hi"}]}, "has no receipt. Ask with `return_receipt`"),
        ({"response": None, "error": {"message": "No."}}, "It holds an error"),
        (json.dumps(WRITTEN).encode()[:-9], "The file is damaged. It is not JSON"),
    ],
)
def test_each_fault_of_a_line_has_its_message(line, message):
    status, [said, summary], _ = replay(NO_MODEL, line if isinstance(line, bytes) else [line])
    assert said.startswith("line 1: cannot check. ") and message in said
    assert (status, summary) == (2, "0 matched, 0 differed, 1 unchecked.")


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (b"\n", [], "holds no receipt"),
        (json.dumps(WRITTEN, indent=2).encode(), [], "is pretty-printed JSON"),
        ([[WRITTEN]], [], "is a JSON array"),
        ([WRITTEN], [], NO_MODEL),
        ([LATEST], ["--weights", "/no/such/weights"], "/no/such/weights is not a folder"),
        ([WRITTEN], ["--no-invariant"], "Replay needs invariance"),
    ],
)
def test_what_stops_a_whole_run_exits_with_2(content, flags, message):
    status, lines, errors = replay(NO_MODEL, content, *flags)
    assert (status, lines) == (2, []) and message in errors

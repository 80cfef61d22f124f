"""What a real model cannot be made to do on demand."""

import asyncio
import json
import math

import pytest

pytest.importorskip("fastapi")

from msgspec.msgpack import decode, encode

from samebits.cluster.http.bodies import CompletionBody, StreamOptions
from samebits.cluster.http.choices import CompletionChoices
from samebits.cluster.http.replies import Reply
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.handle import AnswerError, RequestHandle
from samebits.cluster.requests.intake import Intake
from samebits.cluster.text.tokenizer import Prompt
from samebits.workers.messages import Request, Sampling, TokenLogprobs, Update


def reply_to(update):
    body = CompletionBody(prompt=[1], logprobs=2)
    answer = Answer(
        Request(0, [1], Sampling(max_tokens=1)), Prompt([1]), body.sampling_params(Intake(None)), None
    )
    handle = RequestHandle([answer], rank=0)
    handle.absorb(0, decode(encode(update), type=Update))
    return Reply(handle, CompletionChoices(body, None), "model", None)


def test_minus_infinity_is_valid_json_and_other_logprobs_are_exact():
    smallest = -(2.0**-149)
    entry = TokenLogprobs(smallest, [7, 8], [smallest, -math.inf])
    body = asyncio.run(reply_to(Update(0, [7], [entry], finish_reason="length")).whole())
    logprobs = json.loads(body, parse_constant=pytest.fail)["choices"][0]["logprobs"]
    assert logprobs["top_logprobs"] == [{"token_id:7": smallest, "token_id:8": -9999.0}]


def test_a_request_that_fails_in_the_engine_is_an_error_streamed_or_not():
    failure = Update(0, finish_reason="error", error="The logits are not finite.")
    with pytest.raises(AnswerError, match="not finite"):
        asyncio.run(reply_to(failure).whole())

    error, done, _ = asyncio.run(reply_to(failure).stream(pytest.fail, StreamOptions())).split(b"\n\n")
    assert json.loads(error.removeprefix(b"data: "))["error"]["message"] == failure.error
    assert done == b"data: [DONE]"

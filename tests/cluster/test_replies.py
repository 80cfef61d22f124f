"""What a real model cannot be made to do on demand."""

import asyncio
import json
import math

import pytest

pytest.importorskip("fastapi")

from msgspec.msgpack import encode

from samebits.cluster.http.bodies import CompletionBody
from samebits.cluster.http.choices import CompletionChoices
from samebits.cluster.http.replies import Reply
from samebits.cluster.text.answer import Answer
from samebits.cluster.text.tokenizer import Prompt
from samebits.cluster.ticket import AnswerError, Ticket
from samebits.cluster.wire import Step, decode_report
from samebits.workers.messages import Request, Sampling, TokenLogprobs, Update


def reply_to(update):
    body = CompletionBody(prompt=[1], logprobs=2)
    answer = Answer(Request(0, [1], Sampling(max_tokens=1)), Prompt([1]), body.sampling_params(), None)
    ticket = Ticket([answer], rank=0)
    ticket.absorb(0, decode_report(encode(Step([update]))).updates[0])
    return Reply(ticket, CompletionChoices(body, None), "model", None)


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

    async def events():
        return [event async for event in reply_to(failure).events(include_usage=True)]

    error, done = asyncio.run(events())
    assert json.loads(error.removeprefix(b"data: "))["error"]["message"] == failure.error
    assert done == b"data: [DONE]\n\n"

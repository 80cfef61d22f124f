"""A recomputed answer, written by the server's own code."""

import json
from typing import NamedTuple

from samebits.cluster.http.bodies import Body, ChatBody, CompletionBody
from samebits.cluster.http.choices import ChatChoices, Choices, CompletionChoices
from samebits.cluster.http.chunks import fragments
from samebits.cluster.http.token_api import TokenChoices, TokensBody
from samebits.cluster.receipts.receipt import Receipt
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.params import SamplingParams
from samebits.cluster.text.tokenizer import Prompt, Tokenizer
from samebits.deploy.batch.json_lines import Json
from samebits.workers.messages import Request, Update


class Asked(NamedTuple):
    """What a request says about how one of its answers is written."""

    body: Body
    params: SamplingParams
    prompt: Prompt


def render(asked: Asked, receipt: Receipt, update: Update, tokenizer: Tokenizer | None) -> tuple[Json, Json]:
    """The choice, and the fields that the first choice adds to the top of a response."""
    request = Request(0, receipt.prompt_token_ids, receipt.sampling)
    answer = Answer(request, asked.prompt, asked.params, tokenizer)
    answer.absorb(update)
    choices = _choices(asked.body, tokenizer)
    choice, header = (
        json.loads(b"".join(fragments(each)))
        for each in (choices.choice(0, answer, answer.take()), choices.header([answer]))
    )
    del choice["index"]
    return choice, header


def _choices(body: Body, tokenizer: Tokenizer | None) -> Choices:
    if isinstance(body, TokensBody):
        return TokenChoices(body, tokenizer, "")
    if isinstance(body, ChatBody):
        return ChatChoices(body, tokenizer)
    assert isinstance(body, CompletionBody)
    return CompletionChoices(body, tokenizer)

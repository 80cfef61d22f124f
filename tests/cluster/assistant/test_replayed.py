"""Replay reads each family's turn as the server did, without the request's tools."""

import copy

import pytest

from samebits import SamplingParams
from samebits.cluster.http.bodies import ChatBody
from samebits.cluster.receipts.receipt import Receipt
from samebits.cluster.receipts.source import Source
from samebits.cluster.text.tokenizer import Prompt, Tokenizer
from samebits.deploy.replay.choices import closest_difference
from samebits.deploy.replay.possible_requests import possible_requests
from samebits.deploy.replay.rendering import Asked, render
from samebits.workers.messages import Sampling, Update


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory, byte_tokenizer, marker_tokens):
    folder = tmp_path_factory.mktemp("tokenizer")
    byte_tokenizer(marker_tokens).save(str(folder / "tokenizer.json"))
    return Tokenizer(folder)


def test_a_turn_passes_and_an_edited_call_does_not(tokenizer, sample):
    prompt, tokens = (tokenizer.encode(text).token_ids for text in ("Hi" + sample.prompt, sample.text))
    receipt = Receipt(
        arithmetic=1,
        logprobs_mode="raw_logprobs",
        llguidance=None,
        prompt_token_ids=prompt,
        sampling=Sampling(max_tokens=999, stop_token_ids=(2,)),
        stop_strings=(),
    )
    parsers = Source(reasoning_parser=sample.reasoning_parser, tool_call_parser=sample.parser)
    asked = Asked(ChatBody(messages=[]), SamplingParams(), Prompt(prompt, turn=sample.turn()))

    def difference(choice, update):
        requests = possible_requests(choice, {}, receipt, update, tokenizer, parsers, (2,))
        return closest_difference(choice, {}, requests, receipt, update, tokenizer)

    for end in range(0, len(tokens), 13):
        cut = Update(0, tokens[:end], finish_reason="length")
        assert difference(render(asked, receipt, cut, tokenizer)[0], cut) is None, end
    whole = Update(0, [*tokens, 2], finish_reason="stop")
    choice, _ = render(asked, receipt, whole, tokenizer)
    edited = copy.deepcopy(choice)
    edited["message"]["tool_calls"][0]["function"]["arguments"] = "{}"
    assert difference(choice, whole) is None and difference(edited, whole).path[0] == "message"

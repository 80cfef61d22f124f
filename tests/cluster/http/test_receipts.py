"""Receipts over HTTP."""

import pytest

from tests.support.receipt_files import replay
from tests.support.streams import events

ROUTES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_choice_has_its_receipt_streamed_or_not_and_is_otherwise_the_same(live, route):
    plain = ROUTES[route] | {"seed": 2**63 - 1, "n": 2, "max_tokens": 5, "return_token_ids": True}
    asked = plain | {"return_receipt": True}
    whole = live.http.post(route, json=asked).json()
    receipts = [choice.pop("receipt") for choice in whole["choices"]]
    assert whole["choices"] == live.http.post(route, json=plain).json()["choices"]
    for receipt, choice in zip(receipts, whole["choices"], strict=True):
        assert receipt["token_ids"] == choice["token_ids"]
        assert receipt["fingerprint"] == whole["system_fingerprint"]

    chunks = events(live.http.post(route, json=asked | {"stream": True}))
    pieces = [piece for chunk in chunks for piece in chunk["choices"]]
    assert all(("receipt" in piece) == bool(piece["finish_reason"]) for piece in pieces)
    assert {each["index"]: each["receipt"] for each in pieces if "receipt" in each} == dict(
        enumerate(receipts)
    )


def test_saved_responses_replay(live, folder):
    tools = [{"type": "function", "function": {"name": "time", "strict": True}}]
    extras = {"echo": True, "logprobs": 1, "stop": "e"}, {"tools": tools, "tool_choice": "required"}
    responses = [
        live.http.post(route, json=body | extra | {"max_tokens": 12, "n": 2, "return_receipt": True})
        for (route, body), extra in zip(ROUTES.items(), extras, strict=True)
    ]
    result = replay(folder, b"\n".join(each.content for each in responses), "--load-format", "dummy")
    assert result[:2] == (0, ["4 matched, 0 differed, 0 unchecked."])

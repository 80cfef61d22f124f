"""/inference/v1/generate, against /v1/completions on the same server."""

import json

import pytest

from tests.support.answers import choice_bits, fp32_bits

ROUTE = "/inference/v1/generate"
PROMPT = [504, 6403, 1980]
PARAMS = {"seed": 3, "n": 2, "max_tokens": 40, "logprobs": 2, "top_k": -1, "ignore_eos": True}


def generate(live, params=PARAMS, **more):
    response = live.http.post(ROUTE, json={"token_ids": PROMPT, "sampling_params": params} | more)
    assert response.status_code == 200, response.text
    return response


def bits(choice):
    content = choice["logprobs"]["content"]
    assert [entry["token_id"] for entry in content] == choice["token_ids"]
    assert all(entry["top_logprobs"][0]["token_id"] == entry["token_id"] for entry in content)
    best = [sorted(fp32_bits(each["logprob"]) for each in entry["top_logprobs"]) for entry in content]
    return choice["token_ids"], [fp32_bits(entry["logprob"]) for entry in content], best


def test_it_gives_the_bits_of_a_completion(live):
    more = {"return_token_ids": True, "return_receipt": True}
    expected = live.complete(prompt=PROMPT, prompt_logprobs=1, **PARAMS, **more)["choices"]
    params = PARAMS | {"prompt_logprobs": 1, "output_kind": 2, "routed_experts_prompt_start": 3}
    reply = generate(live, params, request_id="mine", features=None, model="tiny", **more).json()
    assert list(map(bits, reply["choices"])) == list(map(choice_bits, expected))
    assert [each["receipt"] for each in reply["choices"]] == [each["receipt"] for each in expected]
    assert (reply["request_id"], reply["prompt_token_ids"]) == ("mine", PROMPT)
    assert reply["prompt_logprobs"] == expected[0]["prompt_logprobs"]
    own = [next(iter(table.items())) for table in reply["prompt_logprobs"][1:]]
    assert [(int(token), entry["rank"] > 1) for token, entry in own] == [(6403, True), (1980, True)]
    assert bits(generate(live, PARAMS | {"seed": 4}).json()["choices"][0]) != choice_bits(expected[0])


def test_a_stream_joins_to_the_whole(live):
    *events, done = generate(live, stream=True, request_id="mine").text.strip().split("\n\n")
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    assert done == "data: [DONE]" and {chunk["request_id"] for chunk in chunks} == {"mine"}
    for whole in generate(live).json()["choices"]:
        pieces = [
            bits(each["choices"][0]) for each in chunks if each["choices"][0]["index"] == whole["index"]
        ]
        assert tuple(
            [item for piece in column for item in piece] for column in zip(*pieces, strict=True)
        ) == bits(whole)


def test_a_stop_string_ends_it(live):
    params = PARAMS | {"n": 1, "stop": "e"}
    [expected] = live.complete(prompt=PROMPT, return_token_ids=True, **params)["choices"]
    [choice] = generate(live, params).json()["choices"]
    assert (choice["token_ids"], choice["stop_reason"]) == (expected["token_ids"], "e")


@pytest.mark.parametrize(
    ("changes", "status", "param"),
    [
        ({"token_ids": []}, 400, "token_ids"),
        ({"token_ids": [10**6]}, 400, "token_ids"),
        ({"sampling_params": None}, 400, "sampling_params"),
        ({"sampling_params": {"top_p": "high"}}, 400, "top_p"),
        ({"sampling_params": {"logprobs": 21}}, 400, "logprobs"),
        ({"sampling_params": {"typical_p": 0.5}}, 400, "typical_p"),
        ({"temperature": 0}, 400, "temperature"),
        ({"features": {"mm_hashes": {}}}, 400, "features"),
        ({"output_mode": "text"}, 400, "output_mode"),
        ({"model": "other"}, 404, "model"),
    ],
)
def test_a_refusal_names_its_field(live, changes, status, param):
    response = live.http.post(ROUTE, json={"token_ids": PROMPT, "sampling_params": PARAMS} | changes)
    assert (response.status_code, response.json()["error"]["param"]) == (status, param)

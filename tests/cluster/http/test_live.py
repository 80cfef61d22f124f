"""The fields that clients send, against a real server."""

import json
import math
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest

from samebits import LLM, SamplingParams, StructuredOutputsParams
from tests.support.answers import choice_bits, output_bits
from tests.support.scripted_front import raw_post
from tests.support.server import Server, wait_for
from tests.support.streams import events

openai = pytest.importorskip("openai")

HELLO = [{"role": "user", "content": "Hello"}]
NO_THINKING = {"chat_template_kwargs": {"opening": "<think></think>"}}
WEATHER = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "Zürich"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER, "strict": True}},
    {"type": "function", "function": {"name": "time", "strict": True}},
]


@pytest.fixture(scope="module")
def client(live):
    with openai.OpenAI(base_url=f"{live.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


def token_id(live, text):
    [only] = live.http.post("/tokenize", json={"prompt": text}).json()["tokens"]
    return only


def ids(live, **body):
    asked = {"prompt": "Hi", "seed": 1, "max_tokens": 6, "return_token_ids": True} | body
    return live.complete(**asked)["choices"][0]["token_ids"]


def test_a_seeded_request_is_the_same_in_any_slot_and_another_seed_is_not(live):
    asked = {"max_tokens": 4, "logprobs": 0, "return_token_ids": True}
    [alone] = live.complete(prompt="Hi", seed=1, **asked)["choices"]
    crowd = live.complete(prompt=["Hi", "Oh", "Hi", "Ah", "Hi"], seed=1, **asked)["choices"]
    assert [choice_bits(choice) for choice in crowd[::2]] == [choice_bits(alone)] * 3
    assert live.complete(prompt="Hi", seed=2, **asked)["choices"][0]["token_ids"] != alone["token_ids"]
    assert [len(table) for table in alone["logprobs"]["top_logprobs"]] == [1] * 4


def test_top_k_keeps_to_the_best_tokens_that_are_not_masked_out(live):
    [scored] = live.complete(prompt=[5], max_tokens=1, logprobs=3, return_tokens_as_token_ids=True)["choices"]
    best = [(int(name[9:]), value) for name, value in scored["logprobs"]["top_logprobs"][0].items()][:3]
    asked = {"n": 200, "top_k": 2, "logit_bias": {best[0][0]: -100}, "return_token_ids": True, "seed": 0}
    counts = Counter(
        each["token_ids"][0] for each in live.complete(prompt=[5], max_tokens=1, **asked)["choices"]
    )
    weights = {token: math.exp(value) for token, value in best[1:]}
    assert counts.keys() == weights.keys()
    expected = {token: 200 * weight / sum(weights.values()) for token, weight in weights.items()}
    assert sum((counts[token] - each) ** 2 / each for token, each in expected.items()) < 10.83  # p = 0.001


def test_biases_penalties_and_the_ways_to_stop(live):
    liked = {"logit_bias": {"700": 3, "800": 2}, "temperature": 0}
    assert ids(live, **liked) == [700] * 6
    assert ids(live, **liked, presence_penalty=2)[:3] == [700, 800, 700]
    assert ids(live, **liked, frequency_penalty=2)[:2] == [700, 800]
    assert ids(live, temperature=0, repetition_penalty=0.001, prompt=list(range(700, 732))) != ids(
        live, temperature=0, prompt=list(range(700, 732))
    )
    assert ids(live, **liked, stop_token_ids=[700]) == [700]
    assert ids(live, **liked, stop_token_ids=[700], min_tokens=2) == [800, 800, 700]
    assert ids(live, logit_bias={"2": 100}) == [2]
    assert ids(live, logit_bias={"2": 100}, ignore_eos=True) == [2] * 6


def test_a_bad_token_id_is_a_400_and_harms_nobody(live):
    bad = [{"prompt": [each]} for each in (-1, 49168)] + [{"logit_bias": {each: 1}} for each in (-1, 49168)]
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(ids, live, max_tokens=40)
        for body in bad:
            response = live.http.post("/v1/completions", json={"prompt": "Hi"} | body)
            assert (response.status_code, [response.json()["error"]["param"]]) == (400, list(body))
    assert bystander.result() == ids(live, max_tokens=40)


def test_only_the_same_salt_shares_the_cache_and_the_bits_stay(live):
    def ask(salt):
        reply = live.complete(
            prompt=list(range(1000, 1100)),
            cache_salt=salt,
            seed=1,
            max_tokens=2,
            logprobs=1,
            return_token_ids=True,
        )
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0, choice_bits(reply["choices"][0])

    cached, bits = zip(*map(ask, ["a", "a", "b", None]), strict=True)
    assert (cached, bits) == ((False, True, False, False), bits[:1] * 4)


def test_prompt_logprobs_equal_those_of_echo(live):
    tokens = live.http.post("/tokenize", json={"messages": HELLO}).json()["tokens"]
    [echoed] = live.complete(prompt=tokens, echo=True, max_tokens=0, logprobs=1)["choices"]
    [choice] = live.complete(prompt=tokens, max_tokens=1, prompt_logprobs=1)["choices"]
    tables = choice["prompt_logprobs"]
    own = [table and table[str(token)]["logprob"] for token, table in zip(tokens, tables, strict=True)]
    assert (own, own[0]) == (echoed["logprobs"]["token_logprobs"], None)
    assert all(1 in [entry["rank"] for entry in table.values()] for table in tables[1:])
    chat = {"messages": HELLO, "max_tokens": 1, "prompt_logprobs": 1}
    assert live.http.post("/v1/chat/completions", json=chat).json()["prompt_logprobs"] == tables
    streamed = events(live.http.post("/v1/chat/completions", json=chat | {"stream": True}))
    assert streamed[0]["prompt_logprobs"] == tables


def test_scoring_8000_tokens_never_holds_all_their_logits(live):
    process = Path(f"/proc/{live.worker().pid}")

    def peak_bytes():
        return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) * 1024

    before = peak_bytes()
    [choice] = live.complete(prompt=list(range(8000)), echo=True, max_tokens=0, logprobs=1)["choices"]
    assert [value is None for value in choice["logprobs"]["token_logprobs"]] == [True] + [False] * 7999
    assert peak_bytes() - before < 8000 * 49168 * 4 / 4


def test_the_tokenizer_routes(live):
    text = "Café 🙂<|im_end|>"
    tokenized = live.http.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
    assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["tokens"]), 8192)
    assert tokenized["token_strs"][-1] == "<|im_end|>"
    assert live.http.post("/detokenize", json={"tokens": tokenized["tokens"]}).json() == {"prompt": text}
    assert live.http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"
    info = live.http.get("/tokenizer_info").json()
    assert (info["eos_token"], "opening" in info["chat_template"]) == ("<|im_end|>", True)


def test_a_load_generator_gets_usage_in_every_chunk(live):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"messages": HELLO, "max_completion_tokens": 5, "ignore_eos": True, "repetition_penalty": 1.0}
    body |= {"stream": True, "stream_options": options, "return_token_ids": True}
    *chunks, last = events(live.http.post("/v1/chat/completions", json=body))
    count = 0
    for chunk in chunks:
        count += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == count
    assert (count, last["choices"], last["usage"]) == (5, [], chunks[-1]["usage"])


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_blocks(live, stream):
    def held():
        use = re.search(r"^vllm:kv_cache_usage_perc\S* (.*)", live.http.get("/metrics").text, re.MULTILINE)
        return float(use[1])

    address = live.http.base_url.host, live.http.base_url.port
    body = {"prompt": "Hi", "n": 64, "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    with raw_post(address, "/v1/completions", body):
        wait_for(held, "blocks to be taken")
    wait_for(lambda: not held(), "them to be freed")
    assert re.search(
        r'request_success_total{finished_reason="abort".*} [1-9]', live.http.get("/metrics").text
    )


class WeightsReport(pydantic.BaseModel):
    guilty: bool
    reason: str = pydantic.Field(max_length=12)


def test_the_openai_package_parses_structured_output_after_reasoning(live, client):
    [choice] = client.chat.completions.parse(
        model="tiny",
        messages=HELLO,
        response_format=WeightsReport,
        seed=1,
        max_tokens=200,
        logit_bias={token_id(live, "</think>"): 8},
        extra_body={"chat_template_kwargs": {"opening": "<think>"}},
    ).choices
    assert isinstance(choice.message.parsed, WeightsReport)
    assert choice.message.reasoning


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"
    green: bool = True


class Branch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["branch"] = "branch"
    tip: "Leaf | Branch" = pydantic.Field(discriminator="kind")


def test_pydantics_tagged_union_gets_answers_that_validate(live):
    asked = {"prompt": "Hi", "n": 6, "seed": 1, "max_tokens": 200}
    choices = live.complete(**asked, structured_outputs={"json": Branch.model_json_schema()})["choices"]
    assert {Branch.model_validate_json(each["text"]).tip.kind for each in choices} == {"leaf", "branch"}


def test_a_choice_of_thousands_is_answered(live):
    labels = [f"label {number}" for number in range(2100)]
    [choice] = live.complete(prompt="Hi", seed=1, structured_outputs={"choice": labels})["choices"]
    assert (choice["text"] in labels, choice["finish_reason"]) == (True, "stop")


@pytest.mark.parametrize(
    "wish",
    [
        {"json": {"type": "object", "properties": {f"p{n}": {"type": "integer"} for n in range(520)}}},
        {"regex": r"(\w+\s?){1,500}\."},
    ],
    ids=["520 optional properties", "a regex of many states"],
)
def test_a_grammar_that_outgrows_llguidance_is_the_clients_fault(live, wish):
    body = {"prompt": "Hi", "seed": 1, "max_tokens": 200, "structured_outputs": wish}
    body["logit_bias"] = {token_id(live, "{"): 20}  # and not "{}", which would end it
    response = live.http.post("/v1/completions", json=body)
    assert (response.status_code, "Simplify" in response.text) == (400, True)


def test_choices_that_share_their_prompts_scores_each_get_them(live):
    asked = {"prompt": list(range(500, 600)), "seed": 1, "max_tokens": 2, "prompt_logprobs": 2}
    asked |= {"return_receipt": True, "n": 3}
    [alone] = live.complete(**asked | {"n": 1})["choices"]
    choices = live.complete(**asked)["choices"]
    assert (choices[0], len(alone["prompt_logprobs"])) == (alone, 100)
    assert [each["prompt_logprobs"] for each in choices] == [alone["prompt_logprobs"]] * 3
    assert [each["receipt"]["sampling"]["prompt_logprobs"] for each in choices] == [2] * 3


def test_a_constrained_answer_has_the_same_bits_in_a_crowd(live):
    asked = {"seed": 4, "max_tokens": 60, "logprobs": 2, "return_token_ids": True}
    [free] = live.complete(prompt="Hi", **asked)["choices"]
    asked["response_format"] = {"type": "json_schema", "json_schema": {"name": "w", "schema": WEATHER}}
    [alone] = live.complete(prompt="Hi", **asked)["choices"]
    jsonschema.validate(json.loads(alone["text"]), WEATHER)
    assert choice_bits(live.complete(prompt=["A", "B", "Hi"], **asked)["choices"][2]) == choice_bits(alone)
    assert not free["text"].startswith("{")


def test_llm_gives_the_servers_bits_for_the_same_parameters(live, folder):
    shared = {"seed": 4, "max_tokens": 60, "logprobs": 2, "min_tokens": 2, "logit_bias": {18: 2.5}}
    shared |= {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.5}
    served = live.complete(prompt="Hi", structured_outputs={"json": WEATHER}, return_token_ids=True, **shared)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=WEATHER), **shared)
    with LLM(folder, load_format="dummy") as llm:
        same, other = llm.generate(["Hi"] * 2, [params, replace(params, seed=5, logit_bias=None)])
    assert output_bits(same.outputs[0]) == choice_bits(served["choices"][0]) != output_bits(other.outputs[0])


@pytest.mark.parametrize(
    ("wish", "pattern"),
    [
        ({"regex": r"\d{3}/[é\n]"}, r"[0-9]{3}/[é\n]"),
        ({"choice": ['say "yes"', "nö\\"]}, r'say "yes"|nö\\'),
        ({"grammar": 'root ::= "a" [0-9] "b"'}, "a[0-9]b"),
        ({"grammar": 'start: "a" ("b" | "c")'}, "a[bc]"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
    ],
    ids=["regex", "choice", "gbnf", "lark", "json"],
)
def test_vllms_structured_outputs(live, wish, pattern):
    for choice in live.complete(prompt="Hi", n=3, seed=1, max_tokens=20, structured_outputs=wish)["choices"]:
        assert (bool(re.fullmatch(pattern, choice["text"])), choice["finish_reason"]) == (True, "stop")


def test_json_object(live):
    closing = {token_id(live, "}"): 30, token_id(live, "{"): 30}
    [choice] = live.complete(prompt="Hi", response_format={"type": "json_object"}, logit_bias=closing)[
        "choices"
    ]
    assert json.loads(choice["text"]) == {}


@pytest.mark.parametrize(
    "tool_choice",
    ["auto", "required", {"type": "function", "function": {"name": "weather"}}],
    ids=["auto", "required", "named"],
)
def test_the_openai_package_calls_tools_and_sends_their_results_back(live, client, tool_choice):
    asked = {"model": "tiny", "tools": TOOLS, "tool_choice": tool_choice, "seed": 2, "max_tokens": 200}
    asked |= {"logit_bias": {token_id(live, "<tool_call>"): 30, 2: 10}, "extra_body": NO_THINKING}
    [choice] = client.chat.completions.create(messages=HELLO, **asked).choices
    with client.chat.completions.stream(messages=HELLO, **asked) as stream:
        [streamed] = stream.get_final_completion().choices

    def calls(choice):
        return [(each.id, each.function.name, each.function.arguments) for each in choice.message.tool_calls]

    assert calls(choice) == calls(streamed)
    named = not isinstance(tool_choice, str)
    assert (choice.finish_reason, choice.message.content) == ("stop" if named else "tool_calls", None)
    [(call_id, name, arguments)] = calls(choice)
    assert name == "weather" or not named
    jsonschema.validate(json.loads(arguments), WEATHER if name == "weather" else {"const": {}})

    result = {"role": "tool", "tool_call_id": call_id, "content": "Sunny"}
    asked |= {"max_tokens": 1, "extra_body": {"return_token_ids": True}}
    reply = client.chat.completions.create(messages=[*HELLO, choice.message, result], **asked)
    prompt = live.http.post("/detokenize", json={"tokens": reply.prompt_token_ids}).json()["prompt"]
    assert json.dumps(json.loads(arguments), ensure_ascii=False) in prompt
    assert "tool\nSunny" in prompt


@pytest.mark.slow
def test_processed_logprobs_follow_truncation_and_minus_infinity_is_valid_json(folder):
    with Server(folder, "--load-format", "dummy", "--logprobs-mode", "processed_logprobs") as server:
        body = {"prompt": "Hi", "max_tokens": 1, "top_k": 2, "logprobs": 3}
        reply = json.loads(
            server.ready().http.post("/v1/completions", json=body).text, parse_constant=pytest.fail
        )
    first, second, third = reply["choices"][0]["logprobs"]["top_logprobs"][0].values()
    assert (round(math.exp(first) + math.exp(second), 5), third) == (1, -9999.0)

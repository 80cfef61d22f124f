"""What one client does must not hurt the others."""

import json
import logging
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import pytest
from prometheus_client.parser import text_string_to_metric_families

from samebits.cluster.http import generation, metrics
from samebits.cluster.requests import grammars
from samebits.workers.messages import Update
from tests.support.scripted_front import EOS, raw_post
from tests.support.server import wait_for
from tests.support.streams import events, joined, without_blanks

HELLO = [{"role": "user", "content": "Hello"}]
JSON = {"content-type": "application/json"}


@pytest.fixture(scope="module")
def shared(start_scripted):
    return start_scripted(max_body_bytes=2**24, max_open_answers=64)


@pytest.fixture
def scripted(shared):
    shared.script, shared.sizes, shared.requests, shared.aborted = [100, EOS], [1], [], []
    return shared


def nested(depth):
    schema = {}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


CHAIN = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(6000)} | {"6000": {}}
OVERLAPPING = {"oneOf": [{"type": "integer"}, {"type": "number"}]}
REFUSED = {
    "prompts": ({"prompt": [[1]] * 2049}, "2048"),
    "choices": ({"n": 1025}, "1024"),
    "answers": ({"n": 1024, "prompt": ["a"] * 5}, "4096"),
    "copies": ({"n": 1024, "prompt": [1] * 16385}, "16777216"),
    "characters": ({"prompt": "a" * (2**23 + 1)}, "8388608"),
    "many bad ids": ({"prompt": [0.5] * 10**5}, "malformed"),
    "stops": ({"stop": ["a"] * 257}, "256"),
    "a long stop": ({"stop": "a" * 1025}, "1024"),
    "stop ids": ({"stop_token_ids": [1] * 257}, "256"),
    "logprobs": ({"logprobs": 21}, "20"),
    "prompt logprobs": ({"prompt_logprobs": 21}, "20"),
    "biases": ({"logit_bias": dict.fromkeys(map(str, range(1025)), 1)}, "1024"),
    "a word as a token": ({"logit_bias": {"cat": 1}}, "integer"),
    "a huge bias": ({"logit_bias": {"1": 10**400}}, "too large"),
    "a bias that is no number": ({"logit_bias": {"1": float("nan")}}, "nan"),
    "half a character": ({"cache_salt": "\ud800"}, "printable"),
    "a large schema": (with_schema({"enum": list(map(str, range(50_000)))}), "262144"),
    "a deep schema": (with_schema(nested(64)), "64 levels"),
    "a schema that would crash llguidance": (with_schema({"$ref": "#/$defs/0", "$defs": CHAIN}), "too deep"),
    "an unknown keyword": (with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
    "an impossible schema": (
        with_schema({"type": "string", "minLength": 2, "maxLength": 1}),
        "Unsatisfiable",
    ),
    "an unclear choice": (with_schema(OVERLAPPING), "anyOf"),
    "a bad option of llguidance": (with_schema({"x-guidance": 1}), "cannot be enforced"),
    "a former name": ({"guided_regex": "a"}, "structured_outputs.regex"),
    "half a token": ({"max_tokens": 1.5}, "integer"),
    "a misplaced schema": ({"response_format": {"type": "json_object", "schema": {}}}, "nowhere else"),
    "an unread schema": (
        {"response_format": {"type": "text", "json_schema": {"schema": {}}}},
        "nowhere else",
    ),
    "no schema": ({"response_format": {"type": "json_schema"}}, "required"),
    "a bad regex": ({"structured_outputs": {"regex": "("}}, "regex"),
    "an endless rule": ({"structured_outputs": {"grammar": "start: start"}}, "no text matches"),
    "two wishes": ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, "one of"),
    "an unknown wish": ({"structured_outputs": {"structural_tag": "{}"}}, "structural_tag"),
    "beam search": ({"use_beam_search": True}, "not implemented"),
    "a suffix": ({"suffix": "a"}, "not implemented"),
    "many bad words": ({"bad_words": ["a"] * 257}, "256"),
    "an empty bad word": ({"bad_words": [""]}, "not empty"),
    "half a character as a bad word": ({"bad_words": ["\ud800"]}, "surrogate"),
    "an unknown allowed token": ({"allowed_token_ids": [10**6]}, "token ids are"),
    "half an allowed token": ({"allowed_token_ids": [67.0, 67.5]}, "valid integer"),
    "a switch for a token": ({"stop_token_ids": [67.0, True]}, "valid integer"),
    "a float beyond all tokens": ({"prompt": [1e300]}, "valid integer"),
    "nothing left to draw": ({"allowed_token_ids": [2], "min_tokens": 1}, "no token to draw"),
}


@pytest.mark.parametrize(("bad", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_the_parameter_and_the_cause(scripted, bad, cause):
    response = scripted.http.post("/v1/completions", content=json.dumps({"prompt": "Hi"} | bad), headers=JSON)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, next(iter(bad)))
    assert cause in error["message"]
    assert not scripted.requests


def test_requests_at_the_limits_pass(scripted):
    edge = {"stop": ["a" * 1024] * 256, "logit_bias": dict.fromkeys(map(str, range(1024)), 1), "logprobs": 20}
    for body in ({"prompt": "Hi"} | edge | with_schema(nested(63)), {"prompt": [[1]] * 2048, "n": 2}):
        assert scripted.http.post("/v1/completions", json=body).status_code == 200
    assert len(scripted.requests) == 1 + 4096


def test_what_vllm_takes_is_read_as_vllm_reads_it(scripted):
    def sent(route="/v1/completions", **body):
        response = scripted.http.post(route, json={"seed": 1} | body)
        assert response.status_code == 200, response.text
        return scripted.requests[-1].prompt, scripted.requests[-1].sampling

    plain = sent(prompt="Hi", max_tokens=40, top_k=5)
    assert sent(prompt="Hi", max_tokens=40.0, top_k=5.0, seed=1.0, vllm_xargs={}, bad_words=[]) == plain
    assert sent(prompt="Hi", max_completion_tokens=40, top_k=5) == plain
    ids = {"prompt": [67, 68], "stop_token_ids": [67], "allowed_token_ids": [67, 68]}
    floats = {name: list(map(float, listed)) for name, listed in ids.items()}
    assert sent(**floats) == sent(**floats | {"prompt": [[67, 68.0]]}) == sent(**ids)
    assert sent("/inference/v1/generate", token_ids=[67.0], sampling_params={}, seed=None)[0] == [67]
    dumped = {"regex": "a", "json": None, "structural_tag": None, "disable_any_whitespace": False}
    assert sent(prompt="Hi", structured_outputs=dumped) == sent(
        prompt="Hi", structured_outputs={"regex": "a"}
    )
    assert sent(prompt="Hi", **with_schema(OVERLAPPING | {"x-guidance": {"coerce_one_of": True}}))[1].grammar
    chat, parts = "/v1/chat/completions", ["a", {"type": "input_text", "text": "b"}]
    listed, whole = ([{"role": "user", "content": content}] for content in (parts, "a\nb"))
    assert sent(chat, messages=listed) == sent(chat, messages=whole)


def test_the_openai_package_does_not_repeat_a_request_that_failed_alone(scripted):
    scripted.script = None
    openai, url = pytest.importorskip("openai"), f"{scripted.http.base_url}/v1"
    with openai.OpenAI(base_url=url, api_key="none", timeout=30) as client, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(client.completions.create, model="scripted", prompt="Hi")
        [request] = wait_for(lambda: scripted.requests, "the request")
        scripted.script = [EOS]  # a second try would succeed
        failure = Update(request.id, finish_reason="error", error="It killed its replica.")
        scripted.loop.call_soon_threadsafe(scripted.say, [failure])
        with pytest.raises(openai.InternalServerError, match="killed"):
            asking.result()


def test_a_key_may_end_in_the_newline_of_its_file(start_scripted):
    http = start_scripted(api_key="secret\n").http
    replies = [http.get("/v1/models", headers={"authorization": f"Bearer {key}"}) for key in ("secret", "x")]
    assert [reply.status_code for reply in replies] == [200, 401]


def test_a_schemas_reference_is_never_fetched(scripted):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = {"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"}
        assert (
            scripted.http.post("/v1/completions", json={"prompt": "Hi"} | with_schema(schema)).status_code
            == 400
        )
        assert select.select([listener], [], [], 0)[0] == []


@pytest.mark.parametrize("tools", [[{"function": {"name": "a b"}}], [{"function": {"name": "a"}}] * 2, [{}]])
def test_bad_tools_are_refused(scripted, tools):
    response = scripted.http.post("/v1/chat/completions", json={"messages": HELLO, "tools": tools})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tools")


@pytest.mark.parametrize("choice", ["auto", "any", {"type": "function", "function": {"name": "other"}}])
def test_a_tool_choice_that_cannot_be_met_is_refused(scripted, choice):
    body = {"messages": HELLO, "tools": [{"function": {"name": "f"}}], "tool_choice": choice}
    response = scripted.http.post("/v1/chat/completions", json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "tool_choice")


def test_a_large_body_is_refused_unread_and_so_is_one_of_unstated_length(scripted):
    with raw_post(scripted.address, "/tokenize", {"prompt": ""}) as connection:
        assert b" 200 " in connection.recv(4096)
        connection.sendall(b"POST /tokenize HTTP/1.1\r\nhost: x\r\ncontent-length: 99999999999\r\n\r\n")
        wait_for(lambda: b" 413 " in connection.recv(4096), "the refusal")
    chunked = scripted.http.post("/v1/completions", content=iter([b" " * 2**20] * 17), headers=JSON)
    assert (chunked.status_code, "--max-body-bytes" in chunked.text) == (413, True)


def test_json_that_nests_without_end_is_a_400(scripted):
    assert scripted.http.post("/v1/completions", content="[" * 10**5, headers=JSON).status_code == 400


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_a_429_until_a_client_leaves(scripted, stream):
    scripted.script = None
    with raw_post(scripted.address, "/v1/completions", {"prompt": "Hi", "n": 64, "stream": stream}):
        wait_for(lambda: scripted.requests, "the request")
        refusal = scripted.http.post("/v1/completions", json={"prompt": "Hi"})
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert refusal.json()["error"]["type"] == "rate_limit_error"
        assert scripted.http.get("/health").status_code == 200
    wait_for(lambda: len(scripted.aborted) == 64, "the abort")
    scripted.script = [EOS]
    assert scripted.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200


@pytest.mark.parametrize("slow", ["tokenizer", "grammar", "template"])
def test_slow_preparation_stalls_nobody_else(scripted, monkeypatch, slow):
    intake = scripted.frontend.intake
    large, schema = "slow " * 60_000, with_schema({"title": "slow"})
    owner, name, count, route, body = {
        "tokenizer": (intake.tokenizer, "encode", 12, "/v1/completions", {"prompt": large}),
        "grammar": (grammars, "_trial", 12, "/v1/completions", {"prompt": "Hi"} | schema),
        "template": (
            intake.template,
            "render",
            4,
            "/v1/chat/completions",
            {"messages": HELLO, "user": "slow"},
        ),
    }[slow]
    original, entered, go_on = getattr(owner, name), threading.Event(), threading.Event()

    def held(first, *others, **keywords):
        if first != "Hi":
            entered.set()
            go_on.wait(120)
        return (
            "" if slow == "grammar" else original("Hi" if slow == "tokenizer" else first, *others, **keywords)
        )

    monkeypatch.setattr(owner, name, held)
    with ThreadPoolExecutor(count) as pool:
        stalled = [pool.submit(scripted.http.post, route, json=body) for _ in range(count)]
        try:
            wait_for(
                lambda: entered.is_set() and scripted.app.state.admission.inside == count, "the slow ones"
            )
            assert scripted.http.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200
            assert not any(each.done() for each in stalled)
        finally:
            go_on.set()
    assert [each.result().status_code for each in stalled] == [200] * count


def test_a_client_that_stops_reading_gets_few_large_events_and_loses_nothing(scripted):
    count = 40_000
    scripted.script, scripted.sizes = [100] * count, [1]
    body = {"prompt": "Hi", "max_tokens": count, "stream": True, "return_token_ids": True}
    with raw_post(scripted.address, "/v1/completions", body) as connection:
        wait_for(lambda: scripted.requests and not scripted.replica.load, "the whole answer to be made")
        response = HTTPResponse(connection)
        response.begin()
        received = response.read()
    lines = [line for line in received.split(b"\n") if line.startswith(b"data: {")]
    sizes = [len(json.loads(line[6:])["choices"][0]["token_ids"]) for line in lines]
    assert sum(sizes) == count
    assert max(sizes) > count / 2  # what the socket had no room for waited as tokens, and not as events


def test_a_client_that_never_reads_loses_its_place(scripted, monkeypatch):
    monkeypatch.setattr(generation, "READER_PATIENCE", 0.05)
    scripted.script = [100] * 20_000
    body = {"prompt": "Hi", "max_tokens": 20_000, "stream": True, "logprobs": 1}
    with raw_post(scripted.address, "/v1/completions", body):
        wait_for(
            lambda: scripted.requests and not scripted.app.state.admission.inside, "its place to be freed"
        )


def test_a_stream_with_many_logprobs_at_once_is_whole(scripted):
    scripted.script, scripted.sizes = list(range(100, 1300)), [600]
    body = {"prompt": "Hi", "max_tokens": 1200, "logprobs": 1}
    [streamed] = joined(events(scripted.http.post("/v1/completions", json=body | {"stream": True})))
    assert streamed == without_blanks(scripted.http.post("/v1/completions", json=body).json()["choices"][0])


def scrape(scripted):
    families = text_string_to_metric_families(scripted.http.get("/metrics").text)
    return {
        (sample.name, sample.labels.get("finished_reason")): sample.value
        for family in families
        for sample in family.samples
    }


def test_metrics_count_open_answers_too_and_the_log_is_quiet_when_idle(start_scripted, monkeypatch, caplog):
    monkeypatch.setattr(metrics, "LOG_SECONDS", 0.02)
    caplog.set_level(logging.INFO, metrics.__name__)
    scripted = start_scripted()
    with raw_post(scripted.address, "/v1/completions", {"prompt": [1, 2, 3], "stream": True}):
        [request] = wait_for(lambda: scripted.requests, "the request")
        scripted.loop.call_soon_threadsafe(scripted.say, [Update(request.id, [7, 8], cached_tokens=2)])
        wait_for(lambda: "(67% cached)" in caplog.text, "a line of throughput")
        during = scrape(scripted)
    assert "1 running, 0 waiting, cache 25% full" in caplog.text
    expected = {
        "prompt_tokens_total": 3,
        "prefix_cache_hits_total": 2,
        "generation_tokens_total": 2,
        "num_requests_running": 1,
        "kv_cache_usage_perc": 0.25,
    }
    assert {name: during[f"vllm:{name}", None] for name in expected} == expected

    wait_for(lambda: scripted.aborted, "the abort")
    scripted.script = [7, 8, 9, EOS]
    scripted.http.post("/v1/completions", json={"prompt": [1]})
    after = scrape(scripted)
    assert [after["vllm:request_success_total", why] for why in ("stop", "length", "abort")] == [1, 0, 1]
    assert after["vllm:generation_tokens_total", None] == 6
    assert after["vllm:time_to_first_token_seconds_count", None] == 2
    assert after["vllm:request_generation_tokens_sum", None] == 4
    caplog.clear()
    time.sleep(0.2)
    assert sum(each.thread == scripted.thread.ident for each in caplog.records) <= 1  # other fronts log too

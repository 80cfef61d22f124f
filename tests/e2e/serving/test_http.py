"""The protocol and the promise, against one live server."""

import json
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

import pytest

from samebits.workers.checkpoints.locate import locate
from tests.support.answers import PROMPTS, choice_bits, fp32_bits
from tests.support.checkpoints import SMOLLM2
from tests.support.server import Server

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package, of completions

KEY = "open-sesame"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
SEEDED = {"temperature": 0.6, "seed": 42, "max_tokens": 8, "logprobs": 5, "return_token_ids": True}


@pytest.fixture(scope="module")
def model():
    locate(SMOLLM2, weights=True)
    return SMOLLM2


@pytest.fixture(scope="module")
def server(model):
    with Server(model, "--api_key", KEY, "--served-model-name=smol", "--max-model-len", "512") as started:
        started.http.headers["authorization"] = f"Bearer {KEY}"
        yield started.ready()


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as opened:
        yield opened


def alone_and_as_a_list(server, prompts):
    alone = [server.complete(prompt=prompt, **SEEDED)["choices"][0] for prompt in prompts]
    listed = server.complete(prompt=prompts, **SEEDED)["choices"]
    assert [choice["index"] for choice in listed] == list(range(len(prompts)))
    return list(map(choice_bits, alone)), list(map(choice_bits, listed))


def test_32_prompts_one_at_a_time_and_as_one_list_match_in_every_bit(server):
    alone, listed = alone_and_as_a_list(server, PROMPTS)
    assert len(alone) == 32
    assert alone == listed


def test_without_invariance_they_differ_and_nothing_is_promised(model):
    with Server(model, "--no-invariant", "--max-model-len", "512") as control:
        alone, listed = alone_and_as_a_list(control.ready(), PROMPTS[:4])
        assert alone != listed
        assert control.complete(prompt="Hi", max_tokens=1)["system_fingerprint"] is None
        refusal = control.http.post("/v1/completions", json={"prompt": "Hi", "invariant": True})
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "invariant")


def test_concurrent_clients_get_the_bits_of_a_list(server):
    with ThreadPoolExecutor(8) as pool:
        apart = list(pool.map(lambda prompt: server.complete(prompt=prompt, **SEEDED), PROMPTS[:8]))
    listed = server.complete(prompt=PROMPTS[:8], invariant=False, **SEEDED)["choices"]
    assert [choice_bits(reply["choices"][0]) for reply in apart] == list(map(choice_bits, listed))


def test_scoring_equals_generating(server):
    [made] = server.complete(prompt=PROMPTS[0], **SEEDED | {"max_tokens": 40}, ignore_eos=True)["choices"]
    token_ids = made["prompt_token_ids"] + made["token_ids"]
    [scored] = server.complete(prompt=token_ids, echo=True, max_tokens=0, logprobs=5)["choices"]
    logprobs = scored["logprobs"]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    assert len(logprobs["token_logprobs"]) == len(token_ids)
    assert list(map(fp32_bits, logprobs["token_logprobs"][-40:])) == choice_bits(made)[1]
    assert logprobs["top_logprobs"][-40:] == made["logprobs"]["top_logprobs"]


def test_the_openai_package_chats(client):
    raw = client.chat.completions.with_raw_response.create(
        model="smol", messages=QUESTION, temperature=0, logprobs=True, top_logprobs=2
    )
    reply = raw.parse()
    [choice] = reply.choices
    assert raw.headers["x-samebits-rank"] == "0"
    assert reply.system_fingerprint
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    *spoken, end = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in spoken).decode() == choice.message.content
    assert (end.token, len(end.top_logprobs)) == ("<|im_end|>", 2)
    assert reply.usage.completion_tokens == len(spoken) + 1


def test_a_chat_stream_joins_to_the_unstreamed_answer(client):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    asked = {"model": "smol", "seed": 3, "max_completion_tokens": 5, "logprobs": True}
    asked["extra_body"] = {"return_token_ids": True, "ignore_eos": True}
    whole = client.chat.completions.create(messages=QUESTION, **asked)
    *chunks, last = client.chat.completions.create(
        messages=parts, stream=True, stream_options={"include_usage": True}, **asked
    )
    pieces, [expected] = [chunk.choices[0] for chunk in chunks], whole.choices
    assert "".join(piece.delta.content for piece in pieces) == expected.message.content
    assert [token for piece in pieces for token in piece.logprobs.content] == expected.logprobs.content
    assert [token_id for piece in pieces for token_id in piece.token_ids] == expected.token_ids
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
    assert pieces[0].delta.role == "assistant"
    assert chunks[0].prompt_token_ids == whole.prompt_token_ids == expected.prompt_token_ids
    assert (last.choices, last.usage.completion_tokens) == ([], 5)


def test_a_stream_of_several_choices_with_echo_and_a_stop_joins_to_the_unstreamed_answer(server):
    asked = SEEDED | {"prompt": ["a, b, c,", "1 2 3 4"], "n": 2, "echo": True, "stop": ["e, f"]}
    asked["temperature"] = 0
    whole = server.complete(**asked)["choices"]
    assert (whole[0]["text"], whole[0]["stop_reason"]) == ("a, b, c, d, ", "e, f")
    *events, done, _ = server.http.post("/v1/completions", json=asked | {"stream": True}).text.split("\n\n")
    assert done == "data: [DONE]"
    pieces = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert len(whole) == 4
    for expected in whole:
        own = [piece for piece in pieces if piece["index"] == expected["index"]]
        assert "".join(piece["text"] for piece in own) == expected["text"]
        assert own[-1]["finish_reason"] == expected["finish_reason"]
        for name, values in expected["logprobs"].items():
            assert [value for piece in own for value in piece["logprobs"][name]] == values


@pytest.mark.parametrize("as_ids", [False, True])
def test_text_offsets_point_at_the_tokens(server, client, as_ids):
    prompt = "Café culture is"
    if as_ids:
        prompt = server.complete(prompt=prompt, **SEEDED | {"max_tokens": 0})["choices"][0][
            "prompt_token_ids"
        ]
    [choice] = client.completions.create(
        model="smol", prompt=prompt, echo=True, logprobs=0, max_tokens=3, temperature=0
    ).choices
    starts = choice.logprobs.text_offset
    assert choice.text.startswith("Café culture is")
    assert [
        choice.text[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)
    ] == choice.logprobs.tokens


def test_choices_differ_and_repeat_and_unseeded_requests_do_not(server):
    def samples(**more):
        reply = server.complete(prompt="Once", max_tokens=8, temperature=2, ignore_eos=True, n=4, **more)
        assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (1, 32)
        return [choice["text"] for choice in reply["choices"]]

    sevens = samples(seed=7)
    assert samples(seed=7) == sevens
    assert len({*sevens, *samples(seed=8), *samples(), *samples()}) == 16


def test_neutral_values_of_what_is_not_implemented_pass(server):
    neutral = {
        "presence_penalty": 0,
        "repetition_penalty": 1.0,
        "logit_bias": {},
        "best_of": 1,
        "suffix": None,
    }
    asked = {"prompt": "Hi", "max_tokens": 2, "seed": 1}
    assert server.complete(**asked, **neutral, user="me")["choices"] == server.complete(**asked)["choices"]


@pytest.mark.parametrize(
    ("route", "bad"),
    [
        *(
            ("completions", bad)
            for bad in [
                {"prompt": ""},
                {"prompt": []},
                {"prompt": [-1]},
                {"prompt": [[1], [49152]]},
                {"prompt": [1, "a"]},
                {"prompt": [1] * 513},
                {"prompt": "\ud800"},
                {"prompt": None},
                {"max_tokens": 512},
                {"temperature": -1},
                {"temperature": float("nan")},
                {"temperature": "hot"},
                {"top_p": 0},
                {"seed": 2**64},
                {"n": 10**9},
                {"logprobs": 10**6},
                {"stop": [""]},
                {"presence_penalty": 3},
                {"logit_bias": {"-1": 1}},
                {"logit_bias": {"49152": 1}},
                {"best_of": 2},
                {"temprature": 0},
            ]
        ),
        *(
            ("chat/completions", bad)
            for bad in [
                {"messages": []},
                {"messages": [{"content": "Hi"}]},
                {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
                {"top_logprobs": 2},
                {"response_format": {"type": "xml"}},
                {"tools": [{"type": "function"}]},
            ]
        ),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_request_is_a_400_that_names_the_parameter(server, route, bad):
    good = {"prompt": "Hi"} if route == "completions" else {"messages": QUESTION}
    headers = {"content-type": "application/json"}
    response = server.http.post(f"/v1/{route}", content=json.dumps(good | bad), headers=headers)
    error = response.json()["error"]
    assert (response.status_code, error["type"], [error["param"]]) == (
        400,
        "invalid_request_error",
        list(bad),
    )


def test_other_errors_have_openais_shape(server, client):
    with pytest.raises(openai.NotFoundError, match="smol"):
        client.completions.create(model="other", prompt="Hi")
    for response, status, cause in [
        (
            server.http.post("/v1/completions", content="{", headers={"content-type": "application/json"}),
            400,
            "JSON",
        ),
        (server.http.post("/v1/completions", data={"prompt": "Hi"}), 400, "Content-Type"),
        (server.http.get("/v1/completions"), 405, "Method"),
        (server.http.get("/nowhere"), 404, "Not Found"),
    ]:
        error = response.json()["error"]
        assert (response.status_code, set(error)) == (status, {"message", "type", "param", "code"})
        assert cause in error["message"]


def test_the_key_guards_everything_but_health(server, client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    stranger = {"authorization": ""}
    assert server.http.post("/v1/completions", content="{", headers=stranger).status_code == 401
    assert server.http.get("/health", headers=stranger).status_code == 200
    [card] = client.models.list().data
    assert (card.id, card.root, card.max_model_len) == ("smol", SMOLLM2, 512)


def test_every_socket_of_every_process_is_on_loopback(server):
    connections = [each for process in server.processes() for each in process.net_connections("inet")]
    addresses = [ip_address(end.ip) for each in connections for end in (each.laddr, each.raddr) if end]
    assert sum(each.status == "LISTEN" for each in connections) > 3  # Ray's are among them
    assert [each for each in addresses if not (getattr(each, "ipv4_mapped", None) or each).is_loopback] == []


def test_the_front_has_no_torch(server):
    def has_torch(pid):
        return "libtorch" in Path(f"/proc/{pid}/maps").read_text()

    assert has_torch(server.worker().pid)
    assert not has_torch(server.process.pid)


def test_the_log_is_clean(server):
    assert all(" INFO " in line for line in server.log.splitlines()), server.log

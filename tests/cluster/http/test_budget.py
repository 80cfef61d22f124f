"""--max-front-memory, and the time limits that free what a stalled client holds."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from samebits.cluster.http import body_limit, budget, connections, generation, uploads
from samebits.cluster.http.budget import Account, MemoryBudget
from samebits.cluster.http.errors import BusyError
from samebits.workers.messages import TokenLogprobs, Update
from tests.support import front_load
from tests.support.scripted_front import EOS, raw_post
from tests.support.server import wait_for
from tests.support.streams import events, joined

MIB = 2**20
LIMIT = 16 * MIB
COMPLETIONS = "/v1/completions"
HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n"
WIDE = {"prompt": "Hi", "logprobs": 20}  # about 200 bytes a token


@pytest.fixture(scope="module")
def shared(start_scripted):
    return start_scripted(max_front_memory=LIMIT)


@pytest.fixture
def scripted(shared):
    shared.script, shared.sizes, shared.requests, shared.aborted = [100, EOS], [1], [], []
    shared.budget = shared.frontend.budget
    yield shared
    wait_for(lambda: not shared.budget.used, "every byte to be given back")
    assert not shared.budget.waiting


def ask(scripted, **body):
    return scripted.http.post(COMPLETIONS, json={"prompt": "Hi"} | body)


def say(scripted, *updates):
    scripted.loop.call_soon_threadsafe(scripted.say, updates)


def until_closed(connection):
    connection.settimeout(30)
    received = b""
    with suppress(ConnectionResetError):
        while more := connection.recv(MIB):
            received += more
    return received


@pytest.mark.parametrize(
    ("route", "body", "advice"),
    [
        (COMPLETIONS, WIDE | {"n": 1024, "max_tokens": 250, "ignore_eos": True}, "Lower `n`, `max_tokens`"),
        (COMPLETIONS, WIDE | {"max_tokens": 10**5, "min_tokens": 10**5}, "Lower `n`, `max_tokens`"),
        (COMPLETIONS, {"prompt": [1] * 10**4, "prompt_logprobs": 20}, "logprobs"),
        (COMPLETIONS, {"prompt": [1] * 400_000}, "smaller body"),
        (COMPLETIONS, {"prompt": "Hi", "metadata": [{}] * 40_000}, "smaller body"),
        ("/tokenize", {"prompt": "7" * 60_000}, "less text"),
        ("/detokenize", {"tokens": [19556] * 10**5}, "fewer `tokens`"),
    ],
)
def test_what_could_never_fit_is_a_400_before_it_runs(scripted, route, body, advice):
    response = scripted.http.post(route, json=body)
    assert (response.status_code, scripted.requests) == (400, [])
    assert advice in response.text and "--max-front-memory" in response.text


def test_text_is_charged_for_the_tokens_that_it_has(scripted):
    assert scripted.http.post("/tokenize", json={"prompt": " hello" * 10_000}).json()["count"] == 10_000


@pytest.mark.parametrize("length", [None, 150_000])
def test_answers_that_could_be_too_long_and_are_not_are_given(scripted, length):
    assert len(ask(scripted, **WIDE, n=8, max_tokens=length).json()["choices"]) == 8


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_that_outgrows_the_budget_is_stopped_unless_it_is_read(scripted, monkeypatch, stream):
    monkeypatch.setattr(scripted.budget, "limit", MIB)
    scripted.script = None
    entry = TokenLogprobs(-1.0, [100] * 20, [-1.0] * 20)
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask, scripted, **WIDE, max_tokens=150_000, stream=stream)
        [request] = wait_for(lambda: scripted.requests, "the request")
        [handle] = scripted.replica.handles

        async def speak():
            for _ in range(256):
                scripted.say([Update(request.id, [100] * 30, [entry] * 30)])
                while stream and handle.answers[0].logprobs:
                    await asyncio.sleep(0.001)
            scripted.say([Update(request.id, finish_reason="length")])

        asyncio.run_coroutine_threadsafe(speak(), scripted.loop).result()
        response = asking.result()
    if stream:
        assert len(joined(events(response))[0]["logprobs"]["tokens"]) == 256 * 30
    else:
        assert (response.status_code, "Lower `n`" in response.text) == (400, True)


def test_a_large_request_waits_its_turn_and_a_small_one_passes(scripted):
    scripted.script, large = None, WIDE | {"max_tokens": 50_000}
    with ThreadPoolExecutor(1) as pool:
        with raw_post(scripted.address, COMPLETIONS, large):
            wait_for(lambda: scripted.requests, "the first")
            scripted.script = [EOS]
            second = pool.submit(ask, scripted, **large)
            wait_for(lambda: scripted.budget.waiting, "the second to wait")
            with raw_post(scripted.address, COMPLETIONS, large):
                wait_for(lambda: len(scripted.budget.waiting) == 2, "a third to wait")
            wait_for(lambda: len(scripted.budget.waiting) == 1, "it to leave")
            assert (ask(scripted).status_code, second.done()) == (200, False)
        assert second.result().status_code == 200


def test_a_body_is_charged_before_it_is_read_and_dropped_if_it_stops(scripted, monkeypatch):
    monkeypatch.setattr(budget, "PATIENCE", 0.1)
    with socket.create_connection(scripted.address) as first:
        first.sendall(HEAD % (10 * MIB))
        wait_for(lambda: scripted.budget.used > 10 * MIB, "the charge")
        refusal = scripted.http.post(COMPLETIONS, content=b" " * 5 * MIB)
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
    monkeypatch.setattr(body_limit, "UPLOAD_PATIENCE", 0.1)
    with socket.create_connection(scripted.address) as second:
        with suppress(ConnectionError):  # on a busy machine, the refusal can come before the last byte is out
            second.sendall(HEAD % MIB + b" " * (MIB - 1))
        assert until_closed(second).startswith(b"HTTP/1.1 408")


def test_an_unread_answer_is_counted_and_then_dropped(scripted, monkeypatch):
    least_read = generation._LEAST_READ
    monkeypatch.setattr(generation, "READER_PATIENCE", 0.05)
    monkeypatch.setattr(generation, "_LEAST_READ", 0)  # no reader is too slow until the answer is counted
    scripted.script = [EOS]
    body = {"prompt": [49_000] * 4000, "n": 256, "return_token_ids": True}
    with raw_post(scripted.address, COMPLETIONS, body) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        assert scripted.budget.used > MIB
        monkeypatch.setattr(generation, "_LEAST_READ", least_read)
        wait_for(lambda: not scripted.budget.used, "it to be dropped")
        assert b'"usage"' not in until_closed(connection)
    monkeypatch.undo()
    assert len(scripted.http.post(COMPLETIONS, json=body).json()["choices"]) == 256


@pytest.mark.parametrize("sent", [b"", b"GET /hea", b"GET /health HTTP/1.1\r\nhost: x\r\n\r\nGET /hea"])
def test_a_connection_that_asks_nothing_is_closed(scripted, monkeypatch, sent):
    scripted.script = None
    with raw_post(scripted.address, COMPLETIONS, {"prompt": "Hi"}) as waiting:
        [request] = wait_for(lambda: scripted.requests, "the request")
        monkeypatch.setattr(connections, "IDLE_PATIENCE", 0.05)  # any sooner, and it might not have asked yet
        [its] = [each for each in list(scripted.connections) if each.client == waiting.getsockname()]
        scripted.loop.call_soon_threadsafe(its._look, True, None)
        with socket.create_connection(scripted.address) as idle:
            idle.sendall(sent)
            until_closed(idle)
        say(scripted, Update(request.id, [EOS], finish_reason="stop"))
        assert waiting.recv(12) == b"HTTP/1.1 200"


def test_endless_headers_are_cut_off(scripted):
    with socket.create_connection(scripted.address, 30) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET /health HTTP/1.1\r\nx: ")
        for _ in range(64):
            connection.sendall(b"a" * MIB)


def test_a_large_body_is_parsed_aside_and_stays_charged_while_a_thread_has_it(scripted, monkeypatch):
    tokenizer, entered, go_on = (
        scripted.frontend.intake.tokenizer,
        threading.Semaphore(0),
        threading.Semaphore(0),
    )

    def held(original):
        def work(first, *others):
            if len(first) > 1000:
                entered.release()
                go_on.acquire(timeout=30)
            return original(first, *others)

        return work

    monkeypatch.setattr(uploads, "parse", held(uploads.parse))
    monkeypatch.setattr(tokenizer, "encode", held(tokenizer.encode))
    with raw_post(scripted.address, COMPLETIONS, {"prompt": "a" * 2000, "user": "a" * MIB}):
        assert entered.acquire(timeout=30)
        assert ask(scripted).status_code == 200
        go_on.release()
        assert entered.acquire(timeout=30)
    wait_for(lambda: not scripted.app.state.admission.inside, "the client to be gone")
    assert scripted.budget.used > MIB
    go_on.release()


def test_requests_that_wait_for_each_other_do_not_wait_for_ever():
    async def grow(account):
        with account.held():
            account.take(4 * MIB, "")
            await asyncio.sleep(0)
            await account.wait_for(9 * MIB, "", lasting=True)

    async def race():
        shared = MemoryBudget(LIMIT)
        return await asyncio.gather(*(grow(Account(shared)) for _ in range(3)), return_exceptions=True)

    outcomes = asyncio.run(asyncio.wait_for(race(), 30))
    assert [type(each) for each in outcomes] == [type(None), BusyError, type(None)]


def test_a_prompts_scores_are_sent_and_held_once_and_a_stream_waits_for_them(scripted):
    scripted.script = None
    scores = [TokenLogprobs(-0.25, [], [])] * 2
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask, scripted, prompt=[5, 6, 7], n=2, prompt_logprobs=0, stream=True)
        first, second = wait_for(lambda: scripted.requests, "the request")
        [handle] = scripted.replica.handles
        say(scripted, Update(second.id, [EOS], finish_reason="stop"))
        wait_for(lambda: handle.answers[1].finish_reason, "the second choice")
        say(scripted, Update(first.id, [EOS], prompt_logprobs=scores, finish_reason="stop"))
        choices = joined(events(asking.result()))
    assert (first.sampling.prompt_logprobs, second.sampling.prompt_logprobs) == (0, None)
    assert handle.answers[0].prompt_logprobs is handle.answers[1].prompt_logprobs
    assert [each["prompt_logprobs"][2]["7"]["logprob"] for each in choices] == [-0.25] * 2


@pytest.mark.slow
def test_a_mix_of_the_largest_requests_stays_within_the_budget():
    result = front_load.run(2048 * MIB)
    assert result["peak"] <= 2048 * MIB + front_load.ALLOWANCE
    assert {outcome for _, outcome in result["outcomes"]} - {429} == {"whole"}

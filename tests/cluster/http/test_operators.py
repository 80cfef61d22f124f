"""What an operator reads: ids, the log, metrics and the version."""

import logging
from dataclasses import replace
from importlib import metadata

import pytest
from prometheus_client.parser import text_string_to_metric_families

from samebits.cluster.fleet.control import Control
from samebits.cluster.fleet.pushes import Pushes
from samebits.cluster.options.combined import from_keywords
from samebits.cluster.requests.loading import read_model
from samebits.errors import RequestError
from tests.support.scripted_front import EOS, INFO
from tests.support.server import wait_for

SECRET = "swordfish"


@pytest.fixture(scope="module")
def scripted(start_scripted):
    started = start_scripted(enable_log_requests=True)
    started.script = [100, EOS]
    return started


def test_every_response_has_an_id_which_the_client_may_choose(scripted, monkeypatch):
    def ask(http=scripted.http, **headers):
        return http.post("/v1/completions", json={"prompt": "Hi"}, headers=headers)

    fresh, own, unsound = ask(), ask(**{"X-Request-Id": "job-7"}), ask(**{"X-Request-Id": "a b"})
    assert [each.json()["id"] for each in (fresh, own)] == [
        f"cmpl-{fresh.headers['x-request-id']}",
        "cmpl-job-7",
    ]
    assert unsound.headers["x-request-id"] not in ("a b", fresh.headers["x-request-id"])
    monkeypatch.setattr(scripted.frontend.router, "submit", None)
    failed = ask(**{"X-Request-Id": "job-8", "Connection": "close"})
    assert (failed.status_code, failed.headers["x-request-id"]) == (500, "job-8")


def test_the_request_log_holds_no_prompt(scripted, caplog):
    scripted.http.get("/health")  # after this, the line of an earlier test's request cannot come any more
    caplog.clear()
    caplog.set_level(logging.INFO, "samebits")
    scripted.http.get("/health")
    scripted.http.post(f"/v1/completions?{SECRET}", json={"prompt": SECRET}, headers={"x-request-id": "one"})
    wait_for(lambda: "id=one" in caplog.text, "the first line")  # it is logged after its response is sent
    scripted.http.post("/v1/completions", json={"prompt": "Hi", SECRET: 1}, headers={"x-request-id": "two"})
    wait_for(lambda: "id=two" in caplog.text, "the second line")
    first, second = (each.getMessage() for each in caplog.records if each.name.endswith("exchange"))
    assert first.startswith("POST '/v1/completions' status=200 id=one client=127.0.0.1 seconds=")
    assert first.endswith("completion_tokens=2 finish_reason=stop fingerprint=scripted")
    assert "status=400" in second and SECRET not in first + second


def test_the_log_level_is_an_option_and_vllms_variable(folder, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "samebits")  # which also restores it
    levels = []
    for variable, keyword in [("", None), ("ERROR", None), ("ERROR", "debug")]:
        monkeypatch.setenv("VLLM_LOGGING_LEVEL", variable)
        read_model(from_keywords(str(folder), log_level=keyword, skip_tokenizer_init=True))
        levels.append(logging.getLogger("samebits").level)
    assert levels == [logging.INFO, logging.ERROR, logging.DEBUG]


@pytest.mark.parametrize(("route", "status"), [("POST /v1/embeddings", 404), ("GET /v1/completions", 405)])
def test_an_unknown_route_gets_openais_error(scripted, route, status):
    response = scripted.http.request(*route.split())
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (status, "invalid_request_error")
    assert route in error["message"]


def test_the_version(scripted):
    assert scripted.http.get("/version").json() == {"version": metadata.version("samebits"), "arithmetic": 1}


def test_metrics_of_weights_pauses_refusals_and_memory(start_scripted, folder):
    class Fleet:
        outcomes = iter([RequestError("No."), replace(INFO, fingerprint="new")])

        async def update_weights(self, *_):
            if isinstance(outcome := next(self.outcomes), Exception):
                raise outcome
            return outcome

    scripted = start_scripted()
    scripted.frontend.control, http = Control(scripted.frontend.router, Fleet()), scripted.http
    scripted.frontend.pushes = Pushes(scripted.frontend.control, 1)
    http.post("/pause")
    assert [http.post("/update_weights", json={"weight_dir": str(folder)}).status_code for _ in "ab"] == [
        400,
        200,
    ]
    http.get("/nowhere")
    samples = {
        (sample.name.removeprefix("samebits:"), *(set(sample.labels.values()) - {"scripted"})): sample.value
        for family in text_string_to_metric_families(http.get("/metrics").text)
        for sample in family.samples
    }
    expected = {
        ("weights_info", "new"): 1,
        ("paused",): 1,
        ("pauses_total",): 1,
        ("weight_updates_total", "applied"): 1,
        ("weight_updates_total", "failed"): 1,
        ("refusals_total", "400"): 1,
        ("refusals_total", "404"): 1,
        ("refusals_total", "429"): 0,
        ("front_memory_bytes",): 0,
        ("front_memory_limit_bytes",): 2**31,
    }
    assert {key: samples[key] for key in expected} == expected

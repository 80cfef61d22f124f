"""Requests made up from the OpenAPI schema, sound and unsound, meet no 500 and no hang."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

schemathesis = pytest.importorskip("schemathesis")

SOUND = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    "/inference/v1/generate": {"token_ids": [1], "sampling_params": {}},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
DEADLINE = 120  # seconds


@pytest.fixture(scope="module")
def schema(live):
    loaded = schemathesis.openapi.from_dict(live.http.get("/openapi.json").json())
    loaded.config.update(base_url=live.url)
    return loaded


def check(case):
    """Returns the status. A long answer is no hang, so answers are kept short."""
    params = case.body
    if isinstance(params, dict) and case.path.startswith("/inference/"):
        params = params.get("sampling_params")
    if isinstance(params, dict) and "/v1/" in case.path:
        for name in {"max_tokens", *{"max_completion_tokens", "n"} & params.keys()}:
            if (value := params.get(name)) is None or (type(value) is int and 2 < value <= 8192):
                params[name] = 2
    response = case.call(timeout=DEADLINE, proxies={"http": None})
    wanted = ("not_a_server_error", "response_schema_conformance")
    if response.headers.get("content-type", [""])[0].startswith("text/event-stream"):
        assert response.text.endswith("[DONE]\n\n") and "server_error" not in response.text
    else:
        case.validate_response(response, checks=[getattr(schemathesis.checks, name) for name in wanted])
    return response.status_code


@pytest.mark.parametrize("examples", [20, pytest.param(500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", SOUND)
def test_made_up_bodies(schema, path, examples):
    operation, statuses = schema[path]["POST"], Counter()

    @settings(
        derandomize=True,
        deadline=None,
        max_examples=examples,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode))
    def send(case):
        body = case.body
        statuses[check(case)] += 1
        # Nearly every such body fails on its first field. One field at a time gets much further.
        for name, value in list(body.items())[:8] if isinstance(body, dict) else ():
            alone = operation.Case(body=SOUND[path] | {name: value}, media_type="application/json")
            statuses[check(alone)] += 1

    send()
    print(path, statuses)
    assert statuses[200] and statuses[400]


def test_every_other_route(schema, live):
    others = [result.ok() for result in schema.get_all_operations() if result.ok().path not in SOUND]
    assert {check(operation.Case()) for operation in others} == {200}
    assert len(others) == 6
    assert "Traceback" not in live.log

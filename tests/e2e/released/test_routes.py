"""Every route and every field of a request, on a live server."""

import json
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOLLM2
from tests.support.server import Server

ROUTES = json.loads((Path(__file__).with_name("data") / "routes.json").read_text())
HELLO = [{"role": "user", "content": "Hello"}]
# Accepted, though the schema does not list them.
UNLISTED = {
    "best_of": 1,
    "echo": False,
    "function_call": "none",
    "length_penalty": 1,
    "metadata": {"run": "a"},
    "modalities": ["text"],
    "parallel_tool_calls": True,
    "prediction": {"type": "content", "content": "Hi"},
    "priority": 1,
    "prompt_cache_key": "a",
    "prompt_cache_retention": "24h",
    "request_id": "a",
    "safety_identifier": "a",
    "service_tier": "auto",
    "spaces_between_special_tokens": True,
    "store": True,
    "suffix": "",
    "tool_choice": "none",
    "use_beam_search": False,
    "user": "a",
}


@pytest.fixture(scope="module")
def http(text_model):
    flags = ["--load-format", "dummy", "--device", "cpu", "--enable-weight-updates"]
    with Server(text_model(SMOLLM2), *flags) as server:
        yield server.ready().http


def facts(schema, named, field):
    """Pairs of a field and something that is true of it: a type, a choice, its default, or `required`."""
    if "$ref" in schema:
        yield from facts(named[schema["$ref"].rpartition("/")[2]], named, field)
    if "type" in schema:
        yield field, schema["type"]
    if schema.get("default") is not None:
        yield field, f"default {schema['default']}"
    yield from ((field, f"choice {choice}") for choice in schema.get("enum", []))
    yield from ((f"{field}.{name}", "required") for name in schema.get("required", []))
    for option in schema.get("anyOf", []):
        yield from facts(option, named, field)
    if "items" in schema:
        yield from facts(schema["items"], named, f"{field}[]")
    for name, inner in schema.get("properties", {}).items():
        yield f"{field}.{name}", "field"
        yield from facts(inner, named, f"{field}.{name}")


def request_facts(document, route):
    method, path = route.split()
    operation, named = document["paths"][path][method.lower()], document["components"]["schemas"]
    schemas = {f"query.{each['name']}": each["schema"] for each in operation.get("parameters", [])}
    if "requestBody" in operation:
        schemas["body"] = operation["requestBody"]["content"]["application/json"]["schema"]
    return {fact for field, schema in schemas.items() for fact in facts(schema, named, field)}


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_takes_every_released_field(route, http):
    then = {(field, fact) for field, listed in ROUTES[route].items() for fact in listed.split(", ")}
    now = request_facts(http.get("/openapi.json").json(), route)
    assert {pair for pair in then - now if pair[1] != "required"} == set()
    newly_required = {field for field, fact in now - then if fact == "required"}
    assert {field for field in newly_required if field.rpartition(".")[0] in ROUTES[route]} == set()


def test_every_route_answers(http):
    bodies = {
        "POST /v1/completions": {"prompt": "Hello", "max_tokens": 1} | UNLISTED,
        "POST /v1/chat/completions": {"messages": HELLO, "max_tokens": 1} | UNLISTED,
        "POST /tokenize": {"prompt": "Hello"},
        "POST /detokenize": {"tokens": [19556]},
    }
    for route in ROUTES:  # /resume follows /pause
        if route != "POST /update_weights":
            response = http.request(*route.split(), json=bodies.get(route))
            assert response.status_code == 200, (route, response.text)


def test_update_weights_reads_its_folder(http, no_model):
    response = http.post("/update_weights", json={"weight_dir": str(no_model)})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "weight_dir")
    assert str(no_model) in error["message"]

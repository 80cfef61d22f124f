"""A trained model reasons and calls a tool, through the openai package."""

import json

import openai
import pytest

from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import SMOLLM3
from tests.support.server import Server

pytestmark = [pytest.mark.slow, pytest.mark.large]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}


@pytest.fixture(scope="module")
def chat():
    locate(SMOLLM3, weights=True)  # the server itself is offline
    parsers = "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"
    with Server(SMOLLM3, "--max-model-len", "1024", "--hang-timeout", "600", *parsers) as server:
        client = openai.OpenAI(
            base_url=f"{server.ready().url}/v1", api_key="none", timeout=1800, max_retries=0
        )

        def ask(system, user, **more):
            messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
            return client.chat.completions.create(
                model=SMOLLM3, messages=messages, temperature=0, **more
            ).choices[0]

        yield ask


def test_it_reasons_before_it_answers(chat):
    choice = chat("Think in one short sentence, then answer. /think", "What is 2 + 3?", max_tokens=400)
    assert choice.finish_reason == "stop"
    assert choice.message.reasoning.strip() and "5" in choice.message.content
    assert "think>" not in choice.message.reasoning + choice.message.content


def test_it_calls_a_tool(chat):
    tools = [{"type": "function", "function": TOOL}]
    choice = chat("/no_think", "What is the weather in Oslo?", tools=tools, max_tokens=60)
    [call] = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"})
    assert choice.finish_reason == "tool_calls"

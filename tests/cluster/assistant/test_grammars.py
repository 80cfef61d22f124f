"""A grammar lets a family write what it learned, and whatever it lets through is read as a valid call."""

import json
import random

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher

from samebits.cluster.assistant.lark import schema_part
from samebits.cluster.assistant.tools import tool_use
from samebits.cluster.assistant.turn import turn_after
from samebits.workers.grammars import load_vocabulary

EOS = 2
SCHEMAS = [
    {
        "properties": {
            "optional": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
            "unit": {"$ref": "#/$defs/Unit"},
            "place": {"$ref": "#/$defs/Place"},
            "list": {"type": "array", "items": {"$ref": "#/$defs/Unit"}},
            "number": {"type": "integer", "minimum": 3, "maximum": 12},
            "any": {},
            "maybe": {"enum": ["a", "ab", None]},
        },
        "required": ["unit", "number"],
        "additionalProperties": False,
        "$defs": {
            "Unit": {"type": "string", "enum": ["1", "true"]},
            "Place": {"type": "object", "properties": {"x": {"type": "boolean"}}, "required": ["x"]},
        },
    },
    {"properties": {"a": {"type": "boolean"}, "b": {"type": "string"}}, "additionalProperties": False},
    {"properties": {"a": {"type": "string", "pattern": "^[0-9]{2}$"}}, "required": ["a"]},
    {"properties": {"a: <b>": {"const": 1}}, "required": ["a: <b>"]},
    {"anyOf": [{"properties": {key: {"type": "null"}}, "required": [key]} for key in "ab"]},
    {"type": "object"},
    {"properties": {}, "additionalProperties": False},
]


class Grammars:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.ids = {token.content: index for index, token in tokenizer.get_added_tokens_decoder().items()}
        self.vocabulary = load_vocabulary(tokenizer.to_str(), tokenizer.get_vocab_size(), [EOS])

    def matcher(self, turn, content=None):
        matcher = LLMatcher(self.vocabulary, turn.grammar(content, self.ids), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, turn, text, content=None):
        matcher = self.matcher(turn, content)
        return matcher.consume_tokens(self.tokenizer.encode(text).ids) and matcher.is_accepting()

    def write(self, matcher, chance):
        """A random answer. It often takes a token that closes something, so that it ends."""
        closing = self.tokenizer.encode('"]}),').ids + list(self.ids.values())
        ids, wanted = [], []
        while not ids or ids[-1] != EOS:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            if not wanted and len(allowed) > 150 and chance.random() < 0.2:
                wanted = self.tokenizer.encode(chance.choice(["</parameter>", "</arg_value>", '<|"|>'])).ids
            if wanted and wanted[0] in allowed:
                ids.append(wanted.pop(0))
            else:
                wanted, closers = [], [each for each in closing if each in allowed]
                ids.append(chance.choice(closers if closers and chance.random() < 0.4 else allowed))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        return self.tokenizer.decode(ids[:-1], skip_special_tokens=False)


@pytest.fixture(scope="module", params=["markers as tokens", "markers spelled out"])
def grammars(request, byte_tokenizer, marker_tokens):
    return Grammars(byte_tokenizer(marker_tokens if request.param == "markers as tokens" else []))


def test_required_calls_are_in_the_familys_form(grammars, sample):
    required, named = sample.turn("required"), {"type": "function", "function": {"name": "g-2"}}
    assert grammars.accepts(required, sample.text)
    assert grammars.accepts(required, sample.text.replace("10", ""))
    assert not grammars.accepts(required, sample.thought + "No.")
    assert not grammars.accepts(required, sample.text.replace("code", "mode"))
    assert not grammars.accepts(sample.turn(named), sample.text)
    assert grammars.accepts(sample.turn("required", parallel=False), sample.text) == (len(sample.calls) == 1)


def test_a_strict_tool_leaves_the_model_its_choice(grammars, sample):
    strict = [{"function": sample.tools[0]["function"] | {"strict": True}}, sample.tools[1]]
    turn, number = sample.turn(tools=strict), schema_part({"type": "integer"})
    answer = sample.thought + ("<|channel|>final<|message|>" if sample.parser == "openai" else "")
    assert grammars.accepts(turn, sample.text)
    assert grammars.accepts(turn, answer + "No [1].")
    texts = answer + "7", sample.text, answer + "No."
    assert [grammars.accepts(turn, text, number) for text in texts] == [True, True, False]
    assert not grammars.accepts(turn, sample.text.replace("code", "mode"), number)


@pytest.mark.parametrize(
    "parser", ["qwen3_xml", "glm45", "glm47", "gemma4", "olmo3", "pythonic", "mistral", "kimi_k2", "openai"]
)
def test_whatever_a_grammar_allows_meets_the_schema(grammars, read, parser):
    chance = random.Random(0)
    for schema in SCHEMAS:
        tools = tool_use([{"function": {"name": "f", "parameters": schema}}], "required", False, parser)
        turn = turn_after("<|start|>assistant<|channel|>final<|message|>", tools, None, parser)
        matcher = grammars.matcher(turn)
        for _ in range(3):
            text = grammars.write(matcher.deep_copy(), chance)
            _, content, calls = read(turn, text)
            assert (content, [name for name, _ in calls]) == ("", ["f"]), text
            jsonschema.Draft202012Validator(schema).validate(json.loads(calls[0][1]))

"""What each family writes is read back, and what is malformed stays text."""

import json
import random
import re

import pytest

from samebits.cluster.assistant.reader import TurnReader
from samebits.cluster.assistant.syntax.literals import is_json
from samebits.cluster.assistant.tools import tool_use
from samebits.cluster.assistant.turn import turn_after


def turn(parser, reasoning_parser=None, prompt="", parameters=None, choice="auto"):
    tools = tool_use([{"function": {"name": "f", "parameters": parameters}}], choice, True, parser)
    return turn_after(prompt, tools, reasoning_parser, parser)


@pytest.fixture
def whole(read):
    def whole(turn, text):
        assert read(turn, text, 1) == read(turn, text)
        return read(turn, text)

    return whole


def test_each_familys_turn_is_read(sample, whole):
    assert whole(sample.turn(), sample.text) == ("Hm.", "", sample.calls)
    assert whole(sample.turn(parallel=False), sample.text) == ("Hm.", "", sample.calls[:1])
    role = "<|start|>assistant" if sample.parser == "openai" else ""
    assert whole(sample.turn("none"), sample.text) == ("Hm.", role + sample.written, [])


def test_damaged_turns_do_not_depend_on_where_they_are_cut(sample, read):
    chance, turn = random.Random(0), sample.turn()
    words = re.findall(r"<[^<> ]+>|\[[A-Z_/]+\]|\w+|.", sample.text, re.DOTALL)
    for _ in range(150):
        damaged = list(words)
        for _ in range(chance.randint(1, 4)):
            start, word = chance.randrange(len(damaged) + 1), chance.choice(words)
            damaged[start : start + chance.choice([0, 1, 2, 99])] = [chance.choice([word, word[:3], " "])]
        text = "".join(damaged)
        assert read(turn, text, chance.randint(1, 7)) == read(turn, text), text


def test_a_word_put_anywhere_is_not_lost(sample, read):
    turn, lost = sample.turn(), []
    for position in range(len(sample.text) + 1):
        text = sample.text[:position] + " § " + sample.text[position:]
        if not re.search(r"§|\\u00a7", repr(read(turn, text))):
            lost.append(sample.text[position:])
    assert [
        rest for rest in lost if not re.match(r'\w*"\}, \{"name"', rest)
    ] == []  # Mistral's id is replaced


def test_a_turn_that_is_cut_short_makes_no_call_up(sample, read):
    for end in range(1, len(sample.text)):
        _, _, calls = read(sample.turn(), sample.text[:end])
        for (name, arguments), (whole_name, whole_arguments) in zip(calls, sample.calls, strict=False):
            assert name == whole_name
            assert arguments == whole_arguments or not is_json(arguments)


def test_a_long_turn_is_read_in_parts(sample, read):
    text = sample.text.replace("if (a", "word " * 2000 + "if (a")
    [(_, arguments), *_] = read(sample.turn(), text)[2]
    assert json.loads(arguments)["code"].count("word") == 2000


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("qwen3_xml", "Use <tool_call> so. "),
        ("qwen3_xml", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        ("qwen3_xml", "<tool_call>\n<function=>\n</function>\n</tool_call>"),
        ("qwen3_xml", "<tool_call>\n<function=f"),
        ("glm47", "Use <tool_call> like this </tool_call>."),
        ("glm47", "<tool_call></tool_call>"),
        ("gemma4", "<|tool_call>call:f{a:bare}<tool_call|>"),
        ("gemma4", '<|tool_call>call:f{a:<|"|>open}<tool_call|>'),
        ("gemma4", "<|tool_call>call:f{a:NaN}<tool_call|>"),
        ("gemma4", "<|tool_call>call:f{a:" + "[" * 2000 + "]" * 2000 + "}<tool_call|>"),
        ("olmo3", "<function_calls>f(a=__import__('os').getpid())</function_calls>"),
        ("olmo3", "<function_calls>f(1)</function_calls>"),
        ("olmo3", "<function_calls>f(a=1 + 1)</function_calls>"),
        ("olmo3", "<function_calls>f(a=1)\nand so on</function_calls>"),
        ("olmo3", "<function_calls></function_calls>"),
        ("pythonic", "[1, 2] or [f(a=1)]"),
        ("pythonic", " [f(a=1), 2]"),
        ("pythonic", "[a link](to)"),
        ("mistral", "[TOOL_CALLS] is a token. {}"),
        ("mistral", "[TOOL_CALLS]f[ARGS]none"),
        ("mistral", "[TOOL_CALLS][1]"),
        ("kimi_k2", "<|tool_call_begin|>functions.f<|tool_call_end|>"),
        ("openai", "No header."),
        ("openai", "<|channel|>fin"),
        ("openai", "<|channel|>other<|message|>Text"),
        ("openai", "<|channel|>analysis to=browser.search<|message|>{}"),
        ("openai", "<|channel|>commentary to=functions.f<|message|> no JSON"),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_no_call_stays_content(whole, parser, text):
    assert whole(turn(parser), text) == ("", text, [])


@pytest.mark.parametrize(
    ("parser", "call"),
    [
        ("qwen3_xml", "<tool_call><function=f></tool_call>"),
        ("qwen3_xml", "<tool_call>\n<function=f>\n{}\n</function>\n</tool_call>"),
        ("glm45", "<tool_call>f</tool_call>"),
        ("gemma4", "<|tool_call>call:f{ }<tool_call|>"),
        ("olmo3", "<function_calls>\nf(**{})\n</function_calls>"),
        ("mistral", "[TOOL_CALLS]f{}"),
        ("mistral", '[TOOL_CALLS][{"arguments": {}, "name": "f"}]'),
        ("kimi_k2", "<|tool_call_begin|> f:0 <|tool_call_argument_begin|> {} <|tool_call_end|>"),
    ],
)
def test_text_around_a_call_is_content(whole, parser, call):
    assert whole(turn(parser), f"So.\n{call} Done.\n") == ("", "So.\n Done.", [("f", "{}")])


def test_tags_that_break_off_leave_the_arguments_open(whole):
    text = "<tool_call>f<arg_key>a</arg_key><arg_value>1</arg_value><arg_key>b</arg_key>2</tool_call>"
    assert whole(turn("glm47"), text) == ("", "<arg_key>b</arg_key>2</tool_call>", [("f", '{"a": 1')])


def test_a_string_in_tags_is_given_out_as_it_is_written():
    reader = TurnReader(turn("qwen3_coder", parameters={"properties": {"a": {"type": "string"}}}))
    [piece] = reader.add("<tool_call>\n<function=f>\n<parameter=a>\none\ntw", False)[2]
    assert (piece.name, piece.arguments) == ("f", '{"a": "one\\ntw')


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"1"', '"1"'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "\n</function></tool_call>\n", "\n</function></tool_call>\n"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/Zip"}, "10", "10"),
        ({"type": "integer"}, " 7 ", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "5", "5"),
        ({"type": ["string", "integer"]}, "5", 5),
        ({"type": ["string", "integer"]}, "5.5", "5.5"),
        ({}, '{"b": 1}', {"b": 1}),
        ({}, "007", "007"),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({"type": {}, "anyOf": 1, "enum": 2, "$ref": "#/$defs/Zip/type/x"}, "1", 1),
        (True, "a", "a"),
    ],
)
def test_the_schema_types_a_value_in_tags(whole, schema, text, value):
    definitions = {"Zip": {"type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    typed = turn("qwen3_coder", parameters={"properties": {"a": schema}, "$defs": definitions})
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert whole(typed, call)[2] == [("f", json.dumps({"a": value}))]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"""'it\'s "so"\n'""", 'it\'s "so"\n'),
        ('"""a "b"\nc"""', 'a "b"\nc'),
        (r'"\x41\101\u00e9\U0001f642\ud83d\ude42\/\d"', "AAé🙂🙂/\\d"),
        (r'"\ud83d \U0000d83d"', "\ud83d \ud83d"),
        ("(True, false, None, null, -1.5e3,)", [True, False, None, None, -1500.0]),
        ("{'a': {}, 1: ['=)'], }", {"a": {}, "1": ["=)"]}),
        ("''", ""),
    ],
)
def test_pythons_literals_become_json(whole, text, value):
    [(_, arguments)] = whole(turn("olmo3"), f"<function_calls>f(from = {text})</function_calls>")[2]
    assert json.loads(arguments.encode()) == {"from": value}


def test_gemmas_strings_may_hold_anything(whole):
    text = '<|tool_call>call:f{a b:<|"|><tool_call|>\\n},<|"|>,<|"|>c:<|"|>:None}<tool_call|>'
    [(_, arguments)] = whole(turn("gemma4"), text)[2]
    assert json.loads(arguments) == {"a b": "<tool_call|>\\n},", "c:": None}


@pytest.mark.parametrize(
    ("parser", "prompt", "text", "reasoning", "content"),
    [
        ("gemma4", "<|channel>thought\n", "Hm.<channel|>Yes", "Hm.", "Yes"),
        ("gemma4", "<|channel>thought\n<channel|>", "Yes", "", "Yes"),
        ("gemma4", "", "<|channel>thought\n<channel|>Yes", "", "Yes"),
        ("mistral", "", "[THIN air]", "", "[THIN air]"),
        ("granite", "", "Here is a word.", "", "Here is a word."),
        ("openai_gptoss", "<|start|>assistant<|channel|>final<|message|>Y", "es", "", "es"),
        ("openai_gptoss", "<|start|>assistant<|channel|>analysis<|message|>H", "m.", "m.", ""),
        (
            "openai_gptoss",
            "<|start|>user<|message|>Hi<|end|>",
            "<|start|>assistant<|channel|>final<|message|> Yes\n<|return|>",
            "",
            " Yes\n",
        ),
    ],
)
def test_the_prompt_tells_where_a_turn_starts(whole, parser, prompt, text, reasoning, content):
    assert whole(turn_after(prompt, None, parser, None), text) == (reasoning, content, [])


def test_harmonys_messages_go_by_channel_and_recipient(whole):
    messages = [
        "<|channel|>analysis<|message|>One.",
        "<|channel|>commentary<|message|>Let me see.",
        "<|channel|>analysis<|message|>Two.",
        '<|channel|>analysis to=f code<|message|>{"a": "<|end|>"}',
        "<|channel|>final <|constrain|>JSON<|message|>7",
    ]
    text = "<|end|><|start|>assistant".join(messages)
    assert whole(turn("openai"), text) == ("One.\nTwo.", "Let me see.\n7", [("f", '{"a": "<|end|>"}')])
    assert whole(turn(None, "openai_gptoss", choice="required"), text) == whole(turn("openai"), text)
    call = "<|channel|>commentary to=functions.f<|message|>{}"
    assert whole(turn("openai", choice="none"), call + "<|call|>") == ("", call, [])

"""Whatever a model writes, and however it is cut up, a joined stream equals the unstreamed answer."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits.cluster.assistant.formats import CALL_FORMATS, END_THINK, THINK
from samebits.cluster.assistant.reader import TurnReader
from samebits.cluster.assistant.syntax.json_calls import JsonList
from samebits.cluster.assistant.tools import tool_use
from samebits.cluster.assistant.turn import Turn
from tests.support.scripted_front import EOS
from tests.support.streams import events, joined, without_blanks

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "f"}}]
PARSERS = ["hermes", "deepseek_v3", "deepseek_v31", "granite"]  # tests/cluster/assistant has the others
SIZES = st.lists(st.integers(1, 4), min_size=1, max_size=4)


def seeded(examples):
    return settings(derandomize=True, deadline=None, max_examples=examples, database=None)


def call(form, name="f", arguments='{"a": "}"}'):
    if isinstance(form, JsonList):
        return f"{form.openers[0]}[{form.head % name}{arguments}}}]"
    return form.opener + form.head % name + arguments + form.tail + form.closer


def model_text(form):
    """Whole calls, broken ones, markers and halves of markers, among ordinary text."""
    listed = isinstance(form, JsonList)
    opener, closer = (form.openers[0], "") if listed else (form.opener, form.closer)
    whole = [THINK, END_THINK, *form.markers, call(form), opener + form.head % "g"]
    halves = [part for marker in (END_THINK, opener, closer) for part in (marker[:4], marker[4:])]
    small = [*'{}"\\<` \né🙂', "\n\n", "word", '{"arguments": {}, "name": "h"}']
    if listed:
        whole += [opener + "[", call(form)[:-1], ", " + form.head % "g", *",]"]
    halves = list(filter(None, halves))
    return st.lists(st.sampled_from(whole * 2 + halves + small), min_size=1, max_size=12)


@pytest.fixture(scope="module")
def scripted_fronts(start_scripted):
    return functools.cache(lambda parser: start_scripted(tool_call_parser=parser, reasoning_parser="qwen3"))


def both_ways(scripted, route, body, words, sizes=(1,), end=(EOS,)):
    tokenizer = scripted.frontend.intake.tokenizer
    scripted.script = [token_id for word in words for token_id in tokenizer.encode(word).token_ids] + [*end]
    body = {"seed": 1, "max_tokens": 1000, "return_token_ids": True} | body
    scripted.sizes = [len(scripted.script)]
    whole = scripted.http.post(route, json=body).json()
    scripted.sizes = sizes
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    chunks = events(scripted.http.post(route, json=body | streaming))
    assert (chunks[-1]["choices"], chunks[-1]["usage"]) == ([], whole["usage"])
    assert joined(chunks) == list(map(without_blanks, whole["choices"]))
    return whole["choices"][0]


def chat(scripted, text, opening="", end=(EOS,), **body):
    body = {"messages": HELLO, "tools": TOOLS, "chat_template_kwargs": {"opening": opening}} | body
    return both_ways(scripted, "/v1/chat/completions", body, [text], end=end)


def calls_of(choice):
    return [
        tuple(each["function"][key] for key in ("name", "arguments"))
        for each in choice["message"]["tool_calls"]
    ]


@seeded(60)
@given(
    words=st.lists(st.text(min_size=1, max_size=5) | st.text("ab 🙂", min_size=1), min_size=1, max_size=8),
    stop=st.lists(st.text("ab 🙂", min_size=1, max_size=3), max_size=3),
    sizes=SIZES,
    more=st.fixed_dictionaries(
        {
            "include_stop_str_in_output": st.booleans(),
            "logprobs": st.sampled_from([None, 1]),
            "min_tokens": st.integers(0, 4),
            "n": st.integers(1, 2),
        }
    ),
)
def test_completions_of_any_text_and_stops(scripted_fronts, words, stop, sizes, more):
    both_ways(
        scripted_fronts("hermes"), "/v1/completions", {"prompt": "Hi", "stop": stop} | more, words, sizes
    )


@pytest.mark.parametrize("parser", PARSERS)
@seeded(40)
@given(data=st.data(), sizes=SIZES, opening=st.sampled_from(["", THINK, END_THINK]), ended=st.booleans())
def test_chat_with_reasoning_and_calls(scripted_fronts, parser, data, sizes, opening, ended):
    body = {"messages": HELLO, "tools": TOOLS, "chat_template_kwargs": {"opening": opening}, "logprobs": True}
    body["stop"] = data.draw(st.sampled_from([None, "d{", "🙂"]))
    words = data.draw(model_text(CALL_FORMATS[parser]))
    both_ways(scripted_fronts(parser), "/v1/chat/completions", body, words, sizes, [EOS] * ended)


@pytest.mark.parametrize("parser", PARSERS)
@seeded(300)
@given(data=st.data(), size=st.integers(1, 9), begun=st.booleans())
def test_the_readers_do_not_depend_on_where_text_is_cut(parser, data, size, begun):
    def read(pieces):
        reader = TurnReader(Turn("begun" if begun else "maybe", tool_use(TOOLS, "auto", True, parser)))
        reasoning, content, calls = "", "", {}
        for index, piece in enumerate(pieces, 1):
            thought, said, parts = reader.add(piece, index == len(pieces))
            reasoning, content = reasoning + thought, content + said
            for part in parts:
                calls.setdefault(part.index, [part.name, ""])[1] += part.arguments
        return reasoning, content, calls

    text = "".join(data.draw(model_text(CALL_FORMATS[parser])))
    assert read([text[start : start + size] for start in range(0, len(text), size)]) == read([text])


def test_a_stream_that_lost_a_chunk_does_not_pass_for_whole(scripted_fronts):
    scripted = scripted_fronts("hermes")
    whole = both_ways(scripted, "/v1/completions", {"prompt": "Hi"}, ["one two three four five six"])
    asked = {"prompt": "Hi", "stream": True, "return_token_ids": True}
    chunks = events(scripted.http.post("/v1/completions", json=asked))
    assert joined(chunks[:1] + chunks[2:]) != [without_blanks(whole)]


def test_no_part_of_a_stop_that_spans_tokens_is_sent(scripted_fronts):
    words = ["The", " E", "N", "V", " E", "N", "D", " more"]
    choice = both_ways(scripted_fronts("hermes"), "/v1/completions", {"prompt": "Hi", "stop": ["END"]}, words)
    assert (choice["text"], choice["stop_reason"]) == ("The ENV ", "END")


def test_a_stop_string_waits_for_min_tokens(scripted_fronts):
    asked = {"prompt": "Hi", "stop": ["x", "xyz"], "min_tokens": 3}
    choice = both_ways(scripted_fronts("hermes"), "/v1/completions", asked, ["x", "a", "x", "b", "x", "c"])
    assert choice["text"] == "xaxb"


@pytest.mark.parametrize(
    ("opening", "text", "reasoning", "content"),
    [
        ("", "<think>\nHm.\n\nSo.\n</think>\n\n Yes\n", "Hm.\n\nSo.", " Yes\n"),
        ("<think>\n", "Hm.</think>Yes", "Hm.", "Yes"),
        ("<think>\n", "Hm, a < b </th", "Hm, a < b </th", ""),
        ("", "\nWrite <think> and </think>.", None, "\nWrite <think> and </think>."),
        ("<think>\n\n</think>\n\n", "<think> is a tag.", None, "<think> is a tag."),
        ("", "<think><tool_call>{}</tool_call></think>No.", "<tool_call>{}</tool_call>", "No."),
    ],
)
def test_reasoning_is_set_apart(scripted_fronts, opening, text, reasoning, content):
    message = chat(scripted_fronts("hermes"), text, opening)["message"]
    assert (message.get("reasoning"), message.get("reasoning_content")) == (reasoning, reasoning)
    assert (message["content"], "tool_calls" in message) == (content, False)


def test_reasoning_can_be_left_out(scripted_fronts):
    choice = chat(scripted_fronts("hermes"), "<think>Hm.</think>Yes", include_reasoning=False)
    assert choice["message"] == {"role": "assistant", "content": "Yes"}


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\N{LOWER ONE EIGHTH BLOCK}")


TRICKY = json.dumps({"code": 'if (a) { b("</tool>```\\"); ]', "list": [{}]})
TWO_CALLS = {
    "hermes": f'<tool_call>\n{{"name": "f", "arguments": {TRICKY}}}\n</tool_call>\n'
    '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>',
    "deepseek_v3": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>f\n```json\n{TRICKY}\n```<|tool_call_end|>"
        "\n<|tool_call_begin|>function<|tool_sep|>g\n```json\n{}\n```<|tool_call_end|><|tool_calls_end|>"
    ),
    "deepseek_v31": deepseek(
        f"<|tool_calls_begin|><|tool_call_begin|>f<|tool_sep|>{TRICKY}<|tool_call_end|>"
        "<|tool_call_begin|>g<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"
    ),
    "granite": f'<tool_call>[{{"name": "f", "arguments": {TRICKY}}}, {{"name": "g", "arguments": {{}}}}]',
}


@pytest.mark.parametrize("parser", PARSERS)
def test_each_familys_calls_are_read(scripted_fronts, parser):
    scripted, text = scripted_fronts(parser), TWO_CALLS[parser]
    choice = chat(scripted, f"<think>\nHm.\n</think>\n\nLet me see.\n{text}")
    assert calls_of(choice) == [("f", TRICKY), ("g", "{}")]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Let me see.", "tool_calls")
    assert len({each["id"] for each in choice["message"]["tool_calls"]}) == 2
    single = chat(scripted, text, parallel_tool_calls=False)
    assert (calls_of(single), single["message"]["content"]) == ([("f", TRICKY)], None)
    assert "tool_calls" not in chat(scripted, text, tool_choice="none")["message"]


def test_granites_odd_lists_lose_nothing(scripted_fronts):
    scripted = scripted_fronts("granite")
    text = '<|tool_call|> [\n {"arguments": {"a": 1}, "name": "f"},\n {"name": "g", "arguments": {}}\n] Done.'
    choice = chat(scripted, text)
    assert (calls_of(choice), choice["message"]["content"]) == ([("f", '{"a": 1}'), ("g", "{}")], " Done.")
    cut_short = chat(scripted, '<tool_call>[{"name": "f", "arguments": {}}, {"na', end=())
    assert (calls_of(cut_short), cut_short["message"]["content"]) == ([("f", "{}")], ', {"na')
    for broken in ("Use <tool_call> so. ", "<tool_call>[1]", "<tool_call>[]", '[{"name": "f"}]'):
        choice = chat(scripted, broken)
        assert (choice["message"]["content"], choice["finish_reason"]) == (broken, "stop")


def test_odd_calls_lose_nothing(scripted_fronts):
    scripted = scripted_fronts("hermes")
    backwards = chat(scripted, '<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>')
    assert calls_of(backwards) == [("f", '{"a": 1}')]
    closer_inside = '{"a": "</tool_call>"}'
    assert calls_of(chat(scripted, call(CALL_FORMATS["hermes"], "f", closer_inside))) == [
        ("f", closer_inside)
    ]
    cut_short = chat(scripted, '<tool_call>\n{"name": "f", "arguments": {"a": "b', end=())
    assert (calls_of(cut_short), cut_short["finish_reason"]) == ([("f", '{"a": "b')], "length")
    unclosed = chat(scripted, '<tool_call>\n{"name": "f", "arguments": {}}\nDone.')
    assert (calls_of(unclosed), unclosed["message"]["content"]) == ([("f", "{}")], "Done.")
    for broken in ("Use <tool_call> oops </tool_call> so. ", "<tool_call>[1]", "a <tool_ca"):
        choice = chat(scripted, broken)
        assert (choice["message"]["content"], choice["finish_reason"]) == (broken, "stop")

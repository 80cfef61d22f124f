import json
from datetime import date

import pytest
from transformers import PreTrainedTokenizerFast

from samebits import RequestError
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.intake import Intake
from samebits.cluster.text.chat import ChatTemplate
from tests.support.live_streams import with_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
NAMED = {"default": "plain {{ messages[0].content }}", "tool_use": "with {{ tools[0].function.name }}"}


@pytest.fixture
def folder(tmp_path):
    return with_tokenizer("llama", tmp_path)


def configure(folder, template):
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))


@pytest.mark.parametrize("saved", ["in a list", "in files", "in both"])
def test_a_request_with_tools_gets_the_template_for_them(folder, saved):
    if saved == "in a list":
        configure(folder, [{"name": name, "template": source} for name, source in NAMED.items()])
    else:
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(NAMED["tool_use"], "utf-8-sig")
        if saved == "in files":
            (folder / "chat_template.jinja").write_text(NAMED["default"])
        else:
            configure(folder, NAMED["default"])
    intake = Intake(folder)
    assert intake.chat_prompt(HELLO, True, None).text == "plain Hello"
    assert intake.chat_prompt(HELLO, True, None, tools=TOOLS).text == "with add"
    assert intake.template.shows_tools
    own = Intake(folder, FrontOptions(chat_template="{{ 'own' }}"))
    assert own.chat_prompt(HELLO, True, None, tools=TOOLS).text == "own"


def test_a_processors_template_serves_if_the_tokenizer_has_none(folder):
    configure(folder, None)
    assert Intake(folder).template is None
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": NAMED["default"]}))
    assert Intake(folder).chat_prompt(HELLO, True, None).text == "plain Hello"
    configure(folder, "{{ 'own' }}")
    assert Intake(folder).chat_prompt(HELLO, True, None).text == "own"


def test_a_template_for_tools_serves_no_other_request(folder):
    configure(folder, [{"name": "tool_use", "template": NAMED["tool_use"]}])
    with pytest.raises(RequestError, match="--chat-template"):
        Intake(folder).chat_prompt(HELLO, True, None)


@pytest.mark.parametrize("trim", [" | trim", ""])
def test_a_continued_message_ends_as_in_transformers(folder, trim):
    source = "{% for m in messages %}<{{ m.role }}>\n\n{{ m.content" + trim + " }}<end>{% endfor %}"
    configure(folder, source)
    ours, theirs = Intake(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    for content in ("It is ", "It is", " It is\n", ""):
        messages = [*HELLO, {"role": "assistant", "content": content}]
        expected = theirs.apply_chat_template(messages, tokenize=False, continue_final_message=True)
        assert ours.chat_prompt(messages, False, None, continue_final_message=True).text == expected


def test_a_message_that_the_template_rewrites_can_be_continued():
    template = ChatTemplate("{{ messages[-1].content.split('</think>')[-1] }}<end>", {}, None)
    assert template.render([{"role": "assistant", "content": "hm</think>It"}], False, {}, True) == "It"


@pytest.mark.parametrize("content", [{"content": None}, {"content": ""}, {}])
@pytest.mark.parametrize(
    "source",
    [
        "{% if m.content is none %}CALLS{% else %}{{ m.content }}{% endif %}",  # as DeepSeek's
        "{{ m.content }}CALLS",  # would write "None"
        "{% if 'x' not in m.content and m.content is not none %}CALLS{% endif %}",  # would fail on a null
    ],
)
def test_calls_without_content_are_rendered(source, content):
    calls = "{% for call in m.tool_calls %}[{{ call.function.name }}]{% endfor %}"
    template = ChatTemplate(
        "{% for m in messages %}" + source.replace("CALLS", calls) + "{% endfor %}", {}, None
    )
    turn = {"role": "assistant", "tool_calls": [CALL], **content}
    assert template.render([turn, {"role": "assistant", "content": None}], False, {}) == "[add]"


def test_a_variable_cannot_replace_the_template_or_the_messages():
    variables = {"chat_template": "{{ 1 }}", "messages": [], "conversations": [], "tokenize": "!"}
    template = ChatTemplate("{{ messages[0].content }}{{ tokenize }}", {}, None)
    assert template.render(HELLO, True, variables) == "Hello!"


def test_each_template_keeps_its_own_date():
    source = "  {% if true %}\n{{ strftime_now('%Y') }}{% endif %}\n"
    first, second, clock = (
        ChatTemplate(source, {}, day) for day in (date(2001, 2, 3), date(1999, 1, 1), None)
    )
    years = [template.render(HELLO, True, {}) for template in (first, second, first, clock)]
    assert years[:3] == ["2001", "1999", "2001"] and int(years[3]) > 2001


def test_harmonys_template_gets_one_text_before_a_call():
    source = "{% set message = messages[0] %}<|channel|>analysis{{ [message.thinking, message.content] }}"
    turn = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"function": {"name": "f"}}]}
    rendered = ChatTemplate(source, {}, None).render([turn | {"content": "So."}], False, {})
    assert rendered == r"<|channel|>analysis['Hm.\nSo.', '']"

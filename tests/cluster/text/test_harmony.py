"""What a model that writes harmony gets with no flag, and what else a chat request tells its template."""

import json
import shutil

import pytest
import tokenizers

from samebits.cluster.assistant.formats import HARMONY
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.intake import Intake
from samebits.cluster.text.chat import ChatTemplate
from samebits.workers.models.spec_reader import read_spec

HELLO = [{"role": "user", "content": "Hello"}]
BARE = {"type": "function", "function": {"name": "add"}}
TEMPLATE = """\
{% for tool in tools or [] %}{{ "// " + tool.function.description + ";" }}{% endfor %}\
{% for message in messages %}<|start|>user<|channel|>final<|message|>{{ message.content }}<|end|>{% endfor %}\
<|start|>assistant"""


def test_the_tokenizer_and_the_template_select_harmony(folder, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    call, roomy = tokenizer.token_to_id("<|call|>"), {"vocab_size": 50000}
    assert read_spec(tmp_path, roomy).eos_token_ids == (*read_spec(folder, roomy).eos_token_ids, call)

    def turn(model, **front):
        return Intake(model, FrontOptions(**front)).chat_text(HELLO, True, None, **tools).turn

    tools = {"tools": [BARE], "tool_choice": "auto"}
    found = turn(tmp_path, chat_template=TEMPLATE)
    assert found.form is HARMONY and "<|call|>" in found.tools.form.markers
    tools = {}
    assert turn(tmp_path).form is not HARMONY
    assert turn(folder, chat_template=TEMPLATE).form is not HARMONY


def test_a_tool_gets_a_description_only_if_the_template_needs_one():
    def render(source, *tools):
        return ChatTemplate(source, {}, None).render(HELLO, True, {"tools": list(tools)})

    null, own = (BARE | {"function": {"name": "f", "description": text}} for text in (None, "Adds"))
    assert render(TEMPLATE, BARE, null, own).startswith("// ;// ;// Adds;<|start|>")
    assert json.loads(render("{{ tools | tojson }}", BARE)) == [BARE]


@pytest.fixture(scope="module")
def scripted(start_scripted):
    front = start_scripted(chat_template="{{ reasoning_effort }} {{ enable_thinking }}")
    front.script = [5]
    return front


@pytest.mark.parametrize(
    ("asked", "prompt"),
    [
        ({}, " "),
        ({"reasoning_effort": "high"}, "high True"),
        ({"reasoning_effort": "none"}, "none False"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "low False"),
    ],
)
def test_reasoning_effort_reaches_the_template(scripted, asked, prompt):
    body = {"messages": HELLO, "max_tokens": 1}
    assert scripted.http.post("/v1/chat/completions", json=body | asked).status_code == 200
    assert scripted.frontend.intake.tokenizer.decode(scripted.requests[-1].prompt) == prompt
    assert (
        scripted.http.post("/v1/chat/completions", json=body | {"reasoning_effort": "x"}).status_code == 400
    )


@pytest.mark.parametrize(
    ("kind", "medium"), [("image_url", "image"), ("input_audio", "audio"), ("video_url", "video")]
)
def test_a_part_that_is_not_text_is_refused_by_name(scripted, kind, medium):
    content = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: {"url": "data:,"}}]
    reply = scripted.http.post("/v1/chat/completions", json={"messages": [HELLO[0] | {"content": content}]})
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, "messages") and f"{medium} input" in error["message"]

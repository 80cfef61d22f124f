"""Each family's turn through the front, with markers that are special tokens."""

import re

import pytest

from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.intake import Intake
from tests.support.scripted_front import EOS, ScriptedFront, serving
from tests.support.streams import events, joined, without_blanks

IDS = {"mistral": "[A-Za-z0-9]{9}", "kimi_k2": r"functions\.f:4|functions\.g-2:5"}


@pytest.fixture(scope="module")
def special_folder(tmp_path_factory, byte_tokenizer, marker_tokens):
    folder = tmp_path_factory.mktemp("special")
    byte_tokenizer(marker_tokens).save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ tools | length }}{{ messages[0].content }}")
    return folder


def test_a_stream_and_a_whole_answer_have_the_calls(special_folder, sample):
    front = FrontOptions(
        api_key=None, tool_call_parser=sample.parser, reasoning_parser=sample.reasoning_parser
    )
    scripted = ScriptedFront(Intake(special_folder, front), front)
    scripted.script = [*scripted.frontend.intake.tokenizer.encode(sample.text).token_ids, EOS]
    scripted.sizes = [1, 9]
    body = {"messages": [{"role": "user", "content": sample.prompt}], "tools": sample.tools, "seed": 1}
    with serving(scripted) as http:
        [choice] = http.post("/v1/chat/completions", json=body).json()["choices"]
        chunks = events(http.post("/v1/chat/completions", json=body | {"stream": True}))
    assert joined(chunks) == [without_blanks(choice)]
    message = choice["message"]
    assert (message["reasoning"], message["content"], choice["finish_reason"]) == ("Hm.", None, "tool_calls")
    calls = {call["id"]: call["function"] for call in message["tool_calls"]}
    assert [(call["name"], call["arguments"]) for call in calls.values()] == sample.calls
    assert all(re.fullmatch(IDS.get(sample.parser, "call_[0-9a-f]{24}"), each) for each in calls)

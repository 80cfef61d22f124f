"""Defaults, templates and grammars, which HTTP and `LLM` share."""

import json
import pickle

import pytest
from llguidance import LLMatcher

from samebits import RequestError, SamplingParams, StartupError
from samebits.cluster.assistant.formats import CALL_FORMATS
from samebits.cluster.assistant.lark import schema_part
from samebits.cluster.assistant.tools import tool_use
from samebits.cluster.assistant.turn import Turn
from samebits.cluster.http.bodies import ChatBody
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.intake import Intake
from samebits.deploy.offline.outputs import Logprob, Tables
from samebits.workers.checkpoints.locate import locate
from samebits.workers.grammars import load_vocabulary
from samebits.workers.messages import TokenLogprobs
from tests.support.checkpoints import SMOLLM2
from tests.support.scripted_front import EOS, INFO

HELLO = [{"role": "user", "content": "Hello"}]


def test_the_models_defaults_yield_to_the_flag_and_to_the_request(tmp_path):
    saved = {
        "temperature": 0.6,
        "top_p": 0.95,
        "top_k": 20,
        "min_p": None,
        "max_new_tokens": 50,
        "do_sample": True,
    }
    (tmp_path / "generation_config.json").write_bytes(json.dumps(saved).encode("utf-8-sig"))

    def resolved(given, **options):
        intake = Intake(tmp_path, FrontOptions(skip_tokenizer_init=True, **options))
        params = ChatBody(messages=HELLO, **given).sampling_params(intake)
        sampling = intake.open([intake.prompt([5])], [params], INFO)[0][0].request.sampling
        return sampling.temperature, sampling.top_p, sampling.top_k, sampling.max_tokens

    assert resolved({"temperature": None}) == (0.6, 0.95, 20, 50)
    assert resolved({"temperature": 0, "top_k": -1, "max_tokens": 99}) == (0, 0.95, 0, 99)
    assert resolved({}, override_generation_config={"top_p": 0.5, "top_k": None}) == (0.6, 0.5, 0, 50)
    assert resolved({}, generation_config="vllm") == (1, 1, 0, INFO.max_model_len - 1)
    for bad in ({"top_p": 2}, {"temperature": "hot"}, {"num_beams": 2}):
        with pytest.raises(StartupError, match=next(iter(bad))):
            resolved({}, override_generation_config=bad)


@pytest.mark.parametrize("bad", [{"repetition_penalty": 2000}, {"temperature": 2e6}], ids=str)
def test_a_default_that_no_request_could_use_is_refused_at_the_start(bad, tmp_path):
    [name] = bad
    with pytest.raises(StartupError, match=f"{name} in --override-generation-config must be a number from"):
        Intake(None, FrontOptions(override_generation_config=bad))
    (tmp_path / "generation_config.json").write_text(json.dumps(bad))
    with pytest.raises(StartupError, match=f"{name} in generation_config.json must be a number from"):
        Intake(tmp_path, FrontOptions(skip_tokenizer_init=True))
    Intake(tmp_path, FrontOptions(skip_tokenizer_init=True, override_generation_config={name: 1000}))


@pytest.mark.parametrize("top_k", [-1, 2**70])
def test_a_default_top_k_may_keep_every_token(top_k):
    intake = Intake(None, FrontOptions(override_generation_config={"top_k": top_k}))
    [[answer]] = intake.open([intake.prompt([5])], [intake.default_params()], INFO)
    assert answer.request.sampling.top_k == 0


@pytest.mark.parametrize(
    "bad",
    [
        {"tool_call_parser": "x"},
        {"reasoning_parser": "x"},
        {"enable_auto_tool_choice": True},
        {"max_body_bytes": 0},
        {"api_key": " \n"},
        {"api_key": "two\nlines"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(StartupError, match="--" + next(iter(bad)).replace("_", "-")):
        FrontOptions(**bad)


def test_a_template_of_ones_own_is_read_or_refused_with_the_cause(folder, tmp_path):
    path, source = tmp_path / "own.jinja", "{{ greeting }} {{ messages[0].role }}"
    path.write_bytes(source.encode("utf-8-sig"))
    for given in (path, source):
        intake = Intake(
            folder, FrontOptions(chat_template=given, default_chat_template_kwargs={"greeting": "Hi"})
        )
        assert intake.chat_prompt([{"role": "developer", "content": ""}], True, None).text == "Hi system"
    assert intake.chat_prompt(HELLO, True, {"greeting": "Ho"}).text == "Ho user"
    for content, cause in ((source.encode("utf-16"), "UTF-8"), (b"", "no Jinja"), (b"\n{% if %}", "Line 2")):
        path.write_bytes(content)
        with pytest.raises(StartupError, match=cause):
            Intake(folder, FrontOptions(chat_template=path))
    with pytest.raises(StartupError, match="No such file"):
        Intake(folder, FrontOptions(chat_template=tmp_path / "missing.jinja"))


def test_a_template_may_take_a_calls_arguments_as_text(folder):
    intake = Intake(
        folder, FrontOptions(chat_template="{{ '(' + messages[0].tool_calls[0].function.arguments }}")
    )
    call = {"function": {"name": "f", "arguments": '{"a":1}'}}
    assert intake.chat_prompt([{"role": "assistant", "tool_calls": [call]}], True, None).text == '({"a":1}'


def test_the_last_message_can_be_continued_and_a_prompt_truncated(folder):
    intake, messages = Intake(folder), [*HELLO, {"role": "assistant", "content": "Hello "}]
    prompt = intake.chat_prompt(messages, False, None, continue_final_message=True)
    assert prompt.text.endswith("<|im_start|>assistant\nHello ")
    with pytest.raises(RequestError, match="`continue_final_message` beside"):
        intake.chat_prompt(messages, False, {"continue_final_message": True})
    [[answer]] = intake.open([prompt], [SamplingParams(truncate_prompt_tokens=3)], INFO)
    assert answer.request.prompt == prompt.token_ids[-3:]
    with pytest.raises(RequestError, match="maximum context length is 2 tokens"):
        intake.prompt("a" * 129, context=2)


@pytest.fixture(scope="module", params=["markers as tokens", "markers spelled out"])
def accepts(request, folder):
    source = folder if request.param == "markers as tokens" else locate(SMOLLM2, weights=False)
    tokenizer = Intake(source).tokenizer
    vocabulary = load_vocabulary((source / "tokenizer.json").read_text("utf-8"), INFO.vocab_size, [EOS])

    def accepts(turn, content, text):
        matcher = LLMatcher(vocabulary, turn.grammar(content, tokenizer.added_ids), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher.consume_tokens(tokenizer.encode(text).token_ids) and matcher.is_accepting()

    return accepts


def test_a_grammar_leaves_reasoning_free(accepts):
    number = schema_part({"type": "integer"})
    assert accepts(Turn("begun"), number, "Is a < b?\n</think>\n\n7")
    assert accepts(Turn("maybe"), number, "<think>\nHm.\n</think>7")
    assert accepts(Turn("maybe"), number, "7")
    assert not accepts(Turn("begun"), number, "7")
    assert not accepts(Turn("begun"), number, "Hm.</think>seven")
    assert not accepts(Turn("never"), number, "<think></think>7")


@pytest.mark.parametrize("parser", ["hermes", "deepseek_v3", "deepseek_v31", "granite"])
def test_a_grammar_holds_calls_to_each_familys_form(accepts, parser):
    form, schema = CALL_FORMATS[parser], {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
    tools = [{"function": {"name": "f", "parameters": schema, "strict": True}}]

    def turn(choice, parallel=True):
        return Turn("maybe", tool_use(tools, choice, parallel, parser))

    def calls(*arguments, name="f"):
        if parser == "granite":
            listed = ", ".join(f'{{"name": "{name}", "arguments": {text}}}' for text in arguments)
            return f"<tool_call>[{listed}]"
        each = [form.opener + form.head % name + text + form.tail + form.closer for text in arguments]
        return form.between.join(each).join(form.section or ("", ""))

    good = '{"a": 1}'
    assert accepts(turn("required"), None, "<think>Hm.</think>\n\n" + calls(good, good))
    assert not accepts(turn("required", parallel=False), None, calls(good, good))
    assert not accepts(turn("required"), None, calls(good, name="g"))
    assert not accepts(turn("required"), None, "No.")
    assert accepts(turn("auto"), None, "No.")
    assert accepts(turn("auto"), None, "Well.\n" + calls(good))
    assert not accepts(turn("auto"), None, "Well.\n" + calls('{"a": "1"}'))
    number = schema_part({"type": "integer"})
    assert [accepts(turn("auto"), number, text) for text in ("7", calls(good), "No.")] == [True, True, False]


def test_logprob_tables_read_like_a_list():
    tables = Tables(
        [4, 5, 6], [None, TokenLogprobs(-2.0, [6], [-1.0]), TokenLogprobs(-1.0, [6], [-1.0])], None
    )
    listed = [None, {5: Logprob(-2.0, None, None), 6: Logprob(-1.0, 1, None)}, {6: Logprob(-1.0, 1, None)}]
    assert (tables, list(tables), tables[-1], tables[1:]) == (listed, listed, listed[-1], listed[1:])
    assert (repr(tables), type(pickle.loads(pickle.dumps(tables)))) == (repr(listed), list)
    assert tables != listed[:2]

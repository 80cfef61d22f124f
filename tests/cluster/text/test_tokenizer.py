import json
import logging
import random
import shutil
import subprocess
import sys
from datetime import date

import pytest
import tokenizers

from samebits import RequestError, StartupError
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.intake import Intake
from samebits.cluster.text.chat import ChatTemplate
from samebits.cluster.text.detokenizer import Detokenizer
from samebits.cluster.text.tokenizer import Tokenizer
from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import GRANITE, SMOLLM2
from tests.support.server import REPOSITORY

HELLO = [{"role": "user", "content": "Hello"}]
CONVERSATIONS = [
    HELLO,
    [
        {"role": "system", "content": "Be <brief> & kind."},
        {"role": "user", "content": "Écris 12345 en 中文 🙂\n\n  "},
        {"role": "assistant", "content": "一二三"},
        {"role": "user", "content": ""},
    ],
]


def decode(tokenizer, token_ids, skip_special_tokens=True):
    detokenizer = Detokenizer(tokenizer, tokenizer.special_ids if skip_special_tokens else set())
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()


@pytest.fixture
def folder(tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(locate(SMOLLM2, weights=False) / name, tmp_path / name)
    return tmp_path


@pytest.mark.parametrize("model", [SMOLLM2, GRANITE])
def test_chat_prompts_equal_those_of_transformers(model):
    from transformers import PreTrainedTokenizerFast

    folder = locate(model, weights=False)
    ours, theirs = Intake(folder), PreTrainedTokenizerFast.from_pretrained(folder)
    tools = [{"type": "function", "function": {"name": "é<b>", "parameters": {}}}]
    for messages in CONVERSATIONS:
        for opened, variables in ((True, {}), (False, {}), (True, {"tools": tools})):
            prompt = ours.chat_prompt(messages, opened, variables)
            options = {"add_generation_prompt": opened, **variables}
            assert prompt.text == theirs.apply_chat_template(messages, tokenize=False, **options)
            assert prompt.token_ids == theirs.apply_chat_template(messages, **options)["input_ids"]


def test_a_template_that_reads_the_clock_warns_unless_the_date_is_pinned(caplog):
    folder = locate(GRANITE, weights=False)
    with caplog.at_level(logging.WARNING):
        pinned = Intake(folder, FrontOptions(chat_template_date=date(2001, 2, 3)))
        assert "February 03, 2001" in pinned.chat_prompt(HELLO, True, None).text
        Intake(locate(SMOLLM2, weights=False))
        assert not caplog.records
        Intake(folder)
    assert "--chat-template-date" in caplog.text


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
    ],
)
def test_a_template_is_sandboxed_and_may_refuse(source, cause):
    with pytest.raises(RequestError, match=cause):
        ChatTemplate(source, {}, None).render(HELLO, True, {})


def test_files_with_a_bom_and_crlf_are_read(folder, intake):
    path = folder / "tokenizer.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    template = "{% generation %}{{ messages[0].content }}{% endgeneration %}!\r\n{{ eos_token }}"
    (folder / "chat_template.jinja").write_bytes(template.encode("utf-8-sig"))
    assert Intake(folder).chat_prompt(HELLO, True, None) == intake.prompt("Hello!\n<|im_end|>")


def test_a_broken_or_missing_tokenizer_is_named(folder):
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(StartupError, match=r"tokenizer\.json cannot be read"):
        Tokenizer(folder)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(StartupError, match="--skip-tokenizer-init"):
        Tokenizer(folder)


def test_add_bos_token_is_obeyed(folder, intake):
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"add_bos_token": True, "bos_token": {"content": "<|im_start|>"}})
    )
    plain = intake.prompt("Hi there").token_ids
    tokenizer = Tokenizer(folder)
    assert tokenizer.encode("Hi there").token_ids == tokenizer.pretrained.encode("Hi there") == [1, *plain]
    assert tokenizer.encode("Hi there", add_special_tokens=False).token_ids == plain


def test_tokenizer_json_is_the_authority(folder):
    text = "Pay 12345 <added>"
    added = {"49152": {"content": "<added>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}), "utf-16")
    tokenizer, library = Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert tokenizer.serialized == (folder / "tokenizer.json").read_text("utf-8")
    assert tokenizer.encode(text).token_ids == library.encode(text).ids != tokenizer.pretrained.encode(text)


@pytest.mark.parametrize("reader", ["GPT2Tokenizer", "Qwen2TokenizerFast"])
def test_a_vocabulary_and_its_merges_are_enough(folder, reader):
    from transformers import AutoTokenizer

    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": reader}))
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(CONVERSATIONS[1])["input_ids"]
    (folder / "merges.txt").write_text(
        (folder / "merges.txt").read_text("utf-8"), "utf-8-sig", newline="\r\n"
    )
    ours = Intake(folder)
    prompt = ours.chat_prompt(CONVERSATIONS[1], False, None)
    assert prompt.token_ids == expected
    assert decode(ours.tokenizer, expected, skip_special_tokens=False) == prompt.text
    assert tokenizers.Tokenizer.from_str(ours.tokenizer.serialized).encode(prompt.text).ids == expected
    (folder / "tokenizer_config.json").write_text("{}")
    with pytest.raises(StartupError, match="tokenizer_class"):
        Tokenizer(folder)


def test_the_front_imports_no_torch_and_runs_no_code_of_the_checkpoints(folder):
    (folder / "own.py").write_text("raise SystemExit('ran')")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    script = """
import pathlib, sys
from samebits.cluster.requests.intake import Intake

assert "transformers" not in sys.modules
Intake(pathlib.Path(sys.argv[1])).chat_prompt([{"role": "user", "content": "Hi"}], True, None)
print("torch" in sys.modules)
"""
    run = subprocess.run(
        [sys.executable, "-c", script, folder], cwd=REPOSITORY, capture_output=True, text=True
    )
    assert (run.stdout, run.stderr) == ("False\n", "")


@pytest.mark.parametrize("skip", [True, False])
def test_incremental_text_equals_the_librarys(intake, skip):
    library = tokenizers.Tokenizer.from_file(str(locate(SMOLLM2, weights=False) / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(1000):
        # The low ids are special tokens and single bytes; the highest are past the vocabulary.
        token_ids = [rng.randrange(rng.choice([20, 260, 260, 50000])) for _ in range(rng.randrange(12))]
        assert decode(intake.tokenizer, token_ids, skip) == library.decode(token_ids, skip)


def test_sentencepiece_text_keeps_its_leading_space_and_joins_bytes(tmp_path):
    vocabulary = {"▁caf": 0, "<0xC3>": 1, "<0xA9>": 2, "▁noir": 3}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    library.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse()])
    library.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(tmp_path)
    assert decode(tokenizer, [0, 1, 2, 3]) == library.decode([0, 1, 2, 3]) == " café noir"
    assert tokenizer.token_text(1) == "bytes:\\xc3"

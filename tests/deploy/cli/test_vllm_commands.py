import shlex
from importlib import metadata

import pytest

from samebits import StartupError
from samebits.cluster.options.combined import from_flags, from_keywords
from samebits.deploy.cli.commands import parse
from samebits.deploy.cli.vllm_reference import page
from tests.support.server import REPOSITORY

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}


def options(line):
    return from_flags(parse(shlex.split(line)))


def usage_error(line, capsys):
    with pytest.raises(SystemExit) as end:
        parse(shlex.split(line))
    assert end.value.code == 2
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "keywords"),
    [
        (
            "serve --trust-remote-code m -tp 8 -ep",
            {"tensor_parallel_size": 8, "enable_expert_parallel": True},
        ),
        ("serve m --dtype bfloat16 --kv_cache_dtype=auto -pp 1 --enable-chunked-prefill", {}),
        ("serve m --load-format safetensors --distributed-executor-backend ray --no-enable-lora", {}),
        ("serve m -O3 -cc.pass_config.fuse true --cudagraph-capture-sizes 1 2 --no-async-scheduling", {}),
        ("serve --model m --max-model-len 32k", {"max_model_len": 32000}),
        ("bench --model=m --max-model-len 32K", {"max_model_len": 32768}),
        ("serve m --max-model-len auto --max-num-batched-tokens 8.2k", {"max_num_batched_tokens": 8200}),
        ("replay m --max-model-len -1 --dtype auto receipts", {}),
        ("run-batch -iin.jsonl -o out --model m", {}),
        ("serve --served-model-name a m", {"served_model_name": "a"}),
        ("serve m --served-model-name a b --seed 0", {"served_model_name": ["a", "b"], "seed": 0}),
        ("serve m -sc.method ngram -sc.num_speculative_tokens=4", {"speculative_config": NGRAM}),
        (
            "serve --default_chat_template_kwargs.enable_thinking false m",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
    ],
)
def test_vllms_commands_are_read(line, keywords):
    assert options(line) == from_keywords("m", **keywords)


def test_one_message_names_every_flag_that_is_refused():
    with pytest.raises(StartupError) as refusal:
        options("serve m -pp 2 --kv-cache-dtype fp8 --headless --load-format gguf")
    flags = [
        "--pipeline-parallel-size",
        "--kv-cache-dtype",
        "--headless",
        "--load-format",
    ]
    assert [line.split()[1] for line in str(refusal.value).splitlines()[1:]] == flags


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("serve", "required: MODEL"),
        ("serve m --model n", "two models"),
        ("serve m --max-model-len 1.5K", "--max-model-len"),
        ("serve m --trust-remote", "unrecognized"),
        ("serve m --config absent.yaml", "No such file"),
    ],
)
def test_a_wrong_command_is_a_usage_error(line, cause, capsys):
    assert cause in usage_error(line, capsys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_come_from_a_file_and_the_command_line_wins(tmp_path, encoding):
    lines = [
        "model: m",
        "max-model-len: 4k",
        "max_num_seqs: 3",
        "served-model-name: [1.10]",
        "api-key: 0123",
        "no-enable-prefix-caching: true",
        "invariant: false",
        "disable-log-stats: false",
        "block-size:",
        "chat-template-date: 2001-02-03",
        "speculative-config: {method: ngram, num_speculative_tokens: 4}",
        "input-file: in.jsonl",
        "cudagraph-capture-sizes: [1, 2]",
    ]
    (path := tmp_path / "flags.yaml").write_text("\n".join(lines), encoding, newline="\r\n")
    keywords = {"max_model_len": 4000, "max_num_seqs": 3, "served_model_name": "1.10", "api_key": "0123"}
    keywords |= {"enable_prefix_caching": False, "invariant": False, "speculative_config": NGRAM}
    keywords |= {"chat_template_date": "2001-02-03"}
    assert options(f"run-batch --config {path} -o out") == from_keywords("m", **keywords)
    assert options(f"run-batch n --max-num-seqs 5 --invariant --config={path} -o out") == from_keywords(
        "n", **keywords | {"max_num_seqs": 5, "invariant": True}
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"prot: 1\nhots: false", "no flags of `samebits serve`: prot, hots."),
        (b"- port", "a line for each flag"),
        (b"port: 1\napi-key: hunter2: x", "not valid YAML in UTF-8 (line 2"),
        (b"host: \xe9", "not valid YAML in UTF-8"),
        (b"api-key: [a, hunter2]", "takes one value"),
        (b"enforce-eager: maybe", "true or false"),
    ],
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, capsys, content, cause):
    (path := tmp_path / "flags.yaml").write_bytes(content)
    message = usage_error(f"serve m --config {path}", capsys)
    assert cause in message and "hunter2" not in message


def test_the_version_names_the_release_and_the_arithmetic(capsys, monkeypatch):
    monkeypatch.setattr(metadata, "version", {"samebits": "7.8.9"}.get)
    with pytest.raises(SystemExit, match="0"):
        parse(["--version"])
    assert capsys.readouterr().out == "samebits 7.8.9, arithmetic 1\n"


def test_the_page_is_current():
    assert (REPOSITORY / "docs/reference/vllm.md").read_text() == page() + "\n", "run `make docs`"

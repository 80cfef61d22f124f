"""What comes from an option's one declaration."""

import argparse
from dataclasses import dataclass, fields

import pytest

from samebits import StartupError
from samebits.cluster.options.combined import OPTIONS, from_keywords
from samebits.deploy.batch.command import settings_of
from samebits.deploy.cli.commands import parse
from samebits.deploy.cli.flags import GROUPS, add_flag
from samebits.deploy.cli.reference import page
from samebits.workers.config import EngineConfig
from samebits.workers.options import check_options, option, options_of, whole
from tests.support.server import REPOSITORY


def test_one_declaration_gives_a_flag_its_help_and_a_check():
    @dataclass
    class Holder:
        swap_space: int = option(4, "Up to 100% of `this`.", kind=whole(0, 8), short="-s")

    parser = argparse.ArgumentParser()
    add_flag(parser, *options_of(Holder))
    assert [parser.parse_args(words).swap_space for words in ([], ["--swap-space=0"], ["-s", "8"])] == [
        None,
        0,
        8,
    ]
    assert "Up to 100% of this. (default: 4)" in " ".join(parser.format_help().split())
    check_options(Holder())
    with pytest.raises(StartupError, match="--swap-space must be a whole number from 0 to 8, not 9"):
        check_options(Holder(9))


def test_every_field_is_declared_under_a_name_of_its_own():
    assert [each.name for holder in GROUPS for each in fields(holder)] == ["model", *OPTIONS]


def test_the_reference_is_current():
    assert (REPOSITORY / "docs/reference/options.md").read_text() == page() + "\n", "run `make docs`"


def test_help_shows_defaults_and_nothing_shows_the_key(monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    with pytest.raises(SystemExit):
        parse(["serve", "--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "(default: 256)" in text and "(default: 0.9)" in text
    options = from_keywords("m")
    assert options.front.api_key == "hunter2"
    with pytest.raises(StartupError) as refusal:
        from_keywords("m", api_key="hunter2\nmore")
    assert "hunter2" not in text + page() + repr(options) + str(refusal.value)


def test_the_engines_constructor_ignores_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    assert EngineConfig(model="m").invariant and not from_keywords("m").engine.invariant


def test_a_batch_records_the_released_settings_in_their_order():
    settings = {
        "chat_template": "{{ messages }}",
        "chat_template_date": "2001-02-03",
        "default_chat_template_kwargs": {"a": 1},
        "generation_config": "vllm",
        "logprobs_mode": "processed_logprobs",
        "override_generation_config": {"top_k": 2},
        "reasoning_parser": "qwen3",
        "skip_tokenizer_init": True,
        "tool_call_parser": "hermes",
    }
    options = from_keywords("m", invariant=True, max_num_seqs=3, hang_timeout=5, **settings)
    assert list(settings_of(options).items()) == list(settings.items())

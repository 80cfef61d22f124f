"""Fingerprints and token ids: if one moves, the answers and receipts that users keep no longer hold."""

import json
from pathlib import Path

import pytest

from samebits import LLM, SamplingParams
from tests.support.checkpoints import tiny_checkpoint

DATA = Path(__file__).with_name("data")
FINGERPRINTS = json.loads((DATA / "fingerprints.json").read_text())
PROMPTS = json.loads((DATA / "prompts.json").read_text())
TOKEN_IDS = json.loads((DATA / "token_ids.json").read_text())


def fingerprint(family):
    small = {"max_model_len": 16, "max_num_seqs": 1, "max_num_batched_tokens": 16}  # for a short warm-up
    with LLM(tiny_checkpoint(family), device="cpu", skip_tokenizer_init=True, **small) as llm:
        return llm.info.fingerprint


def token_ids(folder):
    params = SamplingParams(max_tokens=1)
    with LLM(folder, device="cpu", load_format="dummy", chat_template_date="2025-01-02") as llm:
        results = {name: llm.generate(text, params) for name, text in PROMPTS["texts"].items()}
        results |= {name: llm.chat(**chat, sampling_params=params) for name, chat in PROMPTS["chats"].items()}
    return {name: result.prompt_token_ids for name, [result] in results.items()}


@pytest.mark.parametrize("family", FINGERPRINTS)
def test_a_family_keeps_its_fingerprint(family):
    assert fingerprint(family) == FINGERPRINTS[family]


@pytest.mark.parametrize("model", TOKEN_IDS)
def test_texts_and_chats_keep_their_token_ids(model, text_model):
    assert token_ids(text_model(model)) == TOKEN_IDS[model]

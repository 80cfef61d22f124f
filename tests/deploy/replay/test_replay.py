"""Receipts from `LLM`, replayed."""

import json
import shutil
from dataclasses import replace

import pytest

from samebits import LLM, RequestError, SamplingParams, StructuredOutputsParams
from samebits.deploy.cli import commands
from samebits.workers.checkpoints.locate import locate
from samebits.workers.execution.runner import Runner
from tests.support.checkpoints import SMOLLM2, edit_config, tiny_checkpoint
from tests.support.looped_backend import add_looped_cpu_backend
from tests.support.receipt_files import replay, with_another_token, with_sampling
from tests.support.record_receipts import PENALTIES

DUMMY = "--load-format", "dummy"
WORDS = StructuredOutputsParams(regex="([a-z]{2,9} ){12}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model without weights, and with SmolLM2's tokenizer."""
    folder = tmp_path_factory.mktemp("model")
    shutil.copyfile(locate(SMOLLM2, weights=False) / "tokenizer.json", folder / "tokenizer.json")
    shutil.copyfile(tiny_checkpoint("llama") / "config.json", folder / "config.json")
    edit_config(folder, vocab_size=49152, hidden_size=32, num_hidden_layers=1)
    return folder


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu", load_format="dummy") as opened:
        yield opened


def answer(llm, prompt="Hello there", **given):
    params = SamplingParams(**{"seed": 1, "max_tokens": 8, "return_receipt": True} | given)
    return llm.generate([prompt], params)[0].outputs[0]


@pytest.fixture(scope="module")
def receipts(llm):
    plain = answer(llm)
    stop = plain.text[len(plain.text) // 2 :][:4]
    answers = {
        "plain": plain,
        "unseeded": answer(llm, seed=None, logprobs=2, prompt_logprobs=1),
        "stop string": answer(llm, stop=[stop, "\ud800"], max_tokens=None),
        "stop string, too early": answer(llm, stop=stop, min_tokens=7),
        "silent": answer(llm, stop="<|im_start|>", logit_bias={1: 100}),
        "spoken": answer(llm, stop="<|im_start|>", logit_bias={1: 100}, skip_special_tokens=False),
        "stop token": answer(llm, stop_token_ids=plain.token_ids[3:4]),
        "scoring": answer(llm, max_tokens=0, prompt_logprobs=0),
        "grammar": answer(llm, structured_outputs=WORDS, max_tokens=99, min_tokens=3, **PENALTIES),
    }
    lengths = {name: len(each.token_ids) for name, each in answers.items()}
    assert 1 < lengths["stop string"] < lengths["stop string, too early"] == lengths["silent"] == 8
    assert (lengths["spoken"], lengths["stop token"], answers["grammar"].token_ids[-1]) == (1, 4, 2)
    return {name: each.receipt for name, each in answers.items()}


def test_a_receipt_changes_nothing_that_the_user_sees(llm):
    for logprobs in (None, 2):
        with_one, without = (answer(llm, logprobs=logprobs, return_receipt=each) for each in (True, False))
        assert with_one.receipt["token_ids"] == without.token_ids and without.receipt is None
        assert replace(with_one, receipt=None) == without


def test_every_kind_of_answer_replays_in_a_cramped_engine_from_a_file_that_windows_saved(folder, receipts):
    lines = [*receipts.values(), {"response": {"body": {"choices": [{"receipt": receipts["grammar"]}] * 2}}}]
    content = "\r\n\r\n".join(map(json.dumps, lines)).encode("utf-16")
    cramped = "--block-size=4 --max-model-len=48 --num-gpu-blocks-override=12 --max-num-batched-tokens=12"
    result = replay(folder, content, *DUMMY, *cramped.split())
    assert result[:2] == (0, ["11 matched, 0 differed, 0 unchecked."])


def test_each_change_is_found_and_named(folder, receipts):
    plain, grammar, cut = receipts["plain"], receipts["grammar"], receipts["stop string"]
    tokens, cut_at = plain["token_ids"], len(cut["token_ids"])
    illegal = grammar | {"token_ids": [*grammar["token_ids"][:5], 1, *grammar["token_ids"][6:]]}
    changed = [
        (with_another_token(plain, 0), "mismatch. Token 1 of 8 differs"),
        (
            with_another_token(plain, 7),
            f"mismatch. Token 8 of 8 differs: the receipt has id {tokens[7] ^ 1} (",
        ),
        (with_sampling(plain, seed=2), "mismatch. Token 1 of 8 differs"),
        (with_sampling(plain, choice=1), "mismatch. Token 1 of 8 differs"),
        (plain | {"prompt_token_ids": [5, 6]}, "mismatch."),
        (plain | {"logprobs_sha256": "0" * 64}, "mismatch. The tokens are the same, but the bits"),
        (receipts["scoring"] | {"prompt_token_ids": [5, 6]}, "mismatch. The tokens are the same, but"),
        (plain | {"token_ids": tokens[:5]}, "mismatch. Token 6 is missing"),
        (plain | {"token_ids": []}, "mismatch. Token 1 is missing"),
        (cut | {"stop_strings": []}, f"mismatch. Token {cut_at + 1} is missing"),
        (plain | {"stop_strings": cut["stop_strings"]}, f"mismatch. Token {cut_at + 1} of 8 differs"),
        (with_sampling(plain, max_tokens=6), "mismatch. Token 7 of 8 differs: the model's answer has ended"),
        (with_sampling(plain, stop_token_ids=tokens[2:3]), "mismatch. Token 4 of 8 differs"),
        (illegal, "mismatch. Token 6 of "),
        (illegal | {"llguidance": "0.1"}, "cannot check. Its grammar ran on llguidance 0.1"),
        (with_sampling(grammar, grammar="start: ("), "cannot check. The grammar cannot"),
        (plain | {"fingerprint": "fp_" + "0" * 32}, "cannot check. Other weights"),
        (plain | {"token_ids": [10**6]}, "cannot check. The receipt is damaged: token_ids holds 1000000"),
        (with_sampling(plain, top_p=7), "cannot check. The receipt is damaged: top_p must be"),
        (plain | {"prompt_token_ids": [5] * 3000}, "cannot check. It has 3008 tokens"),
    ]
    sound = [grammar, grammar | {"llguidance": "0.1"}]
    status, [*said, summary], _ = replay(folder, [each for each, _ in changed] + sound, *DUMMY)
    for number, (line, (_, start)) in enumerate(zip(said, changed, strict=True), 1):
        assert line.startswith(f"line {number}: {start}")
    assert (status, summary) == (1, "2 matched, 14 differed, 6 unchecked.")


def test_a_file_may_mix_logprobs_modes():
    model, prompt = tiny_checkpoint("llama"), {"prompt_token_ids": [5, 6]}
    with LLM(model, device="cpu", skip_tokenizer_init=True, logprobs_mode="processed_logprobs") as llm:
        receipt = answer(llm, prompt, top_k=2, logprobs=4).receipt
    result = replay(model, [receipt, receipt | {"logprobs_mode": "raw_logprobs"}])
    assert result.lines == [
        "line 2: mismatch. The tokens are the same, but the bits of the logprobs differ.",
        "1 matched, 1 differed, 0 unchecked.",
    ]


@pytest.mark.parametrize("grammar", [None, StructuredOutputsParams(regex="[a-z ]{2000}")])
def test_an_answer_is_replayed_as_a_prefill_in_bounded_chunks(folder, llm, monkeypatch, grammar):
    receipt = answer(llm, max_tokens=70, ignore_eos=True, structured_outputs=grammar, **PENALTIES).receipt
    batches, launch = [], Runner.launch
    monkeypatch.setattr(Runner, "launch", lambda self, batch: batches.append(batch) or launch(self, batch))
    assert replay(folder, [receipt], *DUMMY, "--max-num-batched-tokens", "64").status == 0
    steps = [batch for batch in batches if batch.sequences[0].expected]  # without the warm-up
    assert sum(len(step.token_ids) for step in steps) == len(receipt["prompt_token_ids"]) + 70 - 1
    assert [len(step.drawing) for step in steps] == [1, 1, 33, 33, 2]


def test_no_receipt_is_given_without_invariance():
    with (
        LLM(tiny_checkpoint("llama"), device="cpu", skip_tokenizer_init=True, invariant=False) as llm,
        pytest.raises(RequestError, match="--no-invariant gives up") as refusal,
    ):
        answer(llm, {"prompt_token_ids": [5]})
    assert refusal.value.param == "return_receipt"


def test_the_narrower_tier_neither_gives_nor_checks_receipts(monkeypatch, receipts):
    add_looped_cpu_backend(monkeypatch)
    model = tiny_checkpoint("deepseek_v2")
    with (
        LLM(model, device="cpu", skip_tokenizer_init=True, attention_backend="LOOPED") as llm,
        pytest.raises(RequestError, match="--attention-backend LOOPED gives up"),
    ):
        answer(llm, {"prompt_token_ids": [5]})
    status, _, errors = replay(model, [receipts["plain"]], "--attention-backend", "LOOPED")
    assert status == 2 and "LOOPED gives up" in errors


def test_a_bad_flag_does_not_pass_for_a_mismatch(monkeypatch, capsys):
    monkeypatch.setattr(commands, "_log_to_stderr", lambda: None)
    assert commands.main(["replay", "model", "file", "--max-num-seqs", "0"]) == 2
    assert "--max-num-seqs" in capsys.readouterr().err


@pytest.mark.slow
def test_they_replay_on_two_ranks(folder, receipts, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    lines = [*receipts.values(), with_another_token(receipts["grammar"], 4)]
    status, [said, summary], _ = replay(folder, lines, *DUMMY, "-tp", "2")
    assert (status, summary) == (1, "9 matched, 1 differed, 0 unchecked.") and "Token 5 of" in said


def test_bad_words_and_allowed_tokens_are_in_a_receipt_and_bind_a_grammar_too(llm, folder):
    def ids(*texts):
        return [llm.get_tokenizer().encode(text, add_special_tokens=False) for text in texts]

    [[cat], [spaced], [dog], [end]] = ids("cat", " cat", "dog", "<|im_end|>")
    few = {"allowed_token_ids": [cat, spaced, dog], "max_tokens": 20, "temperature": 50}
    assert set(answer(llm, **few).token_ids) == {cat, spaced, dog}
    plain = answer(llm, **few, bad_words=["cat"])
    assert plain.token_ids == [dog] * 20
    pets = {"structured_outputs": StructuredOutputsParams(regex="(cat|dog){5}"), "bad_words": ["dog"]}
    guided = answer(llm, **pets, **few | {"allowed_token_ids": [cat, dog, end]})
    assert guided.token_ids == [cat] * 5 + [end]
    assert answer(llm, **pets, allowed_token_ids=[dog, end]).finish_reason == "error"

    assert plain.receipt["samebits_receipt"] == 2
    assert plain.receipt["sampling"]["bad_words_token_ids"] == sorted([[cat], [spaced]])
    lines = [plain.receipt, guided.receipt, with_sampling(plain.receipt, bad_words_token_ids=[])]
    status, said, _ = replay(folder, lines, *DUMMY)
    assert (status, said[0][:16], said[-1]) == (1, "line 3: mismatch", "2 matched, 1 differed, 0 unchecked.")

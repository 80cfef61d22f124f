"""Receipts that depend on each rule of the sampler. A CPU recorded them, and they are never made again."""

import inspect
import sys
import textwrap
from pathlib import Path

import pytest

from samebits.workers.execution import restrictions
from samebits.workers.execution.masks import Masks
from samebits.workers.execution.penalties import Penalties
from samebits.workers.execution.sampling import Draws
from samebits.workers.scheduling import sampling_state
from samebits.workers.scheduling.sampling_state import TokenCounts
from tests.support.receipt_files import read, replay, with_sampling, write_byte_tokenizer
from tests.support.record_receipts import SAMPLER, model_of

RECEIPTS = read(Path(__file__).with_name("receipts") / f"{SAMPLER}.jsonl")
# The value at which each parameter does nothing.
NEUTRAL = {
    "seed": 0,
    "choice": 0,
    "min_tokens": 0,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "logit_bias": [],
    "stop_token_ids": [],
    "grammar": None,
    "allowed_token_ids": [],
    "bad_words_token_ids": [],
}
_DRAW = "tokens = kernels.draw(logits, bits, truncation)"
_BIASES, _PENALTIES = "biases.apply(logits, inputs)", "penalties.apply(logits, inputs)"
# The rules that no parameter turns off, each with the edit of the source that removes it.
RULES = {
    "a negative logit is multiplied": (Penalties, "apply", "values * repetition", "values / repetition"),
    "a positive logit is divided": (Penalties, "apply", "values / repetition", "values * repetition"),
    "frequency counts repeats": (Penalties, "apply", "* counts.float()", "* (counts > 0).float()"),
    "presence counts once": (Penalties, "apply", "(counts > 0).float()", "counts.float()"),
    "presence spares the prompt": (Penalties, "apply", "(counts > 0).float()", "1"),
    "repetition counts the prompt": (TokenCounts, "__init__", "dict.fromkeys(prompt) if", "() if"),
    "biases come before penalties": (
        Draws,
        "launch",
        f"{_BIASES}\n        {_PENALTIES}",
        f"{_PENALTIES}; {_BIASES}",
    ),
    "raw logprobs come before both": (Draws, "launch", "logits.clone()", "logits"),
    "the bits follow the position": (Draws, "__init__", "batch.drawn_positions", "0 * settings['seed']"),
    "top-p draws again": (
        Draws,
        "launch",
        _DRAW,
        "tokens = kernels.draw(kernels.truncate(logits, truncation) if truncation else logits, bits, None)",
    ),
    "a tie goes to the lower id": (
        Draws,
        "launch",
        _DRAW,
        f"{_DRAW}; last = logits.shape[1] - 1 - logits.flip(1).argmax(1); "
        "tokens = (last if bits is None else torch.where(bits == GREEDY, last, tokens)).int()",
    ),
    "a low temperature is greedy": (sampling_state, "MIN_TEMPERATURE", None, 1e-9),
    "its threshold is compared in fp64": (sampling_state, "MIN_TEMPERATURE", None, 1.0000001e-5),
    "a bad word must start in the answer": (restrictions, "_recent", "max(sequence.prompt_length,", "max(0,"),
    "a longer bad word counts": (restrictions, "allowed_bits", " or recent[-len(start) :] == start", ""),
    "min_tokens gives way to a grammar": (Masks, "_allowed", "if going_on.any():", "if True:"),
}


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    write_byte_tokenizer(folder)
    return lambda receipts, *flags: replay(model_of(SAMPLER), receipts, "--tokenizer", folder, *flags)


def check_all(check, *flags):
    """Each receipt as it is, and for each parameter the first two that use it, without it."""
    removed = []
    for name, neutral in NEUTRAL.items():
        users = [each for each in RECEIPTS if each["sampling"].get(name, neutral) != neutral]
        removed += [(name, with_sampling(each, **{name: neutral})) for each in users[:2]]
    status, [*said, _], _ = check([*RECEIPTS, *(receipt for _, receipt in removed)], *flags)
    failed = [int(line.split(":")[0].removeprefix("line ")) - 1 - len(RECEIPTS) for line in said]
    assert status == 1 and min(failed) >= 0 and all(": mismatch. Token " in line for line in said), said
    assert {removed[index][0] for index in failed} == NEUTRAL.keys()


def test_they_replay_and_one_fails_without_each_parameter(check):
    reporting = {"max_tokens", "logprobs", "prompt_logprobs"}
    assert {name for each in RECEIPTS for name in each["sampling"]} == NEUTRAL.keys() | reporting
    assert sum(len(each["token_ids"]) > 64 for each in RECEIPTS) >= 10
    check_all(check)


@pytest.mark.gpu
def test_a_gpu_gives_the_same(check):
    check_all(check, "--device", "cuda", "--max-num-seqs", "8", "--enforce-eager")


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_one_fails_without_each_other_rule(check, monkeypatch, rule):
    owner, name, old, new = RULES[rule]
    if old is not None:
        function = getattr(owner, name)
        source, made = textwrap.dedent(inspect.getsource(function)), {}
        assert source.count(old) == 1
        exec(source.replace(old, new), vars(sys.modules[function.__module__]), made)
        new = made[name]
    monkeypatch.setattr(owner, name, new)
    if name == "allowed_bits":
        monkeypatch.setattr(sys.modules[Masks.__module__], name, new)
    status, [*said, summary], errors = check(RECEIPTS)
    assert "matched" in summary and 0 < len(said) < len(RECEIPTS), errors
    assert status == (2 if owner is Masks else 1), said  # with no token left, the answer is an error

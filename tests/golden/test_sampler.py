"""Receipts that depend on each rule of the sampler. A CPU recorded them, and they are never made again."""

import inspect
import sys
import textwrap
from pathlib import Path

import pytest

from samebits.cluster.text.detokenizer import Detokenizer
from samebits.cluster.text.stops import StopFilter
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
_BIASES, _PENALTIES = "biases.apply(edited, inputs)", "penalties.apply(edited, inputs)"
_REPETITION = "values = torch.where(values > 0, values / repetition, values * repetition)"
_FREQUENCY = "values = values - frequency * counts.float()"
_PRESENCE = "values = values - presence * (counts > 0).float()"
_REPORTED, _DRAWN = "reported = raw", 'return {"tokens": tokens} |'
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
    "repetition comes before frequency": (
        Penalties,
        "apply",
        f"{_REPETITION}\n    {_FREQUENCY}",
        f"{_FREQUENCY}; {_REPETITION}",
    ),
    "frequency comes before presence": (
        Penalties,
        "apply",
        f"{_FREQUENCY}\n    {_PRESENCE}",
        f"{_PRESENCE}; {_FREQUENCY}",
    ),
    "repetition counts a token once": (
        Penalties,
        "apply",
        _REPETITION,
        f"repetition = repetition ** counts.clamp(min=1); {_REPETITION}",
    ),
    "raw logprobs come before all edits": (Draws, "_draw", _REPORTED, "reported = logits"),
    "processed logprobs come after them": (Draws, "_draw", "if self._processed:", "if False:"),
    "the bits follow the position": (Draws, "__init__", "batch.drawn_positions", "0 * settings['seed']"),
    "top-p draws again": (
        Draws,
        "_draw",
        _REPORTED,
        f"{_REPORTED}; logits = kernels.truncate(logits, truncation) if truncation else logits; "
        "truncation = None",
    ),
    "a tie goes to the lower id": (
        Draws,
        "_draw",
        _DRAWN,
        "last = logits.shape[1] - 1 - logits.flip(1).argmax(1); "
        f"tokens = (last if bits is None else torch.where(bits == GREEDY, last, tokens)).int(); {_DRAWN}",
    ),
    "a low temperature is greedy": (sampling_state, "MIN_TEMPERATURE", None, 1e-9),
    "its threshold is compared in fp64": (sampling_state, "MIN_TEMPERATURE", None, 1.0000001e-5),
    "a bad word must start in the answer": (restrictions, "_recent", "max(sequence.prompt_length,", "max(0,"),
    "a longer bad word counts": (restrictions, "allowed_bits", " or recent[-len(start) :] == start", ""),
    "min_tokens gives way to a grammar": (Masks, "_allowed", "if going_on.any():", "if True:"),
    "min_tokens holds back a grammar's end": (Masks, "_allowed", "if going_on.any():", "if False:"),
    "restrictions hold under a grammar": (Masks, "_allowed", "mask &= left[row]", "pass"),
    "a stop string ends the answer": (StopFilter, "add", "if matches:", "if False:"),
    "a stop string waits for min_tokens": (StopFilter, "add", "if armed and", "if"),
    "a stop string spans silent tokens": (Detokenizer, "add", "in self.skipped", "in ()"),
}


def without(rule):
    """What takes the place of the function or constant that holds the rule."""
    owner, name, old, new = RULES[rule]
    function = getattr(owner, name)
    if old is None:
        return new
    source, made = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, rule
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), made)
    return made[name]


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


def test_each_edit_still_fits_the_source():
    for rule, (owner, name, *_) in RULES.items():
        assert without(rule) != getattr(owner, name)


@pytest.mark.slow
@pytest.mark.parametrize("rule", RULES)
def test_one_fails_without_each_other_rule(check, monkeypatch, rule):
    (owner, name, *_), new = RULES[rule], without(rule)
    monkeypatch.setattr(owner, name, new)
    if name == "allowed_bits":
        monkeypatch.setattr(sys.modules[Masks.__module__], name, new)
    status, [*said, summary], errors = check(RECEIPTS)
    assert "matched" in summary and 0 < len(said) < len(RECEIPTS), errors
    no_token_left = rule == "min_tokens gives way to a grammar"  # so the answer is an error
    assert status == (2 if no_token_left else 1), said

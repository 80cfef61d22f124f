"""Whether two answers are equal, and if not, the first cause that their files show."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from samebits.cluster.receipts.receipt import Receipt
from samebits.cluster.receipts.source import Source
from samebits.deploy.batch.json_lines import Json
from samebits.deploy.replay.differences import Difference, differences, shown
from samebits.deploy.replay.verdicts import MATCH, Verdict, match_but, mismatch, unchecked
from samebits.workers.scheduling.sampling_state import MIN_TEMPERATURE

_TOKENS = ("token_ids", "text", "message")
_ENDING = ("finish_reason", "stop_reason")
_LOGPROBS = ("logprobs", "prompt_logprobs")
_NO_LOGPROBS = "the logprobs, since only one file or neither has them; receipts always cover them"


class Side(NamedTuple):
    """One file's answer."""

    receipt: Receipt | None
    choice: Json
    fingerprint: object
    stamp: Json  # of a batch


def compare(a: Side, b: Side) -> Verdict:
    """Equal answers are equal, whatever gave them."""
    shared = [name for name in (*_TOKENS, *_ENDING, *_LOGPROBS) if all(name in each for each in _both(a, b))]
    shared = [name for name in shared if name not in _LOGPROBS or all(each[name] for each in _both(a, b))]
    if not (set(shared) & set(_TOKENS)):
        if all(set(each) & {"text", "message"} for each in _both(a, b)):
            return mismatch("The request: one is a completion, and the other a chat.")
        return unchecked("The two have neither token ids nor text in common to compare.")
    effect = next(_effects(a, b, shared), None)
    if effect is None:
        return MATCH if "logprobs" in shared or (a.receipt and b.receipt) else match_but(_NO_LOGPROBS)
    return mismatch(f"{cause} {effect}" if (cause := next(_causes(a, b), None)) else effect)


def _both(a: Side, b: Side) -> list[Json]:
    """The choices, with a receipt's tokens where they have none."""
    return [({"token_ids": list(s.receipt.token_ids)} if s.receipt else {}) | s.choice for s in (a, b)]


def _effects(a: Side, b: Side, shared: list[str]) -> Iterator[str]:
    left, right = _both(a, b)
    if a.receipt and b.receipt:
        yield from map(_token, differences(a.receipt.token_ids, b.receipt.token_ids))
    for name in shared:
        for each in differences(left[name], right[name], path=(name,)):
            # The first release left out most ranks.
            if not (name == "prompt_logprobs" and each.path[-1] == "rank" and None in each[1:]):
                yield _said(each)
    if a.receipt and b.receipt:
        mine, theirs = ([(s.end, s.logprobs_sha256) for s in r.weight_spans] for r in (a.receipt, b.receipt))
        if mine != theirs:
            yield "The tokens are the same, but the hash of the logprobs differs."


def _token(difference: Difference) -> str:
    (index,), left, right = difference
    mine, theirs = ("has ended" if each is None else f"has id {each}" for each in (left, right))
    return f"Token {int(index) + 1} differs: A {mine}, and B {theirs}."


def _said(difference: Difference) -> str:
    return difference.describe("A has", "B has")


def _causes(a: Side, b: Side) -> Iterator[str]:
    """From the model to the seed. Each one makes those after it beside the point."""
    first, second = a.receipt, b.receipt
    if first and second and first.arithmetic != second.arithmetic:
        yield f"The arithmetic: A has version {first.arithmetic}, and B has {second.arithmetic}."
    sources = (first.source, second.source) if first and second and first.source and second.source else None
    if a.fingerprint and b.fingerprint and a.fingerprint != b.fingerprint:
        yield _other_model(a, b, sources)
    if first and second:
        yield from _of_receipts(first, second, sources, "text" not in a.choice)
    if a.stamp and b.stamp:
        for each in differences(a.stamp.get("settings"), b.stamp.get("settings"), ["return_receipt"]):
            yield f"The configuration: {_said(each._replace(path=('settings', *each.path)))}"
        if a.stamp.get("request") != b.stamp.get("request"):
            yield "The request: its hash differs."
        if not (first and second):
            for each in differences(a.stamp.get("seed"), b.stamp.get("seed"), path=("seed",)):
                yield f"The seed: {_said(each)}"


def _other_model(a: Side, b: Side, sources: tuple[Source, Source] | None) -> str:
    names = f"A has {shown(a.fingerprint)}, and B has {shown(b.fingerprint)}"
    if sources is None:
        return f"The weights or the configuration: {names}."
    if sources[0].configuration_sha256 != sources[1].configuration_sha256:
        return f"The configuration: the models' config.json differ. {names}."
    if sources[0].commit and sources[1].commit and sources[0].commit != sources[1].commit:
        names += f", from the Hub commits {sources[0].commit} and {sources[1].commit}"
    return f"The weights: {names}."


def _of_receipts(a: Receipt, b: Receipt, sources: tuple[Source, Source] | None, chat: bool) -> Iterator[str]:
    def other(name: str) -> bool:
        return sources is not None and len({getattr(each, name) for each in sources} - {None}) > 1

    for each in differences(a.prompt_token_ids, b.prompt_token_ids, path=("prompt_token_ids",)):
        template = chat and other("chat_template_sha256")
        what = "tokenizer" if other("tokenizer_sha256") else "chat template" if template else "prompt"
        yield f"The {what}: {_said(each)}"
    left, right = (asdict(each.sampling) | {"stop": each.stop_strings} for each in (a, b))
    for each in differences(left, right, ["seed"]):
        yield f"A parameter: {_said(each)}"
    if a.sampling.seed != b.sampling.seed and a.sampling.temperature >= MIN_TEMPERATURE:
        yield f"The seed: A has {a.sampling.seed}, and B has {b.sampling.seed}."
    if a.token_ids == b.token_ids and a.logprobs_mode != b.logprobs_mode:
        yield f"The configuration: A has --logprobs-mode {a.logprobs_mode}, and B has {b.logprobs_mode}."
    if a.llguidance != b.llguidance:
        yield f"The configuration: A ran its grammar on llguidance {a.llguidance}, and B on {b.llguidance}."
    if other("tokenizer_sha256"):
        yield "The tokenizer: its hash differs."
    for name in ("reasoning_parser", "tool_call_parser") if sources else ():
        assert sources
        for each in differences(getattr(sources[0], name), getattr(sources[1], name), path=(name,)):
            yield f"The configuration: {_said(each)}"

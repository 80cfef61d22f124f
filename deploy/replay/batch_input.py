"""`--input`: each request has one answer, which is for its prompt and its parameters."""

import sqlite3
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

from samebits.cluster.http.bodies import Body, ChatBody, CompletionBody
from samebits.cluster.http.direct import URLS
from samebits.cluster.http.parsing import validate
from samebits.cluster.receipts.receipt import Receipt
from samebits.cluster.requests.intake import Intake, PromptText
from samebits.cluster.text.tokenizer import Prompt
from samebits.deploy.batch.requests import BadLine, BatchRequest, read_requests
from samebits.deploy.replay.differences import differences, shown
from samebits.deploy.replay.reading import Line
from samebits.deploy.replay.rendering import Asked
from samebits.deploy.replay.scratch import Table
from samebits.deploy.replay.verdicts import MATCH, Verdict, match_but, mismatch, unchecked
from samebits.errors import RequestError
from samebits.workers.messages import EngineInfo

_ANY_LENGTH = 2**31 - 1
_OPEN_LENGTH = "where the server's --max-model-len cut the prompt or the answer, since no request states it"
_OLD_GRAMMAR = "that the grammar is the request's, since an earlier release wrote it in other words"


class BatchInput:
    def __init__(self, path: Path, database: sqlite3.Connection) -> None:
        self.path = path
        self._requests: Table[BatchRequest] = Table(database, "requests")
        self._bad: Table[BadLine] = Table(database, "bad_requests")
        self._answered_on: Table[int] = Table(database, "answered")
        # The first line of each file that cannot be read, and so may hold any id.
        self._unread_request: int | None = None
        self._unread_answer: int | None = None
        for entry in read_requests(path):
            if isinstance(entry, BadLine):
                self._bad.add(entry.line, entry)
                if entry.custom_id is None:
                    self._unread_request = self._unread_request or entry.line
            elif not self._requests.add(entry.custom_id, entry):
                message = f"An earlier line has the `custom_id` {shown(entry.custom_id)}."
                self._bad.add(entry.line, BadLine(entry.line, None, "duplicate_custom_id", message))

    def note_answer(self, line: Line) -> None:
        if line.custom_id is not None:
            self._answered_on.add(line.custom_id, line.number)
        elif not (line.record or line.receipts):
            self._unread_answer = self._unread_answer or line.number

    def unanswered(self) -> Iterator[tuple[int, str | None, Verdict]]:
        """By their lines and ids. Call it once every answer has been noted."""
        for bad in self._bad:
            yield bad.line, bad.custom_id, unchecked(f"It is not a request. {bad.message}")
        for request in self._requests:
            if self._answered_on.get(request.custom_id) is None:
                reason = f"The request {shown(request.custom_id)} has no answer"
                yield request.line, request.custom_id, _missing(reason, self._unread_answer)

    def request_of(self, line: Line) -> BatchRequest | Verdict:
        if line.custom_id is None:
            return unchecked("It has no `custom_id`, so --input cannot say what was asked.")
        if (first := self._answered_on.get(line.custom_id)) != line.number:
            return mismatch(f"The request {shown(line.custom_id)} has an answer on line {first} already.")
        reason = f"No request of {self.path} has the `custom_id` {shown(line.custom_id)}"
        return self._requests.get(line.custom_id) or _missing(reason, self._unread_request)

    def changed_since(self, line: Line) -> bool:
        """Whether the request's hash is not the one that the line was written with."""
        request = self._requests.get(line.custom_id)
        return request is not None and line.stamp.get("request", request.digest) != request.digest


def _missing(reason: str, unread: int | None) -> Verdict:
    if unread:
        return unchecked(f"{reason}, unless it is on line {unread}, which cannot be read.")
    return mismatch(f"{reason}.")


def read_request(request: BatchRequest, intake: Intake, run_seed: int | None) -> list[Asked]:
    """For each answer that it is owed, in their order. Raises RequestError."""
    if request.url not in URLS:
        raise RequestError(f"`url` must be {' or '.join(URLS)}.", "url")
    given = request.body | {"seed": request.seed(run_seed)}
    body: Body = validate(given, CompletionBody) if request.url == URLS[0] else validate(given, ChatBody)
    body.refuse_unknown_fields()
    params, texts = body.sampling_params(intake), body.prompts(intake)
    prompts = [intake.tokenize(each) if isinstance(each, PromptText) else Prompt(each) for each in texts]
    return [
        Asked(body, params, prompt) for prompt in prompts for _ in range(body.answer_count() // len(texts))
    ]


def compare_request(
    asked: Asked, index: int, receipt: Receipt, intake: Intake, info: EngineInfo
) -> tuple[Verdict, Asked]:
    """Also gives what was asked with its prompt truncated. Raises RequestError."""
    params, claimed = asked.params, receipt.sampling
    # The server's context is not known. If the request depends on it, the receipt shows what it was.
    open_ended = params.max_tokens is None or params.truncate_prompt_tokens == -1
    context = len(receipt.prompt_token_ids) + claimed.max_tokens if open_ended else _ANY_LENGTH
    if params.truncate_prompt_tokens != -1:  # a longer prompt is a mismatch, and no fault of the request's
        kept = min(len(asked.prompt.token_ids), params.truncate_prompt_tokens or _ANY_LENGTH)
        context = max(context, kept + 1)
    one = replace(params, n=1, return_receipt=True)
    [[answer]] = intake.open([asked.prompt], [one], replace(info, max_model_len=context))
    assert answer.blank is not None
    cut_prompt = params.truncate_prompt_tokens == -1 and answer.prompt is not asked.prompt
    expected, asked = answer.blank, asked._replace(prompt=answer.prompt)
    sampling, verdict = replace(expected.sampling, choice=index % params.n), MATCH
    if receipt.source is None and claimed.grammar and sampling.grammar not in (None, claimed.grammar):
        sampling, verdict = replace(sampling, grammar=claimed.grammar), match_but(_OLD_GRAMMAR)
    given, wanted = (
        {
            "prompt_token_ids": each.prompt_token_ids,
            "sampling": asdict(its),
            "stop_strings": each.stop_strings,
        }
        for each, its in ((receipt, claimed), (expected, sampling))
    )
    for difference in differences(given, wanted):
        what = "prompt" if difference.path[0] == "prompt_token_ids" else "request"
        cause = difference.describe("the receipt has", "the request gives")
        return mismatch(f"It answers another {what}. {cause}"), asked
    cut_answer = params.max_tokens is None and len(receipt.token_ids) == claimed.max_tokens
    if cut_answer or cut_prompt:
        verdict = match_but(*verdict.notes, _OPEN_LENGTH)
    return verdict, asked

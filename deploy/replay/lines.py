"""The verdicts on a line whose receipts have been recomputed."""

from dataclasses import replace
from functools import partial

from samebits.cluster.assistant.formats import CALL_FORMATS, REASONING_PARSERS
from samebits.cluster.http.bodies import ChatBody
from samebits.cluster.options.combined import OPTIONS, Options
from samebits.cluster.receipts.receipt import Receipt
from samebits.cluster.receipts.source import Source
from samebits.deploy.batch.command import settings_of
from samebits.deploy.batch.json_lines import Json
from samebits.deploy.offline.llm import Host
from samebits.deploy.replay.batch_input import BatchInput, compare_request, read_request
from samebits.deploy.replay.choices import closest_difference, unknown_fields
from samebits.deploy.replay.differences import Difference, shown
from samebits.deploy.replay.envelope import check_envelope
from samebits.deploy.replay.possible_requests import possible_requests
from samebits.deploy.replay.reading import Line
from samebits.deploy.replay.recomputing import Recomputed
from samebits.deploy.replay.rendering import Asked
from samebits.deploy.replay.verdicts import MATCH, Verdict, match_but, mismatch, unchecked, worst
from samebits.errors import RequestError
from samebits.workers.messages import Update

# They decide what a request becomes, so the file under audit is not trusted with them.
_OF_REQUESTS = (
    "chat_template",
    "chat_template_date",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "seed",
    "tokenizer",
    "tokenizer_revision",
)
_NO_SOURCE = "the tokenizer and the chat template, which receipts of the first release do not name"
_NO_REQUEST = "that the prompt and the parameters are those that were sent; --input checks that for a batch"
_OTHER_HASH = "The request's hash is not the one that the batch saw, and a derived seed follows that hash."
_ALONE = "the text, since the receipt stands alone"
_CHUNK = "all but the receipt, since the line is one chunk of a stream"
_NO_TOKENIZER = "the text, the finish reason and the tokens' names, since this replay has no tokenizer"
_NO_TEXT = "the text, which is empty, as from a server without a tokenizer"
_HAD_NO_TOKENIZER = "The file says that its batch had no tokenizer. If so, give --skip-tokenizer-init."
_NO_PARSER = "the message, which needs the server's --reasoning-parser and --tool-call-parser"


class LineChecker:
    """`given` has the user's flags. The host also has the parsers that the file names."""

    def __init__(self, host: Host, given: Options, batch: BatchInput | None) -> None:
        self._host, self._front, self._batch = host, given.front, batch
        self._settings = settings_of(given)
        self._source = host.intake.source or Source()

    def check(self, line: Line, recomputed: list[Recomputed]) -> list[Verdict]:
        """One for each entry. What is wrong with the whole line goes to the first."""
        of_line, requests = self._requests(line, any(each.update for each in recomputed))
        verdicts = []
        for index, ((_, receipt, _), (verdict, update)) in enumerate(
            zip(line.entries, recomputed, strict=True)
        ):
            if isinstance(receipt, Receipt) and update:
                verdict = self._check_answer(
                    line, index, receipt, update, requests[index] if requests else None
                )
                verdict = verdict if receipt.source else worst([verdict, match_but(_NO_SOURCE)])
            verdicts.append(verdict)
        verdicts[0] = worst([verdicts[0], of_line, check_envelope(line)])
        return verdicts

    def _requests(self, line: Line, same_model: bool) -> tuple[Verdict, list[Asked] | None]:
        if self._batch is None:
            return MATCH, None
        if isinstance(request := self._batch.request_of(line), Verdict):
            return request, None
        if not same_model:
            return MATCH, None
        try:
            requests = read_request(request, self._host.intake, self._front.seed)
        except RequestError as error:
            return _refused(error), None
        if len(requests) != len(line.entries):
            return mismatch(
                f"It has {len(line.entries)} choices, and its request asks for {len(requests)}."
            ), None
        return MATCH, requests

    def _check_answer(
        self, line: Line, index: int, receipt: Receipt, update: Update, asked: Asked | None
    ) -> Verdict:
        if asked is None:
            return worst([self._check_choice(line, index, receipt, update, None), match_but(_NO_REQUEST)])
        try:
            verdict, asked = compare_request(asked, index, receipt, self._host.intake, self._host.info)
        except RequestError as error:
            return _refused(error)
        if verdict.kind == "match":
            return worst([verdict, self._check_choice(line, index, receipt, update, asked)])
        if self._batch and self._batch.changed_since(line):
            verdict = mismatch(f"{verdict.reason} {_OTHER_HASH}")
        doubt = self._other_setup(line, receipt, isinstance(asked.body, ChatBody))
        return unchecked(f"{doubt} {verdict.reason}") if doubt else verdict

    def _check_choice(
        self, line: Line, index: int, receipt: Receipt, update: Update, asked: Asked | None
    ) -> Verdict:
        choice, header = line.entries[index].choice, line.response
        if asked is None and (not choice or line.is_delta(index)):
            return match_but(_CHUNK if choice else _ALONE)
        parsers = parsers_of(line, receipt, self._front.reasoning_parser, self._front.tool_call_parser)
        if isinstance(parsers, Verdict):
            return parsers
        if index:  # only the first choice writes the top of a response
            header = {"object": header.get("object")}
        source, own = receipt.source, self._host.intake.tokenizer
        had_none = source.tokenizer_sha256 is None if source else line.settings.get("skip_tokenizer_init")
        if asked and had_none and own:  # the file under audit must not excuse its own texts
            return unchecked(_HAD_NO_TOKENIZER)
        tokenizer = None if had_none and not receipt.stop_strings else own
        eos = self._host.info.eos_token_ids
        possible = partial(
            possible_requests, choice, header, receipt, update, parsers=parsers, end_tokens=eos
        )

        def compare(with_text: bool, without_text: bool = False) -> Difference | None:
            used = tokenizer if with_text else None
            requests = [asked] if asked else possible(used)
            return closest_difference(
                choice, header, requests, receipt, update, used, whole=bool(asked), without_text=without_text
            )

        notes = list(filter(None, [unknown_fields(choice), _NO_TEXT if own and not tokenizer else None]))
        if (found := compare(True)) is None:
            return match_but(*notes)
        if own is None and not had_none and (found := compare(False, without_text=True)) is None:
            return match_but(*notes, _NO_TOKENIZER)
        if not (line.custom_id or "usage" in header or index) and _is_end_of_text(found):
            return match_but(_CHUNK)
        if receipt.source is None and not line.stamp:  # nothing says how its server was started
            if not receipt.stop_strings and compare(False) is None:
                return match_but(*notes, _NO_TEXT)
            if _needs_parsers(choice, parsers) and (found := compare(True, without_text=True)) is None:
                return match_but(*notes, _NO_PARSER)
        reason = found.describe("the file has", "the model's answer gives")
        doubt = self._other_tokenizer(receipt) if tokenizer else None
        return unchecked(f"{doubt} {reason}") if doubt else mismatch(reason)

    def _other_tokenizer(self, receipt: Receipt) -> str | None:
        if receipt.source and receipt.source.tokenizer_sha256 not in (None, self._source.tokenizer_sha256):
            return "The receipt names another tokenizer. Give the server's with --tokenizer."
        return None

    def _other_setup(self, line: Line, receipt: Receipt, chat: bool) -> str | None:
        """What may have turned the same request into another, through no fault of the server's."""
        for name in _OF_REQUESTS if line.stamp else ():
            if (then := line.settings.get(name)) != (now := self._settings.get(name)):
                flag = OPTIONS[name].flag
                return f"For {flag}, the batch had {shown(then)} and this replay has {shown(now)}."
        if (
            chat
            and receipt.source
            and receipt.source.chat_template_sha256 != self._source.chat_template_sha256
        ):
            return "The receipt names another chat template. Give the server's with --chat-template."
        template = self._host.intake.template
        if chat and template and "strftime_now" in template.source and not self._front.chat_template_date:
            return "The chat template writes the date. Give that of the batch with --chat-template-date."
        return self._other_tokenizer(receipt)


def parsers_of(line: Line, receipt: Receipt, reasoning: str | None, calls: str | None) -> Source | Verdict:
    """Those that were given, or else those that the file names. They only divide the text that is checked."""
    named = vars(receipt.source) if receipt.source else line.settings
    parsers = Source(reasoning_parser=reasoning, tool_call_parser=calls)
    for name, known in (("reasoning_parser", REASONING_PARSERS), ("tool_call_parser", CALL_FORMATS)):
        if getattr(parsers, name) is None and (parser := named.get(name)) is not None:
            if not (isinstance(parser, str) and parser in known):
                return unchecked(f"Unknown version: this release has no parser {shown(parser)}.")
            parsers = replace(parsers, **{name: parser})
    return parsers


def _needs_parsers(choice: Json, parsers: Source) -> bool:
    message = choice.get("message")
    return isinstance(message, dict) and bool(
        ("reasoning" in message and not parsers.reasoning_parser)
        or (message.get("tool_calls") and not parsers.tool_call_parser)
    )


def _is_end_of_text(found: Difference) -> bool:
    path, given, whole = found
    return path == ("text",) and isinstance(given, str) and isinstance(whole, str) and whole.endswith(given)


def _refused(error: RequestError) -> Verdict:
    return unchecked(f"This replay cannot read its request. {error}")

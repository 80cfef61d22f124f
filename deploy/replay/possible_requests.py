"""Without its request, an answer may be written as any request with the same receipt could have asked."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

from samebits.cluster.assistant.tools import ToolChoice, tool_use
from samebits.cluster.assistant.turn import Turn, turn_after
from samebits.cluster.http.bodies import Body, ChatBody, CompletionBody
from samebits.cluster.http.token_api import GenerateBody, TokensBody
from samebits.cluster.receipts.receipt import Receipt
from samebits.cluster.receipts.source import Source
from samebits.cluster.requests.params import SamplingParams
from samebits.cluster.text.tokenizer import Prompt, Tokenizer
from samebits.deploy.batch.json_lines import Json
from samebits.deploy.replay.rendering import Asked, render
from samebits.errors import RequestError
from samebits.workers.messages import Update

_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def possible_requests(
    choice: Json,
    header: Json,
    receipt: Receipt,
    update: Update,
    tokenizer: Tokenizer | None,
    parsers: Source,
    end_tokens: tuple[int, ...],
) -> Iterator[Asked]:
    """The most usual comes first. `header` is the top of the response."""
    sampling, plain = receipt.sampling, Prompt(receipt.prompt_token_ids)
    own_stops = [
        token
        for token in sampling.stop_token_ids
        if token not in end_tokens or token == choice.get("stop_reason")  # a request may name those too
    ]
    shared: Json = {"return_token_ids": True}
    if "prompt_logprobs" in choice | header:
        shared["prompt_logprobs"] = sampling.prompt_logprobs
    stops = receipt.stop_strings if tokenizer else ()
    for numbered, keep_stop, skip in product((False, True), (False, True), (True, False)):
        shared["return_tokens_as_token_ids"] = numbered
        params = SamplingParams(
            stop=stops,
            stop_token_ids=own_stops,
            skip_special_tokens=skip,
            include_stop_str_in_output=keep_stop,
        )
        body: Body
        if "message" in choice:
            message = choice["message"] if isinstance(choice["message"], dict) else {}
            body = ChatBody(
                messages=[],
                logprobs=sampling.logprobs is not None,
                include_reasoning=bool(message.get("reasoning") or message.get("reasoning_content")),
                **shared,
            )
            for turn in _turns(message, tokenizer.decode(plain.token_ids) if tokenizer else "", parsers):
                yield Asked(body, params, replace(plain, turn=turn))
        elif header.get("object") == "generation":
            body = TokensBody(logprobs=sampling.logprobs, **shared)
            yield Asked(GenerateBody(token_ids=[], sampling_params=body).flattened(), params, plain)
        else:
            unechoed = Asked(CompletionBody(prompt="", logprobs=sampling.logprobs, **shared), params, plain)
            yield unechoed
            if sampling.logprobs is None or sampling.prompt_logprobs is not None:
                body = unechoed.body.model_copy(update={"echo": True})
                answer = render(unechoed, receipt, update, tokenizer)[0]["text"]
                for prompt in _echoed(choice.get("text"), answer, plain, tokenizer):
                    yield Asked(body, params, prompt)


def _echoed(text: object, answer: str, plain: Prompt, tokenizer: Tokenizer | None) -> Iterator[Prompt]:
    """A prompt that came as text is echoed as it came, and several texts can have the same tokens."""
    for special in (True, False) if tokenizer and isinstance(text, str) else ():
        assert tokenizer and isinstance(text, str)
        with suppress(RequestError):
            prompt = tokenizer.encode(text.removesuffix(answer), special, offsets=True)
            if prompt.token_ids == plain.token_ids:
                yield prompt
    yield plain


def _turns(message: Json, prompt: str, parsers: Source) -> Iterator[Turn]:
    def turn(choice: ToolChoice, parallel: bool = True) -> Turn:
        calls = tool_use(tools, choice, parallel, parsers.tool_call_parser)
        return turn_after(prompt, calls, parsers.reasoning_parser, parsers.tool_call_parser)

    called = _called(message.get("tool_calls"))
    tools = [
        {"function": {"name": name, "parameters": {"properties": properties}}}
        for name, properties in (called or {"unused": {}}).items()
    ]
    with suppress(RequestError):  # no request could have offered a tool of that name
        if not called:
            yield turn("none")
        if called or parsers.tool_call_parser:
            yield turn("required")
            yield turn("required", parallel=False)
        if len(called) == 1:
            yield turn({"type": "function", "function": {"name": next(iter(called))}})
    if called:
        yield turn_after(prompt, None, parsers.reasoning_parser, parsers.tool_call_parser)


def _called(calls: Any) -> dict[str, Json]:
    """The types of each function's arguments. Some formats need them to tell the string "1" from 1."""
    called: dict[str, Json] = {}
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"name": str(name), "arguments": str(text)}}:
                properties = called.setdefault(name, {})
                for key, value in _arguments(text).items():
                    types = properties.setdefault(key, {"type": []})["type"]
                    types.append(_TYPES.get(type(value), "null"))
    return called


def _arguments(text: str) -> Json:
    for ending in ("", "}", '"}'):  # `max_tokens` may have cut the call short
        with suppress(ValueError, RecursionError):
            if isinstance(arguments := json.loads(text + ending), dict):
                return arguments
    return {}

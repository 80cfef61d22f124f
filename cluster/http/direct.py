"""A request answered without HTTP, as a batch job needs it."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from samebits.cluster.http.app import Service
from samebits.cluster.http.bodies import ChatBody, CompletionBody
from samebits.cluster.http.choices import ChatChoices, Choices, CompletionChoices, Json
from samebits.cluster.http.errors import UnknownModelError, explain
from samebits.cluster.http.replies import Reply
from samebits.cluster.text.answer import Answer
from samebits.kernels.errors import RequestError, SamebitsError

URLS = ("/v1/completions", "/v1/chat/completions")


async def answer_body(service: Service, url: str, body: Mapping[str, Any]) -> tuple[int, Json]:
    """The status and the body that a POST to `url` would get. A full queue does not refuse it."""
    try:
        return 200, json.loads(await _answer(service, url, body))
    except SamebitsError as error:
        response = explain(error)
        return response.status_code, json.loads(bytes(response.body))


async def _answer(service: Service, url: str, given: Mapping[str, Any]) -> bytes:
    if url not in URLS:
        raise RequestError(f"`url` must be {' or '.join(URLS)}, not {url!r}.", "url")
    try:
        body = (CompletionBody if url == URLS[0] else ChatBody).model_validate(given)
    except ValidationError as error:
        fault = error.errors()[0]
        param = str(fault["loc"][0]) if fault["loc"] else None
        raise RequestError(f"`{param}` is malformed: {fault['msg']}.", param) from None
    if body.stream:
        raise RequestError("A batch cannot stream. Leave `stream` out.", "stream")
    if body.model and body.model != service.served_name:
        raise UnknownModelError(f"The model {body.model!r} is not served here.", "model")
    intake, router = service.intake, service.router

    def open_answers() -> tuple[Choices, list[Answer]]:
        choices: Choices
        if isinstance(body, CompletionBody):
            prompts = [intake.prompt(each, body.add_special_tokens) for each in body.prompts()]
            choices = CompletionChoices(body, intake.tokenizer)
        else:
            variables = body.chat_template_kwargs
            prompts = [intake.chat_prompt(body.messages, body.add_generation_prompt, variables)]
            choices = ChatChoices(body, intake.tokenizer)
        opened = intake.open(prompts, [body.sampling_params()] * len(prompts), router.info)
        return choices, [answer for each in opened for answer in each]

    choices, answers = await asyncio.to_thread(open_answers)
    ticket = router.submit(answers, body.invariant)
    try:
        return await Reply(ticket, choices, service.served_name, router.info.fingerprint).whole()
    finally:
        router.release(ticket)

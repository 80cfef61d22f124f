"""A request answered without HTTP, as a batch job needs it."""

import json
import sys
from collections.abc import Mapping
from typing import Any

from samebits.cluster.http.bodies import ChatBody, CompletionBody
from samebits.cluster.http.budget import MemoryBudget
from samebits.cluster.http.choices import Json
from samebits.cluster.http.errors import explain
from samebits.cluster.http.exchange import Exchange
from samebits.cluster.http.frontend import Frontend
from samebits.cluster.http.parsing import validate
from samebits.errors import RequestError, SamebitsError

URLS = ("/v1/completions", "/v1/chat/completions")


async def answer_body(frontend: Frontend, url: str, body: Mapping[str, Any]) -> tuple[int, Json]:
    """The status and the body that a POST to `url` would get. The caller bounds how many wait at once."""
    try:
        return 200, json.loads(await _answer(frontend, url, body))
    except SamebitsError as error:
        response = explain(error)
        return response.status_code, json.loads(bytes(response.body))


async def _answer(frontend: Frontend, url: str, given: Mapping[str, Any]) -> bytes:
    if url not in URLS:
        raise RequestError(f"`url` must be {' or '.join(URLS)}, not {url!r}.", "url")
    body = validate(given, CompletionBody) if url == URLS[0] else validate(given, ChatBody)
    if body.stream:
        raise RequestError("A batch cannot stream. Leave `stream` out.", "stream")
    frontend.check(body)
    body.answer_count()
    # No budget: whether a line is answered must not depend on the lines beside it.
    async with frontend.reply(body, Exchange(MemoryBudget(sys.maxsize))) as reply:
        return await reply.whole()

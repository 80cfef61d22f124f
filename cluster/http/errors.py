"""Every failure, in OpenAI's shape."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from samebits.cluster.requests.handle import AnswerError, GrammarError, UnavailableError
from samebits.errors import RequestError, SamebitsError


class UnknownModelError(RequestError):
    """The request names a model that is not the one served."""


class BusyError(SamebitsError):
    """Too many answers are open, or the front's memory is taken. The request itself is sound."""


class Fault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorBody(BaseModel):
    error: Fault


ERROR_SCHEMA = {"model": ErrorBody}  # for the OpenAPI schema
_RETRY_SOON = {"retry-after": "1"}
# OpenAI's clients repeat a 500 twice, and a request that kills its replica would do so each time.
_NO_RETRY = {"x-should-retry": "false"}


def error_response(
    status: int,
    message: str,
    param: str | None = None,
    code: str | None = None,
    headers: Mapping[str, str] | None = None,
) -> Response:
    kind = (
        "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    )
    body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    # As ASCII, because a message may quote text that is not valid Unicode.
    return Response(json.dumps(body), status, headers, "application/json")


def explain(error: Exception) -> Response:
    match error:
        case UnknownModelError():
            return error_response(404, str(error), error.param, "model_not_found")
        case RequestError():
            return error_response(400, str(error), error.param)
        case RequestValidationError():
            faults = [fault | {"loc": fault["loc"][1:]} for fault in error.errors()]  # each starts at "body"
            return explain(malformed(faults))
        case HTTPException():
            return error_response(error.status_code, error.detail, headers=error.headers)
        case BusyError():
            return error_response(429, str(error), code="rate_limit_exceeded", headers=_RETRY_SOON)
        case UnavailableError():
            return error_response(503, str(error), headers=_RETRY_SOON)
        case GrammarError():
            return error_response(400, str(error))
        case AnswerError():
            return error_response(500, str(error), headers=_NO_RETRY)
        case SamebitsError():
            return error_response(500, str(error))
    return error_response(500, "The server met an error of its own. Its log has the cause.")


def handle_errors(app: FastAPI) -> None:
    async def handler(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException) and error.detail in ("Not Found", "Method Not Allowed"):
            route = f"{request.method} {request.scope['path'][:200]}"
            error.detail = f"{error.detail}: there is no route {route}. GET /openapi.json lists the routes."
        return explain(error)

    for kind in (SamebitsError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handler)


def malformed(faults: Sequence[Mapping[str, Any]]) -> RequestError:
    """From pydantic's list of what is wrong with a body."""
    first = faults[0]
    if first["type"] == "json_invalid":
        return RequestError(f"The body is not valid JSON: {first['ctx']['error']}.")
    if not first["loc"]:
        return RequestError("The body must be a JSON object, sent with Content-Type: application/json.")
    if first["loc"][0] == "sampling_params" and first["loc"][1:]:  # it holds what other routes have on top
        return malformed([fault | {"loc": fault["loc"][1:]} for fault in map(dict, faults)])
    param, path = str(first["loc"][0]), ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        return RequestError(f"`{path}` is required.", param)
    if first["type"] == "extra_forbidden":
        return RequestError(f"`{path}` is not implemented. Leave it out.", param)
    # A field that has several forms has a fault for each.
    wishes = dict.fromkeys(fault["msg"].lower() for fault in faults if fault["loc"][:1] == (param,))
    return RequestError(f"`{param}` is malformed: {', or '.join(wishes)}.", param)

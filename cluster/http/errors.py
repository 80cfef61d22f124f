"""Every failure, in OpenAI's shape."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from samebits.cluster.ticket import UnavailableError
from samebits.kernels.errors import RequestError, SamebitsError


class UnknownModelError(RequestError):
    """The request names a model that is not the one served."""


def error_response(status: int, message: str, param: str | None = None, code: str | None = None) -> Response:
    kind = "invalid_request_error" if status < 500 else "server_error"
    body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
    # As ASCII, because a message may quote text that is not valid Unicode.
    return Response(json.dumps(body), status, media_type="application/json")


def explain(error: Exception) -> Response:
    match error:
        case UnknownModelError():
            return error_response(404, str(error), error.param, "model_not_found")
        case RequestError():
            return error_response(400, str(error), error.param)
        case RequestValidationError():
            return explain(_malformed(list(error.errors())))
        case HTTPException():
            return error_response(error.status_code, error.detail)
        case UnavailableError():
            return error_response(503, str(error))
        case SamebitsError():
            return error_response(500, str(error))
    return error_response(500, "The server met an error of its own. Its log has the cause.")


def handle_errors(app: FastAPI) -> None:
    async def handler(_: Request, error: Exception) -> Response:
        return explain(error)

    for kind in (SamebitsError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, handler)


def _malformed(faults: list[dict[str, Any]]) -> RequestError:
    first = faults[0]
    if first["type"] == "json_invalid":
        return RequestError(f"The body is not valid JSON: {first['ctx']['error']}.")
    if len(first["loc"]) < 2:
        return RequestError("The body must be a JSON object, sent with Content-Type: application/json.")
    param = str(first["loc"][1])
    if first["type"] == "missing":
        return RequestError(f"`{param}` is required.", param)
    # A field that has several forms has a fault for each.
    wishes = dict.fromkeys(fault["msg"].lower() for fault in faults if fault["loc"][1:2] == (param,))
    return RequestError(f"`{param}` is malformed: {', or '.join(wishes)}.", param)

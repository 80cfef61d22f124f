"""The API key."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from samebits.cluster.http.errors import error_response


class RequireKey:
    """Middleware, so that a stranger is turned away before the body is read, on routes yet to come too."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.strip().encode()  # a key from a file ends in a newline, which no header can hold

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not self._admits(scope):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            app = error_response(401, message, code="invalid_api_key")
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if scope["path"].removeprefix(scope.get("root_path", "")) == "/health":
            return True
        scheme, _, token = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token, self._key)

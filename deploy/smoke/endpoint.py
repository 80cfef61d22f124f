"""A client of any OpenAI-compatible server, for `smoke` and the load generator."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp

from samebits.errors import SamebitsError

Json = dict[str, Any]

_CANNOT = (400, 404, 405, 413, 415, 422, 501)
_BUSY_TRIES = 8


class EndpointError(SamebitsError):
    """The server could not be reached, failed, or did not speak the protocol."""


class RefusedError(EndpointError):
    """The server is well, and does not take this request."""


def root_of(url: str) -> str:
    """Takes the address as people paste it: with or without the scheme, `/v1` or a route."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise SamebitsError(f"{url!r} is not a server's address. Write it like http://127.0.0.1:8000.")
    if parts.username:
        raise SamebitsError("Leave the user and password out of the URL, and give a key with --api-key.")
    path = parts.path.rstrip("/")
    for suffix in ("/chat/completions", "/completions", "/models", "/v1"):
        path = path.removesuffix(suffix)
    return f"{parts.scheme}://{parts.netloc}{path}"


class Endpoint:
    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        """`timeout` is the longest silence, in seconds."""
        self.root = root_of(url)
        self._timeout = timeout
        key = (api_key or "").strip()
        if not key.isprintable():
            raise SamebitsError("The API key has a line break or a control character in it.")
        self._session = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key else None,
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout),
            read_bufsize=1 << 22,  # it bounds a line, and so an event
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    @asynccontextmanager
    async def open(self, path: str, body: Json | None = None) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST if there is a body. Gives a 200, or raises `EndpointError`, as does reading it."""
        method = "GET" if body is None else "POST"
        try:
            for tries_left in reversed(range(_BUSY_TRIES)):
                async with self._session.request(method, self.root + path, json=body) as response:
                    if response.status == 200:
                        yield response
                        return
                    if response.status != 429 or not tries_left:
                        raise _explained(path, response.status, await response.text(errors="replace"))
                    pause = response.headers.get("Retry-After", "")
                await asyncio.sleep(min(int(pause), 30) if pause.isdecimal() else 1)
        except TimeoutError:
            raise EndpointError(f"{path} was silent for {self._timeout:g} s. See --timeout.") from None
        except aiohttp.ClientError as error:
            raise EndpointError(f"{path}: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise EndpointError(f"The answer of {path} is not in OpenAI's format: {error!r}") from None

    async def model_card(self, name: str | None) -> Json:
        """The entry of /v1/models for that model, or the first. It always has an `id`."""
        try:
            async with self.open("/v1/models") as response:
                cards: list[Json] = (await response.json(content_type=None))["data"]
                for card in cards:
                    if name in (None, card["id"]):
                        return card
        except RefusedError:
            pass
        return {"id": name}


async def events(response: aiohttp.ClientResponse) -> AsyncIterator[Json]:
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
            event = json.loads(data)
            if event.get("error"):
                raise EndpointError(f"The stream ended in an error: {_message(data.decode())}")
            yield event


def _explained(path: str, status: int, text: str) -> EndpointError:
    advice = " Give the server's key with --api-key." if status in (401, 403) else ""
    kind = RefusedError if status in _CANNOT else EndpointError
    return kind(f"{path} answered {status}: {_message(text)}{advice}")


def _message(text: str) -> str:
    try:
        text = str(json.loads(text)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        text = text[:200]
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())

"""The checks. Each returns what it saw, or raises `Failed` or `Skipped`."""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, NamedTuple

from samebits.deploy.smoke.capabilities import CHAT, Capabilities, Prompt
from samebits.deploy.smoke.completions import Completion, extent, first_difference
from samebits.deploy.smoke.endpoint import Endpoint, Json, RefusedError

_PROMPT_WORDS = (3, 40, 17, 5, 9, 70, 31, 12)
_NOISE_WORDS = (2, 60, 11, 25)
_CACHED_WORDS = 160  # more than a block of the usual caches


class Failed(Exception):
    """The endpoint broke the promise."""


class Skipped(Exception):
    """The endpoint cannot answer what the check needs."""


class Case(NamedTuple):
    prompt: Prompt
    fields: Json
    alone: Completion


async def health(endpoint: Endpoint) -> str:
    try:
        async with endpoint.open("/health"):
            return "/health is 200"
    except RefusedError:
        return "there is no /health"


class Checks:
    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self._cases: list[Case] = []
        self._settings: list[Json] = [{}, {"temperature": 1.0}] if "seed" in capabilities.extras else [{}]

    def comparisons(self) -> dict[str, Callable[[], Awaitable[str]]]:
        return {
            "single against batched": self._batched,
            "under noise": self._under_noise,
            "streamed against not": self._streamed,
            "scoring against generating": self._scored,
            "warm cache against cold": self._cached,
        }

    async def _alone(self) -> list[Case]:
        """What the other ways of asking must match: greedy and seeded requests, sent one at a time."""
        if not self._cases:
            prompts = map(self._capabilities.prompt, _PROMPT_WORDS)
            self._cases = [
                Case(prompt, fields, await self._capabilities.ask(prompt, **fields))
                for prompt, fields in zip(prompts, itertools.cycle(self._settings))
            ]
        return self._cases

    async def _at_once(self, cases: list[Case], **more: Any) -> list[tuple[Case, Completion]]:
        answers = await _together(
            self._capabilities.ask(case.prompt, **case.fields, **more) for case in cases
        )
        return list(zip(cases, answers, strict=True))

    async def _as_lists(self, cases: list[Case]) -> list[tuple[Case, Completion]]:
        if self._capabilities.route == CHAT:
            raise RefusedError("Chat takes no list.")
        paired: list[tuple[Case, Completion]] = []
        for fields in self._settings:
            alike = [case for case in cases if case.fields == fields]
            answers = await self._capabilities.send(
                self._capabilities.body([case.prompt for case in alike], **fields)
            )
            if len(answers) != len(alike):
                raise RefusedError("It does not answer each prompt of a list.")
            paired += zip(alike, answers, strict=True)
        return paired

    async def _batched(self) -> str:
        cases = await self._alone()
        try:
            return f"{_against_alone(await self._as_lists(cases))}, sent as lists"
        except RefusedError:
            return f"{_against_alone(await self._at_once(cases))}, sent at once"

    async def _under_noise(self) -> str:
        cases = await self._alone()
        capabilities, over = self._capabilities, asyncio.Event()

        async def make_noise(words: int) -> None:
            lengths = itertools.cycle(range(1 + words % capabilities.answer_tokens, 0, -3))
            while not over.is_set():
                await capabilities.ask(capabilities.prompt(words), temperature=1.0, max_tokens=next(lengths))

        async def ask_again() -> list[tuple[Case, Completion]]:
            half = len(cases) // 2
            paired = await self._at_once(cases[:half]) + await self._at_once(cases[half:])
            over.set()
            return paired

        *_, paired = await _together([*map(make_noise, _NOISE_WORDS), ask_again()])
        return f"{_against_alone(paired)}, beside {len(_NOISE_WORDS)} other clients"

    async def _streamed(self) -> str:
        """One at a time, so that batching is not blamed on streaming."""
        cases = (await self._alone())[:2]
        return _against_alone(
            [(case, await self._capabilities.ask(case.prompt, **case.fields, stream=True)) for case in cases]
        )

    async def _scored(self) -> str:
        capabilities = self._capabilities
        if capabilities.route == CHAT:
            raise Skipped("it needs /v1/completions")
        prompt = capabilities.prompt(20)
        generated = await capabilities.ask(prompt, temperature=1.0)  # where raw and processed logprobs agree
        prompt_ids = prompt if isinstance(prompt, list) else generated.prompt_token_ids
        if not generated.logprobs:
            raise Skipped("the server gives no logprobs")
        if not (prompt_ids and generated.token_ids):
            raise Skipped("the server has no `return_token_ids`, and text may tokenize another way")
        ids = prompt_ids + generated.token_ids
        try:
            echoed = await capabilities.ask(ids, temperature=1.0, echo=True, max_tokens=0)
        except RefusedError:
            echoed = await capabilities.ask(ids, temperature=1.0, echo=True, max_tokens=1)
        if len(echoed.logprobs) < len(ids):
            raise Skipped("`echo` gives no logprobs for the prompt")
        logprobs = echoed.logprobs[len(prompt_ids) : len(ids)]
        scored = Completion(text=generated.text, token_ids=generated.token_ids, logprobs=logprobs)
        return _equal([("", scored, generated)])

    async def _cached(self) -> str:
        salt = {"cache_salt": secrets.token_hex(16)} if "cache_salt" in self._capabilities.extras else {}
        prompt = self._capabilities.prompt(_CACHED_WORDS)
        cold = await self._capabilities.ask(prompt, **salt)
        warm = await self._capabilities.ask(prompt, **salt)
        seen = _equal([("", warm, cold)])
        if warm.cached_tokens is None:
            return f"{seen}; the server does not say whether its cache was hit"
        if warm.cached_tokens <= (cold.cached_tokens or 0):
            raise Skipped("a repeated prompt did not come from a cache")
        return f"{seen}, with {warm.cached_tokens} prompt tokens cached"

    async def routing(self) -> str:
        """Judges every answer so far, so it comes last."""
        capabilities = self._capabilities
        if not (ranks := _ranks(capabilities.heard)):
            raise Skipped("no x-samebits-rank header names the replica")
        fingerprints = {answer.fingerprint for answer in capabilities.heard}
        if None in fingerprints:
            raise Failed("system_fingerprint is null: the server runs with --no-invariant")
        if len(fingerprints) > 1:
            raise Failed(
                f"the answers have several fingerprints: {', '.join(sorted(map(str, fingerprints)))}"
            )
        async with capabilities.endpoint.open("/cluster") as response:
            cluster = await response.json(content_type=None)
            ready = sorted(replica["rank"] for replica in cluster["replicas"] if replica["state"] == "ready")
        allowed = ready[:1] if cluster.get("invariant_routing") == "rank0" else ready
        if not set(ranks) <= set(map(str, allowed)):
            raise Failed(
                f"invariant requests went to rank {', '.join(ranks)}, and only {allowed} should get them"
            )
        seen = f"{len(capabilities.heard)} invariant answers from rank {', '.join(ranks)}"
        if len(ready) > 1:
            others = await _together(
                capabilities.ask(capabilities.prompt(4), invariant=False) for _ in ready * 4
            )
            seen += f"; others from rank {', '.join(_ranks(others))}"
        return seen


def _ranks(answers: list[Completion]) -> list[str]:
    return sorted({answer.rank for answer in answers if answer.rank is not None})


def _against_alone(paired: list[tuple[Case, Completion]]) -> str:
    return _equal(
        [
            (f"a {'seeded' if case.fields else 'greedy'} request: ", case.alone, answer)
            for case, answer in paired
        ]
    )


def _equal(pairs: list[tuple[str, Completion, Completion]]) -> str:
    found = [label + text for label, left, right in pairs if (text := first_difference(left, right))]
    if found:
        raise Failed(found[0] if len(pairs) == 1 else f"{len(found)} of {len(pairs)} differ; in {found[0]}")
    if (compared := extent([(left, right) for _, left, right in pairs])) is None:
        raise Skipped("the answers are empty")
    return f"{compared} are equal"


async def _together(calls: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """The first error ends them all, so that none runs on into the next check."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

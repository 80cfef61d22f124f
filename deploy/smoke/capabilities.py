"""Finding out which requests an endpoint takes, and writing requests that it will take."""

import random
import secrets
from dataclasses import dataclass, field
from typing import Any

from samebits.deploy.smoke.completions import Completion, read_answers
from samebits.deploy.smoke.endpoint import Endpoint, EndpointError, Json, RefusedError, events

Prompt = str | list[int]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
# A route, and the bound on a prompt's token ids, or None for text. No route tells a vocabulary's size.
_FORMS = ((COMPLETIONS, None), (COMPLETIONS, 256), (CHAT, None), (COMPLETIONS, 16), (COMPLETIONS, 2))
_EXTRAS: tuple[Json, ...] = (
    {"seed": 1},
    {"return_token_ids": True},
    {"ignore_eos": True},
    {"cache_salt": "smoke"},
    # A model's own defaults would make processed logprobs differ from scored ones.
    {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0},
)
_WORDS = (  # noqa: SIM905
    "the a of and in river city old green stone bird sang ran over under quiet morning seven story ship "
    "wind found house light long road people small water night"
).split()
_PROBE_WORDS = 4
_ANSWER_TOKENS = 16


@dataclass
class Capabilities:
    endpoint: Endpoint
    model: str | None
    context: int | None
    route: str
    id_bound: int | None
    extras: Json = field(default_factory=dict)
    tokens_per_word: float = 2.0
    heard: list[Completion] = field(default_factory=list)

    @property
    def answer_tokens(self) -> int:
        return min(_ANSWER_TOKENS, max(self.context // 4, 1)) if self.context else _ANSWER_TOKENS

    def prompt(self, words: int) -> Prompt:
        """A new one, so that no cache holds it. It is shorter than asked if the context is."""
        if self.context:
            room = self.context - self.answer_tokens - 1  # scoring may have to generate a token
            words = max(min(words, int(room / self.tokens_per_word)), 1)
        if self.id_bound:
            return random.choices(range(self.id_bound), k=words)
        return " ".join(random.choices(_WORDS, k=words))

    def body(self, prompt: Prompt | list[Prompt], **fields: Any) -> Json:
        """Greedy and, where the server can be told so, computed without its prefix cache."""
        body: Json = {"model": self.model} if self.model else {}
        body |= (
            {"messages": [{"role": "user", "content": prompt}]} if self.route == CHAT else {"prompt": prompt}
        )
        body |= {"max_tokens": self.answer_tokens, "temperature": 0} | self.extras
        if "cache_salt" in body:
            body["cache_salt"] = secrets.token_hex(16)
        return body | fields

    async def send(self, body: Json) -> list[Completion]:
        async with self.endpoint.open(self.route, body) as response:
            if not body.get("stream"):
                bodies = [await response.json(content_type=None)]
            elif response.content_type == "text/event-stream":
                bodies = [event async for event in events(response)]
            else:
                raise RefusedError("it answers `stream: true` without a stream")
            answers = read_answers(bodies, response.headers.get("x-samebits-rank"))
        if not answers:
            raise EndpointError(f"The answer of {self.route} has no choices.")
        if body.get("invariant") is not False:
            self.heard += answers
        return answers

    async def ask(self, prompt: Prompt, **fields: Any) -> Completion:
        return (await self.send(self.body(prompt, **fields)))[0]


async def discover(endpoint: Endpoint, model: str | None) -> Capabilities:
    card = await endpoint.model_card(model)
    context = card.get("max_model_len")
    refusals = []
    for route, id_bound in _FORMS:
        capabilities = Capabilities(
            endpoint, card["id"], context if isinstance(context, int) else None, route, id_bound
        )
        try:
            probe = [id_bound - 1] if id_bound else " ".join(["morning"] * _PROBE_WORDS)
            answer = await capabilities.ask(probe, max_tokens=1)
        except RefusedError as refusal:
            refusals.append(refusal)
            continue
        if id_bound:
            capabilities.tokens_per_word = 1
        elif answer.prompt_tokens:
            capabilities.tokens_per_word = 1.5 * answer.prompt_tokens / _PROBE_WORDS
        await _adopt_extras(capabilities, probe)
        return capabilities
    raise refusals[0]


async def _adopt_extras(capabilities: Capabilities, probe: Prompt) -> None:
    async def adopt(fields: Json) -> bool:
        try:
            await capabilities.ask(probe, max_tokens=1, **fields)
        except EndpointError:  # some servers answer a field that they lack with a 500
            return False
        capabilities.extras |= fields
        return True

    wishes = [{"logprobs": True if capabilities.route == CHAT else 1}, *_EXTRAS]
    if not await adopt({name: value for wish in wishes for name, value in wish.items()}):
        for wish in wishes:
            await adopt(wish)

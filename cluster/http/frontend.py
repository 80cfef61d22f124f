"""From a body to a submitted handle, whichever way the body came in."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import TypeVar

from samebits.cluster.fleet.control import Control
from samebits.cluster.http.bodies import Body, ChatBody, CompletionBody, ForModel
from samebits.cluster.http.choices import ChatChoices, CompletionChoices
from samebits.cluster.http.errors import UnknownModelError
from samebits.cluster.http.metrics import Metrics
from samebits.cluster.http.replies import Reply
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.intake import Intake
from samebits.cluster.requests.limits import MAX_COPIED
from samebits.cluster.routing.router import Router
from samebits.cluster.text.limits import at_most
from samebits.errors import RequestError

_Result = TypeVar("_Result")

_LARGE_BODY_BYTES = 256 * 2**10


class Frontend:
    """All that the routes know. Whoever hosts the app starts the router and stops it."""

    def __init__(
        self,
        *,
        model: str,
        front: FrontOptions,
        intake: Intake,
        router: Router,
        control: Control | None = None,
    ) -> None:
        self.model = model
        self.front = front
        self.intake = intake
        self.router = router
        self.control = control if front.enable_weight_updates else None
        self.served_name = front.served_model_name or model
        self.created = int(time.time())
        self.metrics = Metrics(router, self.served_name, log=not front.disable_log_stats)
        # Slow work of each kind queues behind its own kind alone, and never on the event loop.
        self._ordinary = ThreadPoolExecutor(8, "intake")
        self._grammars = ThreadPoolExecutor(4, "intake-grammar")
        self._large = ThreadPoolExecutor(2, "intake-large")

    def check(self, body: ForModel) -> None:
        if body.model and body.model != self.served_name:
            message = f"The model {body.model!r} is not served here. Ask for {self.served_name!r}."
            raise UnknownModelError(message, "model")
        body.refuse_unknown_fields()

    async def aside(self, work: Callable[[], _Result], body_bytes: int, grammar: bool = False) -> _Result:
        lane = (
            self._large if body_bytes > _LARGE_BODY_BYTES else self._grammars if grammar else self._ordinary
        )
        return await asyncio.get_running_loop().run_in_executor(lane, work)

    @asynccontextmanager
    async def reply(self, body: CompletionBody | ChatBody, body_bytes: int = 0) -> AsyncIterator[Reply]:
        """Leaving it, in whatever way, aborts what is still owed."""
        arrived, tokenizer = time.monotonic(), self.intake.tokenizer
        answers = await self.aside(lambda: self._open(body), body_bytes, body.may_need_grammar())
        choices = (
            ChatChoices(body, tokenizer) if isinstance(body, ChatBody) else CompletionChoices(body, tokenizer)
        )
        handle = self.router.submit(answers, body.invariant)
        try:
            with self.metrics.watch(answers, arrived):
                await handle.placed()
                yield Reply(handle, choices, self.served_name, answers[0].fingerprint)
        finally:
            self.router.release(handle)

    def _open(self, body: Body) -> list[Answer]:
        intake, info = self.intake, self.router.info
        try:
            params = body.sampling_params(intake)
            prompts = body.prompts(intake, None if params.truncate_prompt_tokens else info.max_model_len)
            opened = intake.open(
                prompts, [params] * len(prompts), info, [body.resolved_priority()] * len(prompts)
            )
        except RequestError as error:  # name the field that the client sent
            if error.param == "structured_outputs" and not body.structured_outputs:
                raise RequestError(
                    str(error).replace(error.param, "response_format"), "response_format"
                ) from None
            raise RequestError(
                str(error), body.prompt_field if error.param == "prompt" else error.param
            ) from None
        answers = [answer for of_one_prompt in opened for answer in of_one_prompt]
        copied = sum(_size(answer) for answer in answers)
        at_most(MAX_COPIED, copied, "prompt tokens, biases and grammar characters over all answers", "n")
        return answers


def _size(answer: Answer) -> int:
    sampling = answer.request.sampling
    stops = sum(map(len, answer.blank.stop_strings)) if answer.blank else 0  # each receipt repeats them
    return len(answer.request.prompt) + len(sampling.logit_bias) + len(sampling.grammar or "") + stops

"""From a body to a submitted handle, whichever way the body came in."""

import asyncio
import ctypes
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import TypeVar

from samebits.cluster.fleet.control import Control
from samebits.cluster.fleet.pushes import Pushes
from samebits.cluster.http import costs
from samebits.cluster.http.bodies import Body, ChatBody, CompletionBody, ForModel, TokenizeBody
from samebits.cluster.http.budget import Account, MemoryBudget
from samebits.cluster.http.choices import ChatChoices, Choices, CompletionChoices
from samebits.cluster.http.cross_check_metrics import CrossCheckMetrics
from samebits.cluster.http.errors import UnknownModelError
from samebits.cluster.http.exchange import Exchange
from samebits.cluster.http.metrics import Metrics
from samebits.cluster.http.replies import Reply
from samebits.cluster.http.token_api import TokenChoices, TokensBody
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.handle import RequestHandle
from samebits.cluster.requests.intake import Intake, PromptText
from samebits.cluster.requests.limits import MAX_COPIED
from samebits.cluster.requests.params import SamplingParams
from samebits.cluster.routing.router import Router
from samebits.cluster.text.limits import at_most
from samebits.cluster.text.tokenizer import Prompt
from samebits.errors import RequestError, SamebitsError
from samebits.workers.config import LoraModule

_Result = TypeVar("_Result")

LARGE_BODY_BYTES = 256 * 2**10
_USUAL_LENGTH = 4096  # tokens reserved for an answer whose longest form is not
_LOWER = "Lower `n`, `max_tokens`, the number of logprobs or the number of prompts"
# glibc keeps what a thread has freed for that thread, so each would go on holding its largest request.
_return_free_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)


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
        pushes: Pushes | None = None,
    ) -> None:
        self.model = model
        self.front = front
        self.intake = intake
        self.router = router
        self.control = control if front.enable_weight_updates else None
        self.pushes = pushes
        self._control = control
        self.base_names = front.served_names(model)
        self.created = int(time.time())
        self.budget = budget = MemoryBudget(front.max_front_memory)
        self.cross_checker = control.cross_checker if control else None
        self.turns = asyncio.Lock()  # see `write_chunks`
        self.metrics = Metrics(router, self.budget, self.base_names[0], log=not front.disable_log_stats)
        if self.cross_checker:
            self.cross_checker.free_memory = lambda: budget.limit - budget.used
            self.metrics.register(CrossCheckMetrics(self.cross_checker, self.base_names[0]))
        # Slow work of each kind queues behind its own kind alone, and never on the event loop.
        self._ordinary = ThreadPoolExecutor(8, "intake")
        self._grammars = ThreadPoolExecutor(4, "intake-grammar")
        self._large = ThreadPoolExecutor(2, "intake-large")
        self.parsers = ThreadPoolExecutor(2, "intake-parser")  # of large bodies

    @property
    def adapter(self) -> LoraModule | None:
        return self._control.adapter if self._control else None

    @property
    def served_names(self) -> list[str]:
        return [self.adapter.name] if self.adapter else self.base_names

    @property
    def served_name(self) -> str:
        return self.served_names[0]

    def check(self, body: ForModel) -> None:
        self._check_name(body.model)
        body.refuse_unknown_fields()

    def _check_name(self, name: str | None) -> None:
        if name and name not in self.served_names:
            why = "while an adapter is merged into it" if name in self.base_names else "here"
            message = f"The model {name!r} is not served {why}. Ask for {self.served_name!r}."
            raise UnknownModelError(message, "model")

    async def aside(
        self, work: Callable[[], _Result], exchange: Exchange, lane: Executor | None = None
    ) -> _Result:
        """The exchange's memory stays charged until the work ends, even if its client leaves before."""
        large = exchange.body_bytes > LARGE_BODY_BYTES
        if lane is None or (large and lane is self._grammars):
            lane = self._large if large else self._ordinary
        trim, loop = large or exchange.account.size > 2**24, asyncio.get_running_loop()

        def run() -> _Result:
            if trim:
                _return_free_memory(0)
            try:
                return work()
            finally:
                if trim:
                    _return_free_memory(0)

        with ExitStack() as hold:
            hold.enter_context(exchange.account.held())
            job = lane.submit(run)
            try:
                return await asyncio.wrap_future(job)
            except asyncio.CancelledError:
                release = hold.pop_all().close
                job.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(release))
                raise
            finally:
                del job  # it holds the error, whose traceback holds this frame

    async def prompts(
        self, body: Body | TokenizeBody, exchange: Exchange, context: int | None = None
    ) -> list[Prompt]:
        """Adds what they take to the exchange's account."""
        intake, account, before = self.intake, exchange.account, exchange.account.size

        def draft() -> tuple[list[PromptText | list[int]], int]:
            drafts = body.prompts(intake)
            texts = [each for each in drafts if isinstance(each, PromptText)]
            cost = costs.of_tokenizing(texts, None, context)
            if sum(cost) > account.budget.limit // 16:  # worth the time to know better
                cost = costs.of_tokenizing(texts, intake.tokenizer, context)
            return drafts, sum(cost)

        def tokenize() -> list[Prompt]:
            return [
                intake.tokenize(each, context) if isinstance(each, PromptText) else Prompt(each)
                for each in drafts
            ]

        drafts, cost = await self.aside(draft, exchange)
        await account.wait_for(before + cost, "Send less text at once", "prompt")
        prompts = await self.aside(tokenize, exchange) if cost else tokenize()
        made = [(each.text, len(each.token_ids), bool(each.offsets)) for each in prompts if each.text]
        account.resize(before + sum(costs.of_prompt(*each) for each in made))
        return prompts

    @asynccontextmanager
    async def reply(self, body: Body, exchange: Exchange) -> AsyncIterator[Reply]:
        """Leaving it, in whatever way, aborts what is still owed."""
        arrived, account = time.monotonic(), exchange.account
        with _naming_fields(body):
            params = body.sampling_params(self.intake)
            context = None if params.truncate_prompt_tokens else self.router.info.max_model_len
            prompts = await self.prompts(body, exchange, context)
            await account.wait_for(account.size + costs.of_opening(body, len(prompts)), _LOWER, "n")
            answers, cost = await self.aside(
                lambda: self._open(body, prompts, params),
                exchange,
                self._grammars if body.may_need_grammar() else None,
            )
        before = account.size
        await _reserve(account, cost, body)
        choices = self._choices(body, exchange)
        handle = self.router.submit(answers, body.invariant, exchange.id)
        handle.on_growth = lambda: _charge_growth(handle, account, before + cost.now())
        try:
            with self.metrics.watch(answers, arrived):
                await handle.placed()
                self._check_name(body.model)  # an adapter may have come or gone while it waited
                yield Reply(
                    handle, choices, self.served_name, answers[0].fingerprint, exchange.id, self.turns
                )
        finally:
            handle.on_growth = None
            self.router.release(handle)
            if self.front.enable_log_requests:
                exchange.summarize(answers)

    def _choices(self, body: Body, exchange: Exchange) -> Choices:
        tokenizer = self.intake.tokenizer
        if isinstance(body, TokensBody):
            return TokenChoices(body, tokenizer, exchange.id)
        if isinstance(body, ChatBody):
            return ChatChoices(body, tokenizer)
        assert isinstance(body, CompletionBody)
        return CompletionChoices(body, tokenizer)

    def _open(
        self, body: Body, prompts: list[Prompt], params: SamplingParams
    ) -> tuple[list[Answer], costs.AnswersCost]:
        priorities = [body.resolved_priority()] * len(prompts)
        opened = self.intake.open(prompts, [params] * len(prompts), self.router.info, priorities)
        answers = [answer for of_one_prompt in opened for answer in of_one_prompt]
        copied = sum(map(costs.copied, answers))
        at_most(MAX_COPIED, copied, "prompt tokens, biases and grammar characters over all answers", "n")
        for answer in answers if params.prompt_logprobs is not None else ():
            # A replica would send a prompt's scores with each choice, and the choices share the first's.
            if (request := answer.request).sampling.choice:
                answer.request = replace(request, sampling=replace(request.sampling, prompt_logprobs=None))
        return answers, costs.AnswersCost(body, answers)


async def _reserve(account: Account, cost: costs.AnswersCost, body: Body) -> None:
    """For the longest answers, if a length is stated and they fit. The rest is charged as it comes."""
    size, most = account.size + cost.up_to(None), account.budget.ceiling(account.budget.limit, lasting=True)
    stated = body.max_tokens is not None or body.max_completion_tokens is not None
    if not stated or size > most:
        size = account.size + max(cost.least(), min(cost.up_to(_USUAL_LENGTH), (most - account.size) // 2))
    await account.wait_for(size, _LOWER, "max_tokens", lasting=True)


def _charge_growth(handle: RequestHandle, account: Account, size: int) -> None:
    try:
        account.take(size, _LOWER, "max_tokens")
    except SamebitsError as error:
        handle.fail(error.with_traceback(None))


@contextmanager
def _naming_fields(body: Body) -> Iterator[None]:
    """A refusal names the field that the client sent."""
    try:
        yield
    except RequestError as error:
        if error.param == "structured_outputs" and not body.structured_outputs:
            raise RequestError(
                str(error).replace(error.param, "response_format"), "response_format"
            ) from None
        raise RequestError(
            str(error), body.prompt_field if error.param == "prompt" else error.param
        ) from None

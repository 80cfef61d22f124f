"""Generation from Python, without a server."""

import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, cast

from tqdm import tqdm

from samebits.cluster.text.answer import Answer
from samebits.cluster.text.chat import Message
from samebits.cluster.text.intake import load_intake
from samebits.cluster.text.params import SamplingParams
from samebits.cluster.text.tokenizer import Prompt
from samebits.deploy.options import from_keywords
from samebits.deploy.outputs import RequestOutput, request_output
from samebits.kernels.errors import RequestError, SamebitsError
from samebits.workers.engine import Engine
from samebits.workers.messages import EngineInfo

logger = logging.getLogger(__name__)

PromptInput = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model in this process. `options` are the command line's flags, as keywords."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config, front, _ = from_keywords(os.fspath(model), **options)
        self._intake = load_intake(config.model, front)
        engine = Engine(config)
        self.info: EngineInfo = engine.info
        self._engine: Engine | None = engine
        self._turn = threading.Lock()  # the engine has one caller at a time

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """A prompt is a string or `{"prompt_token_ids": [...]}`. Results come in the prompts' order."""
        listed = [prompts] if isinstance(prompts, str | Mapping) else prompts
        return self._answer([self._prompt(given) for given in listed], sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        several = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        conversations = cast(Sequence[Sequence[Message]], messages if several else [messages])
        prompts = [
            self._intake.chat_prompt(conversation, add_generation_prompt, chat_template_kwargs)
            for conversation in conversations
        ]
        return self._answer(prompts, sampling_params, use_tqdm)

    def close(self) -> None:
        """Frees the weights and the cache."""
        with self._turn:
            if self._engine is not None:
                self._engine.close()
                self._engine = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _prompt(self, given: object) -> Prompt:
        match given:
            case {"prompt_token_ids": token_ids}:
                return self._intake.prompt(token_ids)
            case str(text) | {"prompt": str(text)}:
                return self._intake.prompt(text)
        raise RequestError('A prompt must be a string or {"prompt_token_ids": [...]}.', "prompt")

    def _answer(self, prompts: list[Prompt], params: Params, use_tqdm: bool) -> list[RequestOutput]:
        if not isinstance(params, Sequence):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(
                f"There are {len(prompts)} prompts and {len(params)} sampling parameters. "
                "Give one for all, or one for each."
            )
        opened = self._intake.open(prompts, params, self.info)
        with self._turn:
            if self._engine is None:
                raise SamebitsError("This LLM was closed. Make a new one.")
            _run(self._engine, [answer for choices in opened for answer in choices], use_tqdm)
        return [request_output(choices, self._intake.tokenizer) for choices in opened]


def _run(engine: Engine, answers: list[Answer], use_tqdm: bool) -> None:
    running: dict[int, Answer] = {}
    # tqdm's None shows the bar on a terminal only.
    progress = tqdm(total=len(answers), unit="answer", leave=False, disable=None if use_tqdm else True)
    with progress, _deferred_interrupt() as interrupts:
        try:
            for answer in answers:
                engine.add(answer.request)
                running[answer.request.id] = answer
            while running and not interrupts:
                for update in engine.step():
                    if update.id in running and running[update.id].absorb(update):
                        del running[update.id]
                        progress.update()
                        if update.finish_reason is None:
                            engine.abort(update.id)
                        elif update.error:
                            logger.error("An answer ended with finish_reason 'error': %s", update.error)
        finally:
            for request_id in running:
                engine.abort(request_id)


@contextmanager
def _deferred_interrupt() -> Iterator[list[int]]:
    """Notes Ctrl-C and raises it on leaving, because in mid-step it would leave the engine half updated."""
    interrupts: list[int] = []
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupts
        return
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt

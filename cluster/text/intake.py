"""Prompts and parameters become checked requests, each with the answer that will collect its updates."""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

from samebits.cluster.front_options import FrontOptions
from samebits.cluster.text.answer import Answer
from samebits.cluster.text.chat import ChatTemplate, Message, load_chat_template
from samebits.cluster.text.params import SamplingParams, resolve
from samebits.cluster.text.tokenizer import Prompt, Tokenizer
from samebits.kernels.errors import RequestError
from samebits.workers.checkpoints.locate import locate
from samebits.workers.messages import EngineInfo, Request
from samebits.workers.validation import check_request


class Intake:
    def __init__(self, folder: Path | None, chat_template_date: date | None = None) -> None:
        """Without the model's folder there is no tokenizer, and prompts must be token ids."""
        self.tokenizer: Tokenizer | None = None
        self._template: ChatTemplate | None = None
        if folder is not None:
            self.tokenizer = Tokenizer(folder)
            self._template = load_chat_template(folder, self.tokenizer, chat_template_date)
        self._request_ids = itertools.count()

    def prompt(self, given: str | Iterable[int], add_special_tokens: bool = True) -> Prompt:
        if isinstance(given, str):
            return self._need_tokenizer("prompt").encode(given, add_special_tokens)
        try:
            return Prompt(list(map(operator.index, given)))
        except TypeError:
            raise RequestError(
                "A prompt must be a string or a list of integer token ids.", "prompt"
            ) from None

    def chat_prompt(
        self, messages: Sequence[Message], add_generation_prompt: bool, variables: Mapping[str, Any] | None
    ) -> Prompt:
        tokenizer = self._need_tokenizer("messages")
        if self._template is None:
            raise RequestError("This model has no chat template. Send it a plain prompt.", "messages")
        text = self._template.render(messages, add_generation_prompt, variables or {})
        return tokenizer.encode(text, add_special_tokens=False)  # the template has written them

    def open(
        self, prompts: Sequence[Prompt], params: Sequence[SamplingParams], info: EngineInfo
    ) -> list[list[Answer]]:
        """The choices of each prompt. One bad prompt refuses them all, before any has been started."""
        opened = []
        for index, (prompt, its_params) in enumerate(zip(prompts, params, strict=True)):
            samplings = resolve(its_params, len(prompt.token_ids), info)
            try:
                check_request(prompt.token_ids, samplings[0], info)
            except RequestError as error:
                if len(prompts) == 1:
                    raise
                raise RequestError(f"The prompt at index {index}: {error}", error.param) from None
            requests = [Request(next(self._request_ids), prompt.token_ids, each) for each in samplings]
            opened.append([Answer(request, prompt, its_params, self.tokenizer) for request in requests])
        return opened

    def _need_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("There is no tokenizer (--skip-tokenizer-init). Send token ids.", param)
        return self.tokenizer


def load_intake(model: str, front: FrontOptions) -> Intake:
    return Intake(None if front.skip_tokenizer_init else locate(model, weights=False), front.template_date)

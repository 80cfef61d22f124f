"""Prompts and parameters become checked requests, each with the answer that will collect its updates."""

import itertools
import logging
import operator
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samebits.cluster.assistant.tools import Tool, ToolChoice, tool_use
from samebits.cluster.assistant.turn import Turn, turn_after
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.receipts.receipt import blank_receipt, scored
from samebits.cluster.receipts.source import Source
from samebits.cluster.requests.answer import Answer, PromptScores
from samebits.cluster.requests.defaults import read_defaults
from samebits.cluster.requests.grammars import build_grammar
from samebits.cluster.requests.params import (
    Resolver,
    SamplingParams,
    bad_word_ids,
    cache_salt,
    kept_tokens,
    stop_strings,
)
from samebits.cluster.text.chat import ChatTemplate, Message, load_chat_template
from samebits.cluster.text.tokenizer import Prompt, Tokenizer
from samebits.errors import RequestError
from samebits.workers.checkpoints.tokenizer_files import writes_harmony
from samebits.workers.messages import EngineInfo, Request, Sampling
from samebits.workers.validation import PRIORITY, check_number, check_request

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PromptText:
    """A prompt that is yet to be tokenized."""

    text: str
    add_special_tokens: bool = True
    offsets: bool = False
    turn: Turn | None = None  # of a chat


class Intake:
    """Any thread may call it. `context`, where given, refuses a text far too long without tokenizing it."""

    def __init__(
        self, folder: Path | None, front: FrontOptions | None = None, tokenizer_folder: Path | None = None
    ) -> None:
        """Without the model's folder there is no tokenizer, and prompts must be token ids."""
        self._front = front = front or FrontOptions()
        self._defaults = read_defaults(folder, front)
        self._default_max_tokens: int | None = self._defaults.pop("max_new_tokens", None)
        self.tokenizer: Tokenizer | None = None
        self.template: ChatTemplate | None = None
        self.source: Source | None = None  # for receipts; `read_model` sets it
        if (tokenizer_folder := tokenizer_folder or folder) and not front.skip_tokenizer_init:
            self.tokenizer = Tokenizer(tokenizer_folder)
            self.template = load_chat_template(tokenizer_folder, self.tokenizer, front)
        if self._writes_harmony() and not (front.reasoning_parser or front.tool_call_parser):
            # Unparsed, its reasoning and its headers would run together with its answer.
            self._front = replace(front, reasoning_parser="openai_gptoss", tool_call_parser="openai")
        if front.tool_call_parser and self.template and not self.template.shows_tools:
            logger.warning(
                "The chat template never shows the model its tools. Give one with --chat-template."
            )
        self._seeds = None if front.seed is None else random.Random(front.seed)
        self._request_ids, self._parent_ids = itertools.count(), itertools.count()

    def _writes_harmony(self) -> bool:
        if not (self.tokenizer and self.template):
            return False
        return writes_harmony(self.tokenizer.added_ids) and "<|channel|>" in self.template.source

    def default_params(self, **given: Any) -> SamplingParams:
        """The model's own defaults, under what is given."""
        return SamplingParams(**self._defaults | given)

    def prompt(
        self,
        given: str | Iterable[int],
        add_special_tokens: bool = True,
        *,
        offsets: bool = False,
        context: int | None = None,
    ) -> Prompt:
        if isinstance(given, str):
            return self.tokenize(PromptText(given, add_special_tokens, offsets), context)
        try:
            return Prompt(list(map(operator.index, given)))
        except TypeError:
            raise RequestError(
                "A prompt must be a string or a list of integer token ids.", "prompt"
            ) from None

    def tokenize(self, given: PromptText, context: int | None = None) -> Prompt:
        tokenizer = self.need_tokenizer("prompt")
        prompt = tokenizer.encode(given.text, given.add_special_tokens, given.offsets, context)
        return prompt if given.turn is None else replace(prompt, turn=given.turn)

    def chat_prompt(self, *arguments: Any, context: int | None = None, **keywords: Any) -> Prompt:
        """`chat_text`, tokenized."""
        return self.tokenize(self.chat_text(*arguments, **keywords), context)

    def chat_text(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        variables: Mapping[str, Any] | None,
        *,
        tools: Sequence[Tool] | None = None,
        tool_choice: ToolChoice = "none",
        parallel_tool_calls: bool = True,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,  # the template has written them
    ) -> PromptText:
        self.need_tokenizer("messages")
        front = self._front
        if self.template is None:
            raise RequestError(
                "This model has no chat template. Give one with --chat-template, or send a plain prompt.",
                "messages",
            )
        calls = tool_use(tools or (), tool_choice, parallel_tool_calls, front.tool_call_parser)
        variables = {**front.default_chat_template_kwargs, **(variables or {})}
        if tools:
            variables["tools"] = tools
        text = self.template.render(messages, add_generation_prompt, variables, continue_final_message)
        turn = turn_after(text, calls, front.reasoning_parser, front.tool_call_parser)
        return PromptText(text, add_special_tokens, turn=turn)

    def open(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams],
        info: EngineInfo,
        priorities: Sequence[int] | None = None,
    ) -> list[list[Answer]]:
        """The choices of each prompt. One bad prompt refuses them all, before any has been started."""
        opened = []
        parent = next(self._parent_ids)
        # Prompts mostly share their parameters, which are then read and checked once.
        resolvers: dict[tuple[int, int], Resolver] = {}
        bad_words: dict[int, tuple[tuple[int, ...], ...]] = {}
        checked: set[tuple[Resolver, int]] = set()  # each with a `max_tokens`
        for index, (prompt, its_params) in enumerate(zip(prompts, params, strict=True)):
            if (kept := kept_tokens(its_params, info)) and kept < len(prompt.token_ids):
                prompt = Prompt(prompt.token_ids[-kept:], turn=prompt.turn)
            if (key := (id(its_params), id(prompt.turn))) not in resolvers:
                grammar = build_grammar(its_params.structured_outputs, prompt.turn, self.tokenizer)
                if id(its_params) not in bad_words:
                    bad_words[id(its_params)] = bad_word_ids(its_params, self.tokenizer)
                resolvers[key] = Resolver(
                    its_params,
                    info,
                    grammar,
                    self._default_max_tokens,
                    bad_words=bad_words[id(its_params)],
                    seeds=self._seeds,
                )
            token_ids, resolver = prompt.token_ids, resolvers[key]
            samplings = resolver.for_prompt(len(token_ids))
            max_tokens = samplings[0].max_tokens
            if not ((resolver, max_tokens) in checked and _fits(token_ids, max_tokens, info)):
                self._check_logprobs(samplings[0])
                try:
                    check_request(token_ids, samplings[0], info)
                except RequestError as error:
                    if len(prompts) == 1:
                        raise
                    raise RequestError(f"The prompt at index {index}: {error}", error.param) from None
                checked.add((resolver, max_tokens))
            priority = priorities[index] if priorities else 0
            check_number("priority", priority, PRIORITY)
            shared = info, int(priority), parent, PromptScores()
            opened.append([self._answer(prompt, its_params, each, *shared) for each in samplings])
        return opened

    def _check_logprobs(self, sampling: Sampling) -> None:
        most = self._front.max_logprobs
        for name in ("logprobs", "prompt_logprobs"):
            if 0 <= most < (count := getattr(sampling, name) or 0):
                raise RequestError(
                    f"{name} must be at most {most}, not {count}. Ask for fewer, or raise --max-logprobs.",
                    name,
                )

    def _answer(
        self,
        prompt: Prompt,
        params: SamplingParams,
        sampling: Sampling,
        info: EngineInfo,
        priority: int,
        parent: int,
        scores: PromptScores,
    ) -> Answer:
        blank = None
        if params.return_receipt:
            blank = blank_receipt(prompt.token_ids, sampling, stop_strings(params), info, self.source)
            sampling = scored(sampling)
        request = Request(
            next(self._request_ids),
            prompt.token_ids,
            sampling,
            cache_salt=cache_salt(params),
            priority=priority,
            parent=parent,
        )
        return Answer(request, prompt, params, self.tokenizer, blank, scores)

    def need_tokenizer(self, param: str | None) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError("There is no tokenizer (--skip-tokenizer-init). Send token ids.", param)
        return self.tokenizer


def _fits(token_ids: list[int], max_tokens: int, info: EngineInfo) -> bool:
    """If so, `check_request` would find nothing wrong with the prompt itself."""
    if set(map(type, token_ids)) != {int} or len(token_ids) + max(max_tokens, 1) > info.max_model_len:
        return False
    return min(token_ids) >= 0 and max(token_ids) < info.vocab_size

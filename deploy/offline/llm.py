"""Generation from Python, without a server."""

import logging
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NotRequired, Protocol, Self, TypedDict, cast

from tqdm import tqdm

from samebits.cluster.assistant.tools import Tool
from samebits.cluster.options.combined import Options, from_keywords
from samebits.cluster.requests.answer import Answer
from samebits.cluster.requests.intake import Intake
from samebits.cluster.requests.params import SamplingParams
from samebits.cluster.text.chat import Message
from samebits.cluster.text.tokenizer import Prompt
from samebits.deploy.offline.outputs import RequestOutput, request_output
from samebits.errors import RequestError, SamebitsError
from samebits.workers.checkpoints.files import has_adapter
from samebits.workers.garbage import rare_collections
from samebits.workers.messages import EngineInfo
from samebits.workers.sleep_levels import Asleep

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from samebits.workers.checkpoints.named import NamedTensors

logger = logging.getLogger(__name__)

PromptInput = str | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class TokensPrompt(TypedDict):
    """A prompt that is tokenized already."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


class Host(Protocol):
    intake: Intake
    info: EngineInfo

    @property
    def asleep(self) -> Asleep: ...

    def sleep(self, level: int) -> None: ...

    def wake_up(self, tags: Iterable[str] | None) -> None: ...

    def run(self, answers: list[Answer], one_finished: Callable[[], object]) -> None: ...

    def update_weights(self, weights: "str | os.PathLike[str] | NamedTensors") -> None: ...

    def reset_prefix_cache(self) -> None: ...

    def close(self) -> None: ...


def open_host(options: Options) -> Host:
    """One rank needs no Ray, and several need no torch in this process."""
    if options.engine.tensor_parallel_size * options.engine.data_parallel_size == 1:
        from samebits.deploy.offline.in_process import InProcess

        return InProcess(options)
    from samebits.deploy.offline.on_cluster import OnCluster

    return OnCluster(options)


class LLM:
    """A model without a server. `options` are the command line's flags, as keywords."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        resolved = from_keywords(os.fspath(model), **options)
        host = open_host(resolved)
        self._lora_module = resolved.engine.lora_module  # until other weights take its place
        self.info: EngineInfo = host.info
        self._intake = host.intake
        self._host: Host | None = host
        self._turn = threading.Lock()  # the engine has one caller at a time

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """A prompt is a string or a `TokensPrompt`. Results come in the prompts' order.

        `priority` has a whole number for each prompt, and the lower runs first.
        """
        several = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
        listed = list(prompts) if several else [prompts]
        read = [self._prompt(given) for given in listed]
        params = list(map(_salted, listed, self._params_for(len(read), sampling_params)))
        return self._answer(read, params, use_tqdm, priority)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Tool] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list of them."""
        several = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        conversations = cast(Sequence[Sequence[Message]], messages if several else [messages])
        prompts = [
            self._intake.chat_prompt(
                conversation,
                add_generation_prompt,
                chat_template_kwargs,
                tools=tools,
                continue_final_message=continue_final_message,
            )
            for conversation in conversations
        ]
        return self._answer(prompts, self._params_for(len(prompts), sampling_params), use_tqdm)

    def get_tokenizer(self) -> "PreTrainedTokenizerFast":
        """transformers' tokenizer for the model. Changing it changes nothing that this `LLM` does."""
        return self._intake.need_tokenizer(None).pretrained

    def update_weights(self, weights: "str | os.PathLike[str] | NamedTensors") -> str | None:
        """From a checkpoint's folder, or from all or some of its tensors by name. Returns the fingerprint.

        After a RequestError, the old weights are still in place.
        """
        with self._turn:
            host = self._live_host()
            try:
                host.update_weights(weights)
            finally:  # Ctrl-C lets a write finish
                self.info = host.info
            if self._lora_module and isinstance(weights, str | os.PathLike):
                self._warn_of_dropped_adapter(self._lora_module.name, Path(weights).expanduser())
            return self.info.fingerprint

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Frees the cache, and moves the weights to the host. They can be updated there.

        No request is open between calls, so vLLM's `mode` makes no difference.
        """
        if mode not in ("wait", "abort", "keep"):
            raise RequestError(f"`mode` must be wait, abort or keep, not {mode!r}.", "mode")
        with self._turn:
            self._live_host().sleep(level)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """`tags` may name "weights" or "kv_cache" alone. It generates again once it has both."""
        with self._turn:
            self._live_host().wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._live_host().asleep is not None

    def reset_prefix_cache(self) -> None:
        with self._turn:
            self._live_host().reset_prefix_cache()

    def close(self) -> None:
        """Frees the weights and the cache."""
        with self._turn:
            if self._host is not None:
                self._host.close()
                self._host = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _live_host(self) -> Host:
        if self._host is None:
            raise SamebitsError("This LLM was closed. Make a new one.")
        return self._host

    def _warn_of_dropped_adapter(self, name: str, folder: Path) -> None:
        """A server refuses such an update, but an `LLM` has no other way to unload an adapter."""
        if not has_adapter(folder):
            logger.warning("Serving the weights of %s without the adapter %r.", folder, name)
            self._lora_module = None

    def _prompt(self, given: object) -> Prompt:
        if isinstance(given, Mapping):
            if given.get("multi_modal_data"):
                raise RequestError(
                    "`multi_modal_data` is not supported: prompts are text.", "multi_modal_data"
                )
            if given.get("prompt_embeds") is not None:
                raise RequestError("`prompt_embeds` is not supported: prompts are text.", "prompt_embeds")
        match given:
            case {"prompt_token_ids": token_ids}:
                return self._intake.prompt(token_ids)
            case str(text) | {"prompt": str(text)}:
                return self._intake.prompt(text)
        raise RequestError('A prompt must be a string or {"prompt_token_ids": [...]}.', "prompt")

    def _params_for(self, count: int, params: Params) -> Sequence[SamplingParams]:
        if not isinstance(params, Sequence):
            params = [params or self._intake.default_params()] * count
        if not all(isinstance(each, SamplingParams) for each in params):
            raise RequestError(
                "sampling_params must be a SamplingParams or a list of them.", "sampling_params"
            )
        if len(params) != count:
            raise RequestError(
                f"There are {count} prompts and {len(params)} sampling parameters. "
                "Give one for all, or one for each."
            )
        return params

    @rare_collections()  # or making the outputs would set off a walk over all of torch's objects
    def _answer(
        self,
        prompts: list[Prompt],
        params: Sequence[SamplingParams],
        use_tqdm: bool,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        if priority is not None and not (isinstance(priority, Sequence) and len(priority) == len(prompts)):
            raise RequestError(
                f"`priority` must be a list of {len(prompts)} numbers, one a prompt.", "priority"
            )
        opened = self._intake.open(prompts, params, self.info, priority)
        answers = [answer for choices in opened for answer in choices]
        # tqdm's None shows the bar on a terminal only.
        progress = tqdm(total=len(answers), unit="answer", leave=False, disable=None if use_tqdm else True)
        with progress, self._turn:
            if self.is_sleeping():
                raise SamebitsError("This LLM is asleep. Call wake_up() first.")
            self._live_host().run(answers, progress.update)
        for answer in answers:
            if answer.error:
                logger.error("An answer ended with finish_reason 'error': %s", answer.error)
        return [request_output(choices, self._intake.tokenizer) for choices in opened]


def _salted(prompt: object, params: SamplingParams) -> SamplingParams:
    """vLLM takes the salt in the prompt."""
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    return params if salt is None else replace(params, cache_salt=salt)

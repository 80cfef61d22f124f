"""What goes into a replica and what comes out. Plain data: importing this does not import torch."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from samebits.errors import RequestError
from samebits.workers.ranges import INT64_MAX, Range

FinishReason = Literal["stop", "length", "error", "abort"]  # only a front aborts
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
AllReduce = Literal["off", "symm_mem", "nccl", "gloo"]

OWN = ""  # in the place of a folder: the model that the engine was started with


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """Fully resolved: with the weights and the prompt, these decide the answer."""

    max_tokens: Annotated[int, Range(0)]  # 0 only scores the prompt
    temperature: Annotated[float, Range(0, 1e6)] = 0.0  # 0 is greedy
    top_k: Annotated[int, Range(0)] = 0  # 0 keeps every token
    top_p: Annotated[float, Range(0, 1, above=True)] = 1.0
    min_p: Annotated[float, Range(0, 1)] = 0.0
    seed: Annotated[int, Range(-INT64_MAX - 1)] = 0
    choice: Annotated[int, Range(0)] = 0  # which of a prompt's `n` answers this is
    stop_token_ids: tuple[int, ...] = ()  # the model's end tokens included, unless they are to be ignored
    # How many best tokens to report beside each token's own logprob. None reports nothing.
    logprobs: Annotated[int | None, Range(0)] = None
    prompt_logprobs: Annotated[int | None, Range(0)] = None
    presence_penalty: Annotated[float, Range(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, Range(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, Range(0.001, 1000)] = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, bias), each id once
    min_tokens: Annotated[int, Range(0)] = 0  # no stop token is drawn until the answer is this long
    grammar: str | None = None  # llguidance's form of what the answer must match
    allowed_token_ids: tuple[int, ...] = ()  # empty allows every token
    bad_words_token_ids: tuple[tuple[int, ...], ...] = ()  # runs of tokens that the answer never holds


@dataclass(frozen=True, slots=True)
class Request:
    id: int
    prompt: list[int]
    sampling: Sampling
    # The start of the answer, if another replica gave it. The updates go on from there, and none counts as
    # the first. `max_tokens` is still that of the whole answer.
    answered: tuple[int, ...] = ()
    cache_salt: str | None = None  # only requests with the same salt share cached blocks
    # What somebody says that the whole answer is. It is drafted, and the answer ends with the first token
    # that is drawn otherwise.
    expected: tuple[int, ...] = ()
    priority: int = 0  # the lower runs first
    # The same for all that one request of a client asked for, which share their turn. By default, `id`.
    parent: int | None = None


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """New weights in a folder."""

    folder: str
    partial: bool = False  # it holds named tensors, perhaps only some, and no configuration
    every_parameter: bool = False  # of a partial one: it may lack only what a trainer holds as buffers
    hf_overrides: str = "{}"  # for its configuration; as JSON, so that it can be hashed
    base: str | None = None  # if `folder` is an adapter's: that of the weights which it is merged into

    def after(self, earlier: Sequence["Checkpoint"]) -> "Checkpoint":
        """An adapter is for the latest whole checkpoint, and replaces any adapter that this had."""
        if self.base != OWN or not earlier:
            return self
        if earlier[-1].partial:
            raise RequestError(
                "The old weights stay: an adapter needs its base in a folder, and the served weights came as "
                "tensors. First update the weights from a checkpoint's folder.",
                "weights",
            )
        latest = earlier[-1]
        return replace(self, base=latest.folder if latest.base is None else latest.base)

    def under(self, hf_overrides: Mapping[str, Any]) -> "Checkpoint":
        """To be read as the served model was."""
        return self if self.partial else replace(self, hf_overrides=json.dumps(dict(hf_overrides)))


@dataclass(slots=True)  # not frozen, which would make it three times as slow to build
class TokenLogprobs:
    """The floats are fp32 values, held exactly."""

    logprob: float
    top_ids: list[int]  # best first
    top_logprobs: list[float]
    rank: int | None = None  # of a prompt's token, from 1


@dataclass(slots=True)
class Update:
    """What a step added to one request. The last update of a request has a `finish_reason`."""

    id: int
    token_ids: list[int] = field(default_factory=list)  # a stop token is included
    logprobs: list[TokenLogprobs] | None = None  # one for each of `token_ids`
    # On the first update alone: one for each prompt token but the first.
    prompt_logprobs: list[TokenLogprobs] | None = None
    cached_tokens: int = 0  # on the first update alone: prompt tokens that came from the prefix cache
    finish_reason: FinishReason | None = None
    error: str | None = None
    # In place of `logprobs`, from an engine that packs them: its token's fp32 logprob, then the best tokens'
    # uint32 ids, then their fp32 logprobs.
    packed_logprobs: bytes | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineInfo:
    """What a front must know of a replica that has started."""

    fingerprint: str | None  # None without invariance
    device: str
    attention_backend: str
    block_size: int
    cache_blocks: int
    max_model_len: int
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    weight_bytes: int  # of this rank
    all_reduce: AllReduce = "off"  # how floats are added across ranks
    logprobs_mode: LogprobsMode = "raw_logprobs"
    decode_differs: bool = False  # from prefill, with the narrower tier's attention
    llguidance: str | None = None  # its version, if it is installed


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineStats:
    """A replica's load now, and its counters since it started."""

    running: int
    waiting: int
    free_blocks: int  # cached blocks that no request holds included
    preemptions: int
    cache_hit_tokens: int
    graph_replays: int
    drafted_tokens: int = 0  # by speculation
    accepted_tokens: int = 0

"""The engine's options, shared by the command line and `LLM`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from samebits.errors import StartupError

_MAX_DRAFT = _MAX_NGRAM = 64
_DEFAULT_NGRAM = 5


class Speculation(NamedTuple):
    """Draft up to `tokens` tokens, by what followed an earlier copy of a sequence's last few."""

    tokens: int
    shortest_match: int
    longest_match: int


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """None leaves a choice to the engine."""

    model: str
    invariant: bool = True
    device: Literal["cpu", "cuda"] | None = None
    attention_backend: str | None = None
    block_size: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    num_gpu_blocks_override: int | None = None
    gpu_memory_utilization: float = 0.9
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    load_format: Literal["auto", "dummy"] = "auto"
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    expert_placement_strategy: Literal["linear", "round_robin"] = "linear"
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = "raw_logprobs"
    speculative_config: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not self.model:
            raise StartupError("Give a model: a Hugging Face name or a folder.")
        if self.device not in (None, "cpu", "cuda"):
            raise StartupError(f"--device must be cpu or cuda, not {self.device!r}.")
        for name in ("invariant", "enable_prefix_caching", "enforce_eager", "enable_expert_parallel"):
            if (switch := getattr(self, name)) not in (True, False):
                raise StartupError(f"`{name}` must be True or False, not {switch!r}.")
        if not isinstance(self.attention_backend, str | None):
            raise StartupError(f"--attention-backend must be a name, not {self.attention_backend!r}.")
        if self.load_format not in ("auto", "dummy"):
            raise StartupError(f"--load-format must be auto or dummy, not {self.load_format!r}.")
        if (placement := self.expert_placement_strategy) not in ("linear", "round_robin"):
            raise StartupError(
                f"--expert-placement-strategy must be linear or round_robin, not {placement!r}."
            )
        share = self.gpu_memory_utilization
        if not (isinstance(share, int | float) and 0 < share <= 1):
            raise StartupError(f"--gpu-memory-utilization must be above 0 and at most 1, not {share!r}.")
        _check_count("--max-num-seqs", self.max_num_seqs)
        _check_count("--tensor-parallel-size", self.tensor_parallel_size)
        _check_count("--data-parallel-size", self.data_parallel_size)
        for flag, value in (
            ("--block-size", self.block_size),
            ("--max-model-len", self.max_model_len),
            ("--max-num-batched-tokens", self.max_num_batched_tokens),
            ("--num-gpu-blocks-override", self.num_gpu_blocks_override),
        ):
            if value is not None:
                _check_count(flag, value)
        if (mode := self.logprobs_mode) not in ("raw_logprobs", "processed_logprobs"):
            raise StartupError(f"--logprobs-mode must be raw_logprobs or processed_logprobs, not {mode!r}.")
        _read_speculation(self.speculative_config)

    @property
    def speculation(self) -> Speculation | None:
        return _read_speculation(self.speculative_config)


def _read_speculation(given: object) -> Speculation | None:
    if given is None:
        return None
    if not isinstance(given, Mapping) or given.get("method") != "ngram":
        raise StartupError(
            f'--speculative-config must be like {{"method": "ngram", "num_speculative_tokens": 4}}, '
            f"not {given!r}. No other method is implemented."
        )
    keys = ("method", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
    if unknown := [key for key in given if key not in keys]:
        raise StartupError(f"--speculative-config has no key {unknown[0]!r}. It has {', '.join(keys)}.")

    def count(key: str, most: int) -> int:
        return _check_count(f"{key} in --speculative-config", given.get(key), most)

    # As in vLLM, one bound alone stands for both.
    bounds = [count(key, _MAX_NGRAM) for key in keys[2:] if given.get(key) is not None] or [_DEFAULT_NGRAM]
    if bounds[0] > bounds[-1]:
        raise StartupError("prompt_lookup_min in --speculative-config must be at most prompt_lookup_max.")
    return Speculation(count("num_speculative_tokens", _MAX_DRAFT), bounds[0], bounds[-1])


def _check_count(flag: str, value: object, most: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value <= most:
        raise StartupError(f"{flag} must be a whole number from 1 to {most}, not {value!r}.")
    return value

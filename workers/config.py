"""The engine's options, shared by the command line and `LLM`."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from samebits.errors import StartupError
from samebits.workers.options import Kind, check_options, number, option, whole

_MAX_DRAFT = _MAX_NGRAM = 64
_DEFAULT_NGRAM = 5


class Speculation(NamedTuple):
    """Draft up to `tokens` tokens, by what followed an earlier copy of a sequence's last few."""

    tokens: int
    shortest_match: int
    longest_match: int


class LoraModule(NamedTuple):
    name: str
    path: str


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """None leaves a choice to the engine."""

    model: str
    revision: str | None = option(
        None,
        "The Hub branch, tag or commit of the model. It is resolved once, and every worker loads that "
        "commit.",
        shown="the main branch",
    )
    tokenizer: str | os.PathLike[str] | None = option(
        None,
        "A folder or a model on the Hub whose tokenizer and chat template replace the model's.",
        kind=Kind("NAME", "a name or a folder", lambda path: isinstance(path, str | os.PathLike)),
        shown="the model's",
        batch_setting=True,
    )
    tokenizer_revision: str | None = option(
        None,
        "The Hub branch, tag or commit of the tokenizer.",
        shown="the main branch of `--tokenizer`, or else the model's",
        batch_setting=True,
    )
    hf_overrides: Mapping[str, Any] = option(
        dict,
        'Values that replace those in config.json, such as `{"max_position_embeddings": 65536}`. They also '
        "replace those of a weight update.",
        shown="none",
        batch_setting=True,
    )
    download_dir: str | None = option(
        None,
        "Where a model from the Hub is downloaded and cached, on every node.",
        kind=Kind("FOLDER", "the path of a folder", lambda path: isinstance(path, str | os.PathLike)),
        shown="Hugging Face's cache",
    )
    enable_lora: bool = option(
        False,
        "Hold a quantised model in bf16, so that a LoRA adapter can be merged into it later. Any other model "
        "takes an adapter without this.",
    )
    lora_modules: str | Sequence[str | Mapping[str, Any]] | None = option(
        None,
        "Serve this LoRA adapter under NAME, in the place of the model. FOLDER may be a name on the Hub.",
        kind=Kind("NAME=FOLDER"),
        shown="none",
    )
    invariant: bool = option(
        True,
        "Give the same bits for the same request, whatever else runs. Off, the stock kernels run, and "
        "nothing is promised.",
        variable="VLLM_BATCH_INVARIANT",
    )
    device: Literal["cpu", "cuda"] | None = option(
        None, "Where the model runs.", shown="cuda if there is a GPU, else cpu"
    )
    attention_backend: str | None = option(
        None,
        "The attention backend, such as `TRITON_ATTN` or `FLASHINFER`.",
        shown="the best for the device, the model and `--invariant`",
        variable="VLLM_ATTENTION_BACKEND",
    )
    block_size: int | None = option(
        None, "Tokens in a block of the KV cache.", shown="the backend's choice, 64 for Triton's and else 16"
    )
    max_model_len: int | None = option(
        None,
        "The most tokens in a prompt and its answer together.",
        shown="the model's context length, or what the KV cache holds if that is less",
    )
    max_num_seqs: int = option(256, "The most sequences in one step of a replica.")
    max_num_batched_tokens: int | None = option(
        None,
        "The most tokens in one step of a replica. A longer prompt is prefilled in chunks.",
        shown="8192 on a GPU, or 2048 if most layers have windows and some do not; 256 on a CPU",
    )
    num_gpu_blocks_override: int | None = option(
        None,
        "The size of the KV cache in blocks. It works on a CPU too.",
        shown="on a GPU, what `--gpu-memory-utilization` leaves; on a CPU, 16384 tokens or one full "
        "sequence, within 2 GiB unless `--max-model-len` needs more",
    )
    gpu_memory_utilization: float = option(
        0.9,
        "The share of each GPU's memory for the weights, the activations and the KV cache.",
        kind=number("SHARE", "above 0 and at most 1", lambda share: 0 < share <= 1),
    )
    enable_prefix_caching: bool = option(True, "Reuse the KV cache of earlier prompts that begin alike.")
    enforce_eager: bool = option(False, "Run without CUDA graphs.")
    load_format: Literal["auto", "dummy"] = option(
        "auto", "`auto` reads the checkpoint. `dummy` makes random weights, the same on every device."
    )
    tensor_parallel_size: int = option(1, "How many ranks each layer is split over (TP).", short="-tp")
    data_parallel_size: int = option(
        1, "How many replicas there are (DP), each with its own scheduler and KV cache.", short="-dp"
    )
    enable_expert_parallel: bool = option(
        False, "Spread the whole experts of an MoE model over all TP x DP ranks (EP)."
    )
    expert_placement_strategy: Literal["linear", "round_robin"] = option(
        "linear", "Under EP, `linear` gives each rank consecutive experts, and `round_robin` deals them out."
    )
    gather: Literal["nccl", "symm_mem"] = option(
        "nccl",
        "How ranks on GPUs gather. `symm_mem` writes a small step's TP columns and EP answers straight into "
        "the peers' memory, and is checked against NCCL at each start.",
    )
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = option(
        "raw_logprobs",
        "Report logprobs before (raw) or after (processed) penalties, temperature and truncation.",
        batch_setting=True,
    )
    speculative_config: Mapping[str, Any] | None = option(
        None,
        'N-gram speculative decoding, such as `{"method": "ngram", "num_speculative_tokens": 4}`. It may '
        f"also hold `prompt_lookup_min` and `prompt_lookup_max`, which are {_DEFAULT_NGRAM} if both are "
        "left out.",
        shown="no speculation",
    )

    def __post_init__(self) -> None:
        if not self.model:
            raise StartupError("Give a model: a Hugging Face name or a folder.")
        _read_speculation(self.speculative_config)
        _read_lora_module(self.lora_modules)
        check_options(self)
        try:
            json.dumps(dict(self.hf_overrides))
        except (TypeError, ValueError) as error:
            raise StartupError(f"--hf-overrides may hold only what config.json can: {error}.") from None

    @property
    def speculation(self) -> Speculation | None:
        return _read_speculation(self.speculative_config)

    @property
    def lora_module(self) -> LoraModule | None:
        return _read_lora_module(self.lora_modules)


def _read_lora_module(given: object) -> LoraModule | None:
    if not given:
        return None
    entry, *others = given if isinstance(given, list | tuple) else [given]
    if others:
        raise StartupError("--lora-modules takes one adapter. Start a server for each, or load them in turn.")
    if isinstance(entry, str) and entry.startswith("{"):  # vLLM's other form
        with suppress(ValueError):
            entry = json.loads(entry)
    elif isinstance(entry, str):
        entry = dict(zip(("name", "path"), entry.split("=", 1), strict=False))
    match entry:
        case {"name": str(name), "path": str(path)} if name and path:
            return LoraModule(name, path)
    raise StartupError(f"--lora-modules must be NAME=FOLDER, not {given!r}.")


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
        kind, value = whole(most=most), given.get(key)
        if not kind.accepts(value):
            raise StartupError(f"{key} in --speculative-config must be {kind.wanted}, not {value!r}.")
        return int(given[key])

    # As in vLLM, one bound alone stands for both.
    bounds = [count(key, _MAX_NGRAM) for key in keys[2:] if given.get(key) is not None] or [_DEFAULT_NGRAM]
    if bounds[0] > bounds[-1]:
        raise StartupError("prompt_lookup_min in --speculative-config must be at most prompt_lookup_max.")
    return Speculation(count("num_speculative_tokens", _MAX_DRAFT), bounds[0], bounds[-1])

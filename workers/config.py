"""The engine's options, shared by the command line and `LLM`."""

from dataclasses import dataclass
from typing import Literal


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

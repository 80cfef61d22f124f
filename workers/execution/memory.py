"""Whether the weights fit, how many blocks the cache gets, and how long a sequence those hold."""

import logging
import os
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from samebits.errors import StartupError
from samebits.kernels.attention.base import PagedAttention
from samebits.workers.config import EngineConfig
from samebits.workers.execution.runner import Runner
from samebits.workers.execution.warmup import run_largest, run_largest_graph
from samebits.workers.models.spec import ModelSpec
from samebits.workers.models.weights import describe_weights
from samebits.workers.parallel.ranks import Ranks

logger = logging.getLogger(__name__)

GIB = 2**30
# Even a tiny model gets no more than this: slots are int32, and the pool keeps lists of its blocks.
_MAX_CACHE_TOKENS = 2**24
# What the driver may still need for graphs and kernels.
_GPU_HEADROOM = GIB
# A CPU shares its memory with everything else, so by default the cache takes little.
_CPU_CACHE_TOKENS = 16384
_CPU_CACHE_STATES = 16
_CPU_CACHE_BYTES = 2 * GIB


def check_weights_fit(spec: ModelSpec, ranks: Ranks) -> None:
    """Refuse before a long download, and before the system would kill the process for want of memory."""
    weights = describe_weights(spec, ranks.shard).values()
    needed = ranks.tenants * sum(
        len(part.span) * w.columns.largest(part.columns) * (1 if spec.uses_fp8 else min(w.dtype.itemsize, 2))
        for w in weights
        for part in w.parts
    )
    device = ranks.device
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
    else:
        free = available_host_memory()
    if needed > free:
        raise StartupError(
            f"The weights need at least {needed / GIB:.1f} GiB, but {device} has {free / GIB:.1f} GiB free. "
            "Free some memory, use a smaller model, or spread it wider with --tensor-parallel-size."
        )


def cache_blocks(config: EngineConfig, runner: Runner, ranks: Ranks, reserve: int) -> int:
    """The same on every rank. On a GPU this runs the largest steps, to see what they and `reserve` leave."""
    attention = runner.attention
    on_gpu = runner.device.type == "cuda"
    room = (
        _gpu_room(config, runner, ranks.tenants, reserve)
        if on_gpu
        else available_host_memory() // ranks.tenants
    )
    fitting: int = min(ranks.everyone.gather_json(max(room, 0) // attention.block_bytes))
    if (wanted := config.num_gpu_blocks_override) is not None:
        if wanted > fitting:
            raise StartupError(
                f"--num-gpu-blocks-override {wanted} needs {wanted * attention.block_bytes / GIB:.2f} GiB, "
                f"but there is memory for only {fitting} blocks. Lower it or leave it out."
            )
        return wanted
    if on_gpu:
        return min(fitting, _MAX_CACHE_TOKENS // attention.capacity.block_size)
    capacity = attention.capacity
    sequence, groups = capacity.most_blocks(capacity.length), capacity.groups
    usual = _CPU_CACHE_TOKENS // capacity.block_size * len(groups.windows)
    modest = min(
        max(sequence, usual + _CPU_CACHE_STATES * groups.state_blocks),
        _CPU_CACHE_BYTES // attention.block_bytes,
        fitting // 2,
    )
    return modest if config.max_model_len is None else min(max(modest, sequence), fitting)


def fit_length(config: EngineConfig, attention: PagedAttention, blocks: int) -> int:
    """The longest sequence to accept. The cache must hold one, and a length that the user set is kept."""
    length = attention.capacity.length
    slots = bisect_right(range(1, length + 1), blocks, key=attention.capacity.most_blocks)
    if slots == length:
        return length
    if config.num_gpu_blocks_override is not None:
        remedy = "raise --num-gpu-blocks-override"
    elif attention.device.type == "cuda":
        remedy = "raise --gpu-memory-utilization, lower --max-num-batched-tokens or free the GPU's memory"
    elif config.max_model_len is None and slots:
        remedy = "set --max-model-len"
    else:
        remedy = "free some memory"
    if slots == 0:
        raise StartupError(f"The weights leave no memory for the cache. Use a smaller model, or {remedy}.")
    if config.max_model_len is not None:
        raise StartupError(
            f"The cache holds {slots} tokens, too few for one sequence of --max-model-len {length}. "
            f"Lower that to {slots}, or {remedy}."
        )
    logger.warning(
        "Sequences are limited to the cache's %d tokens, not the model's %d. For more, %s.",
        slots,
        length,
        remedy,
    )
    return slots


def available_host_memory() -> int:
    """In bytes, within a container's limit."""
    available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, KeyError):
        available = _read_counters("/proc/meminfo")["MemAvailable:"] * 1024
    with suppress(OSError, KeyError, ValueError):  # no control group, or its limit is "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - _read_counters("/sys/fs/cgroup/memory.stat")["anon"])
    return available


def _read_counters(path: str) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, Path(path).read_text().splitlines())}


def _gpu_room(config: EngineConfig, runner: Runner, tenants: int, reserve: int) -> int:
    steps = _peak(partial(run_largest, runner)) + reserve
    if not config.enforce_eager:
        # The graphs keep a pool of their own. Those of other sizes leave gaps in it.
        steps += min(2 * _peak(partial(run_largest_graph, runner)) + reserve, steps)
    free, total = torch.cuda.mem_get_info()
    allowed = int(total * config.gpu_memory_utilization) // tenants
    return min(allowed - torch.cuda.memory_reserved(), free // tenants - _GPU_HEADROOM) - steps


def _peak(run: Callable[[], None]) -> int:
    """The bytes that it needs only while it runs."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run()
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    return peak - torch.cuda.memory_reserved()

"""From a configuration to a runner that is loaded, sized and warm."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from samebits.errors import SamebitsError, StartupError
from samebits.kernels.attention.base import Capacity
from samebits.kernels.backends.selector import Selection, select
from samebits.workers.config import EngineConfig
from samebits.workers.execution import memory, warmup
from samebits.workers.execution.expert_steps import ExpertSteps
from samebits.workers.execution.lockstep import Lockstep
from samebits.workers.execution.runner import Runner
from samebits.workers.fingerprint import fingerprinter, self_test
from samebits.workers.grammars import llguidance_version
from samebits.workers.messages import Checkpoint, EngineInfo
from samebits.workers.models.caches import build_attention, cache_groups
from samebits.workers.models.description import ModelDescription, describe_model
from samebits.workers.models.layouts import check_layout
from samebits.workers.models.load import attention_shape, load_model
from samebits.workers.models.spec import ModelSpec
from samebits.workers.parallel.experts import ExpertExchange, ExpertSizes
from samebits.workers.parallel.rank_info import RankInfo
from samebits.workers.parallel.ranks import Ranks
from samebits.workers.progress import progress
from samebits.workers.weight_updates import WeightUpdates
from samebits.workers.whole_weights import WholeWeights

logger = logging.getLogger(__name__)

_DEFAULT_BATCHED_TOKENS = {"cuda": 8192, "cpu": 256}
# Each group of windowed layers holds the keys of two steps, which in a large Gemma would fill the cache.
_WINDOWED_TOKENS = 2048


class Started(NamedTuple):
    runner: Runner
    selection: Selection
    info: EngineInfo
    lockstep: Lockstep
    description: ModelDescription
    weights: WeightUpdates
    passes_self_test: Callable[[], bool]  # whether it gives what it gave at the start


@torch.inference_mode(False)  # or the cache could be written only in that mode
def start(
    config: EngineConfig,
    rank_info: RankInfo | None = None,
    updates: Sequence[Checkpoint] = (),
    description: ModelDescription | None = None,
) -> Started:
    """Every rank of a group calls this at the same time. What one of them refuses, all refuse."""
    if (default := torch.get_default_device()).type != "cpu":
        raise StartupError(
            f"torch's default device is {default}, and the engine needs it to be the CPU. Call "
            "torch.set_default_device(None), and choose the engine's device with `device`."
        )
    ranks = Ranks(config, rank_info)
    try:
        return _start(config, ranks, updates, description)
    except BaseException as error:
        ranks.close(in_collective=not isinstance(error, SamebitsError))
        # Raising anew in here would keep the traceback, and with it the tensors.
        if not isinstance(error, torch.OutOfMemoryError):
            raise
    raise StartupError(
        f"The GPU has too little free memory for {config.model}. Free its memory, use a smaller model, "
        "or lower --max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
    )


def _start(
    config: EngineConfig, ranks: Ranks, updates: Sequence[Checkpoint], description: ModelDescription | None
) -> Started:
    device = ranks.device
    say = logger.info if ranks.logs_for_cluster else logger.debug
    # Whatever can be refused without the weights is refused before they are fetched.
    with ranks.together():
        description = description or describe_model(config)
        spec = description.spec
        check_layout(config, spec)
        shape = attention_shape(spec, ranks.shard)
        selection = select(shape, device.type, config.invariant, config.attention_backend, config.block_size)
        for level, note in selection.notes if ranks.logs_for_cluster else ():
            logger.log(level, "%s", note)
        if config.speculative_config and selection.decode_differs:
            raise StartupError(
                f"--speculative-config cannot be used with {selection.name}, whose decode differs from its "
                "prefill. Leave it out, or use the default attention backend."
            )
        capacity = _capacity(config, spec, ranks, selection.block_size)
        memory.check_weights_fit(spec, ranks)

    successor = updates[0] if updates and not updates[0].partial else None  # to the model's own weights
    kernels = ranks.kernels()
    whole = WholeWeights(description, ranks.shard, kernels, dummy=config.load_format == "dummy")
    exchange = None
    if spec.experts and ranks.shard.spreads_experts:
        sizes = ExpertSizes(spec.experts.count, spec.experts.top_k, spec.hidden_size, spec.experts.width)
        exchange = ExpertExchange(
            ranks.experts, ranks.tensor.group, ranks.shard, sizes, capacity.tokens, device
        )
    with ranks.together():
        source = whole.open(successor) if successor else whole.open_first()
        model = load_model(spec, source, kernels, shard=ranks.shard, tensor=ranks.tensor, exchange=exchange)
        del source  # it maps the files
        attention = build_attention(spec, ranks.shard, selection, kernels, capacity)
    each = " on each rank" if ranks.everyone.size > 1 else ""
    say(
        "Loaded %s on %s: %.2f GiB of weights%s.", config.model, device, model.weight_bytes / memory.GIB, each
    )
    deviation = None
    if kernels.invariant:
        progress.begin("Running the self-test, and compiling its kernels if they are not cached")
        deviation = self_test(kernels, spec)
    fingerprint = fingerprinter(kernels, spec, selection, ranks.everyone, deviation)
    name = fingerprint(model.digest)
    weights = WeightUpdates(model, partial(whole.open, finite=True), ranks, fingerprint)
    for update in updates[1:] if successor else updates:
        weights.stage(update)
        name = weights.commit()

    progress.begin("Sizing the cache")
    attention.allocate(1)
    runner = Runner(model, attention, config)
    expert_steps = None
    if exchange:
        runner.graphs = expert_steps = ExpertSteps(model, attention, exchange)
    blocks = memory.cache_blocks(config, runner, ranks, exchange.most_bytes if exchange else 0)
    with ranks.together():
        length = memory.fit_length(config, attention, blocks)
        attention.allocate(blocks)
    say(
        "The cache holds %d tokens in %.2f GiB.",
        blocks * capacity.block_size,
        blocks * attention.block_bytes / memory.GIB,
    )

    progress.begin("Warming up, and compiling the kernels that are not cached")
    warmup.run_samplers(runner)
    if device.type == "cuda":
        if exchange and (experts := model.local_experts):
            warmup.run_received_rows(
                partial(experts, kernels), exchange.most_received, spec.hidden_size, device
            )
        warmup.run_sizes(runner, capture=not config.enforce_eager)
    say("Invariance is %s.", "off" if name is None else f"on, with fingerprint {name}")
    info = EngineInfo(
        fingerprint=name,
        device=device.type,
        attention_backend=selection.name,
        block_size=capacity.block_size,
        cache_blocks=blocks,
        max_model_len=length,
        vocab_size=spec.vocab_size,
        eos_token_ids=tuple(spec.eos_token_ids),
        weight_bytes=model.weight_bytes,
        all_reduce=ranks.all_reduce,
        logprobs_mode=config.logprobs_mode,
        decode_differs=selection.decode_differs,
        llguidance=llguidance_version(),
    )
    lockstep = Lockstep(ranks, expert_steps)
    return Started(
        runner, selection, info, lockstep, description, weights, lambda: self_test(kernels, spec) == deviation
    )


def _capacity(config: EngineConfig, spec: ModelSpec, ranks: Ranks, block_size: int) -> Capacity:
    length = config.max_model_len or spec.max_positions
    if length > spec.max_positions:
        raise StartupError(
            f"--max-model-len {length} is above this model's {spec.max_positions} positions. Lower it."
        )
    groups, usual = cache_groups(spec, ranks.shard, block_size), _DEFAULT_BATCHED_TOKENS[ranks.device.type]
    tokens = config.max_num_batched_tokens or (
        min(usual, _WINDOWED_TOKENS) if len(groups.windows) > 2 else usual
    )
    sequences = min(config.max_num_seqs, tokens)
    return Capacity(min(tokens, sequences * length), sequences, length, block_size, groups)

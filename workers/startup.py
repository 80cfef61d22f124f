"""From a configuration to a runner that is loaded, sized and warm."""

import gc
import logging

import torch

from samebits.kernels.attention.base import Capacity
from samebits.kernels.attention.selector import Selection, select
from samebits.kernels.errors import StartupError
from samebits.kernels.sets import kernel_set
from samebits.workers.checkpoints.locate import locate
from samebits.workers.config import EngineConfig
from samebits.workers.execution import memory, warmup
from samebits.workers.execution.runner import Runner
from samebits.workers.fingerprint import fingerprint
from samebits.workers.messages import EngineInfo
from samebits.workers.models.load import attention_shape, load_model
from samebits.workers.models.rope import rotary_table
from samebits.workers.models.spec import ModelSpec, read_spec

logger = logging.getLogger(__name__)

_DEFAULT_BATCHED_TOKENS = {"cuda": 8192, "cpu": 256}


def start(config: EngineConfig) -> tuple[Runner, Selection, EngineInfo]:
    try:
        return _start(config, _choose_device(config.device))
    except torch.OutOfMemoryError:
        pass  # raising in here would keep the traceback, and with it the tensors
    raise StartupError(
        f"The GPU has too little free memory for {config.model}. Free its memory, use a smaller model, "
        "or lower --max-num-batched-tokens, --max-num-seqs or --gpu-memory-utilization."
    )


def _start(config: EngineConfig, device: torch.device) -> tuple[Runner, Selection, EngineInfo]:
    # Whatever can be refused without the weights is refused before they are fetched.
    spec = read_spec(locate(config.model, weights=False))
    shape = attention_shape(spec)
    selection = select(shape, device.type, config.invariant, config.attention_backend, config.block_size)
    for level, note in selection.notes:
        logger.log(level, "%s", note)
    capacity = _capacity(config, spec, device, selection.block_size)
    memory.check_weights_fit(spec, device)

    dummy = config.load_format == "dummy"
    kernels = kernel_set(device, config.invariant)
    model = load_model(spec, locate(config.model, weights=not dummy), kernels, dummy=dummy)
    logger.info(
        "Loaded %s on %s: %.2f GiB of weights.", config.model, device, model.weight_bytes / memory.GIB
    )
    name = fingerprint(kernels, spec, model.weights_digest, selection)

    attention = selection.build(kernels, shape, capacity, rotary_table(spec, capacity.length))
    attention.allocate(1)
    runner = Runner(model, attention)
    blocks = memory.cache_blocks(config, runner)
    length = memory.fit_length(config, attention, blocks)
    attention.allocate(blocks)
    logger.info(
        "The cache holds %d tokens in %.2f GiB.",
        blocks * capacity.block_size,
        blocks * attention.block_bytes / memory.GIB,
    )

    warmup.run_samplers(runner)
    if device.type == "cuda":
        warmup.run_sizes(runner, capture=not config.enforce_eager)
        # A full collection would walk all of torch's objects, and stall the GPU for dozens of steps.
        gc.collect()
        gc.freeze()
    logger.info("Invariance is %s.", "off" if name is None else f"on, with fingerprint {name}")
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
    )
    return runner, selection, info


def _choose_device(name: str | None) -> torch.device:
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        cause = "torch sees no GPU" if torch.version.cuda else "this build of torch has no CUDA"
        raise StartupError(f"--device cuda cannot be used: {cause}. Use --device cpu, or leave the flag out.")
    return torch.device("cpu")


def _capacity(config: EngineConfig, spec: ModelSpec, device: torch.device, block_size: int) -> Capacity:
    length = config.max_model_len or spec.max_positions
    if length > spec.max_positions:
        raise StartupError(
            f"--max-model-len {length} is above this model's {spec.max_positions} positions. Lower it."
        )
    tokens = config.max_num_batched_tokens or _DEFAULT_BATCHED_TOKENS[device.type]
    sequences = min(config.max_num_seqs, tokens)
    return Capacity(min(tokens, sequences * length), sequences, length, block_size)

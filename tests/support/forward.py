"""Driving a model without the engine: one sequence, in one step."""

import numpy as np
import torch

from samebits.kernels.attention.base import Capacity, StateLayout, StepLayout
from samebits.kernels.backends.selector import select
from samebits.kernels.sets import kernel_set
from samebits.workers.models.caches import build_attention, cache_groups
from samebits.workers.models.load import attention_shape, load_model
from samebits.workers.models.spec_reader import read_spec
from samebits.workers.parallel.shard import UNCUT


def load(folder, *, dummy=False, device="cpu", invariant=True):
    return load_model(read_spec(folder), folder, kernel_set(torch.device(device), invariant), dummy=dummy)


def random_tokens(count):
    return np.random.default_rng(0).integers(384, size=count).tolist()


def logits(model, tokens, shape=None):
    shape, count = shape or attention_shape(model.spec), len(tokens)
    selection = select(shape, "cpu", model.kernels.invariant, None, None)
    groups = cache_groups(model.spec, UNCUT, selection.block_size)
    capacity = Capacity(
        tokens=count, sequences=1, length=count, block_size=selection.block_size, groups=groups
    )
    attention = build_attention(model.spec, UNCUT, selection, model.kernels, capacity)
    each = -(-count // selection.block_size)
    blocks = np.arange(each * len(groups.windows) + groups.state_blocks, dtype=np.int32)
    attention.allocate(len(blocks))
    *tables, state = np.split(blocks, each * np.arange(1, len(groups.windows) + 1))
    zero, *sizes = map(np.int32, ([0], [count], [count], [0, each]))
    attention.begin(
        StepLayout(zero, *sizes, tables[0], tables[1:], StateLayout(state[None], zero, zero)), count
    )
    return model.logits(model.forward(torch.tensor(tokens, dtype=torch.int32), attention))

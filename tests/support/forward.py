"""Driving a model without the engine: one sequence, in one step."""

import numpy as np
import torch

from samebits.kernels.attention.base import Capacity, StepLayout
from samebits.kernels.backends.selector import select
from samebits.kernels.sets import kernel_set
from samebits.workers.models.load import attention_shape, load_model
from samebits.workers.models.rope import rotary_table
from samebits.workers.models.spec_reader import read_spec


def load(folder, *, dummy=False, device="cpu", invariant=True):
    return load_model(read_spec(folder), folder, kernel_set(torch.device(device), invariant), dummy=dummy)


def random_tokens(count):
    return np.random.default_rng(0).integers(384, size=count).tolist()


def logits(model, tokens, shape=None):
    shape, count = shape or attention_shape(model.spec), len(tokens)
    selection = select(shape, "cpu", model.kernels.invariant, None, None)
    capacity = Capacity(tokens=count, sequences=1, length=count, block_size=selection.block_size)
    attention = selection.build(model.kernels, shape, capacity, rotary_table(model.spec, count))
    blocks = -(-count // selection.block_size)
    attention.allocate(blocks)
    columns = ([0], [count], [count], [0, blocks], range(blocks))
    attention.begin(StepLayout(*(np.array(column, dtype=np.int32) for column in columns)), count)
    return model.logits(model.forward(torch.tensor(tokens, dtype=torch.int32), attention))

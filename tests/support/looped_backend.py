"""A backend of the narrower tier that runs on a CPU."""

from dataclasses import replace
from functools import partial

import torch

from samebits.kernels.attention import looped
from samebits.kernels.backends import selector
from samebits.kernels.backends.table import BACKENDS, Tier
from samebits.kernels.stock.attention import plan_latent_decode


def add_looped_cpu_backend(monkeypatch):
    [full] = [backend for backend in BACKENDS if backend.name == "CPU_MLA"]

    def build(kernels, shape, capacity, rotary):
        plan = partial(plan_latent_decode, capacity.block_size)
        return looped.LoopedLatentAttention(full.build(kernels, shape, capacity, rotary), plan, loop=True)

    monkeypatch.setattr(selector, "BACKENDS", [replace(full, name="LOOPED", tier=Tier.BATCH, build=build)])
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no GPU")

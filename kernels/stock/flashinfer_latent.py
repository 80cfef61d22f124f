"""FlashInfer's MLA decode kernel, which FLASHINFER_MLA loops over."""

from functools import partial

import numpy as np
import torch
from flashinfer.mla import BatchMLAPagedAttentionWrapper
from torch import Tensor

from samebits.kernels.arithmetic import LN_2
from samebits.kernels.attention.base import AttentionShape
from samebits.kernels.attention.looped import Context, Decode
from samebits.kernels.stock.flashinfer_plans import Planned, offsets, pinned

_WORKSPACE_BYTES = 128 << 20
# A wrapper holds one plan, in 8 MiB on the GPU and 8 MiB pinned. Further calls of a step share the last
# wrapper, and so plan again in each layer.
_WRAPPERS = 64


class FlashInferPlanner:
    def __init__(self, device: torch.device, shape: AttentionShape, block_size: int) -> None:
        self._shape = shape
        self._block_size = block_size
        self._workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrappers: list[Planned] = []
        self._planned_for: dict[Planned, list[Context]] = {}

    def plan(self, calls: list[list[Context]]) -> list[Decode]:
        while len(self._wrappers) < min(len(calls), _WRAPPERS):
            self._wrappers.append(Planned(BatchMLAPagedAttentionWrapper(self._workspace)))
        return [
            partial(self._decode, self._wrappers[min(index, _WRAPPERS - 1)], contexts)
            for index, contexts in enumerate(calls)
        ]

    def _decode(
        self, wrapper: Planned, contexts: list[Context], absorbed: Tensor, turned: Tensor, cache: Tensor
    ) -> Tensor:
        shape = self._shape
        if self._planned_for.get(wrapper) is not contexts:
            self._planned_for[wrapper] = contexts
            wrapper.plan(
                qo_indptr=offsets([1] * len(contexts)),
                kv_indptr=offsets([len(context.blocks) for context in contexts]),
                kv_indices=pinned(np.concatenate([context.blocks for context in contexts])),
                kv_len_arr=pinned([context.length for context in contexts]),
                num_heads=shape.heads,
                head_dim_ckv=shape.latent_size,
                head_dim_kpe=shape.head_size,
                page_size=self._block_size,
                causal=False,  # a context ends at its query
                sm_scale=LN_2,  # scores are already exponents of 2
            )
        latents, keys = cache.split_with_sizes([shape.latent_size, shape.head_size], dim=-1)
        return wrapper.run(absorbed, turned, latents, keys)

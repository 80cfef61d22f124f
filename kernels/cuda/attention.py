"""The TRITON_ATTN and TRITON_MLA backends."""

from typing import Any

from torch import Tensor

from samebits.kernels.arithmetic import KEY_TILE
from samebits.kernels.attention.base import (
    AttentionShape,
    Capacity,
    HeadAttention,
    HeadNorms,
    LatentAttention,
)
from samebits.kernels.cuda import cache_write, paged_attention
from samebits.kernels.cuda.launch import Constants, ceil_div, hardware, launch
from samebits.kernels.cuda.paged_backend import Call, Phase, TritonPaged
from samebits.kernels.interface import KernelSet

# With MLA, a step of at most so many lanes takes the kernels of hopper/latent_decode.py.
_FEW_LANES = 32
_MERGED_JOBS_AT_ONCE = 16


class TritonAttention(TritonPaged, HeadAttention):
    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        return (blocks, 2, self.shape.kv_heads, self.capacity.block_size, self.shape.head_size)

    def attend(
        self, layer: int, qkv: Tensor, norms: HeadNorms | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        shape = self.shape
        queries = qkv.new_empty((len(qkv), shape.heads * shape.head_size))
        query_gain, key_gain, epsilon = norms or (None, None, 0.0)
        launch(
            cache_write.write_heads,
            (len(qkv), 3 if self.has_keys(qkv) else 1),
            *(qkv, qkv.stride(0), query_gain, key_gain, float(epsilon), shape.query_scale),
            *(self.rotary, self._places, queries, self.cache[layer], self.faults),
            *(self._heads(count, shape.head_size) for count in (shape.heads, shape.kv_heads)),
            *(self.capacity.block_size, shape.value_norm),
        )
        return self._attend(layer, queries, None, sinks)

    def _prefill_on_hopper(self, phase: Phase, programs: int, call: Call) -> None:
        from samebits.kernels.cuda.hopper.head_prefill import prefill_heads

        jobs = self._step, phase.job_span
        prefill_heads(programs, call.queries, call.cache, jobs, call.out, phase.config)


class TritonLatentAttention(TritonPaged, LatentAttention):
    def __init__(
        self, kernels: KernelSet[Any], shape: AttentionShape, capacity: Capacity, rotary: Tensor
    ) -> None:
        super().__init__(kernels, shape, capacity, rotary)
        spreads = hardware().has_gluon and capacity.block_size >= KEY_TILE and shape.heads <= _FEW_LANES
        keys = ceil_div(capacity.length, KEY_TILE) * KEY_TILE
        self._scores = self._partials.new_empty((_FEW_LANES if spreads else 0, keys))

    def store(self, layer: int, turning: Tensor, latents: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        shape = self.shape
        turned = turning.new_empty(turning.shape)
        launch(
            cache_write.write_latents,
            (len(turning), 2),
            *(turning, turning.stride(0), turning.stride(1), latents, latents.stride(0)),
            *(gain, float(epsilon), shape.query_scale, self.rotary, self._places),
            *(turned, self.cache[layer], self.faults),
            *(self._heads(count, shape.head_size) for count in (shape.heads, 1)),
            self._heads(1, shape.latent_size),
            num_warps=2,
        )
        return turned

    def mix(self, layer: int, absorbed: Tensor, turned: Tensor) -> Tensor:
        return self._attend(layer, absorbed.contiguous(), turned.contiguous(), None)

    def _prefill_on_hopper(self, phase: Phase, programs: int, call: Call) -> None:
        from samebits.kernels.cuda.hopper.latent_prefill import prefill_latents

        # The decode kernel comes after, so its partial states' memory is free.
        jobs = self._step, phase.job_span
        prefill_latents(programs, call.both_queries, call.cache, jobs, self._partials, call.out, phase.config)

    def _run_decodes(self, jobs: int, call: Call) -> None:
        config = self._decode.config
        if len(call.queries) * self._group <= len(self._scores) and not self._sharing:
            from samebits.kernels.cuda.hopper.latent_decode import decode_latents

            scratch = self._scores, self._partials, self._arrivals
            decode_latents(
                call.both_queries, call.cache, (self._step, self._decode.job_span), scratch, call.out, config
            )
            return
        super()._run_decodes(jobs, call)
        launch(
            paged_attention.merge_pieces,
            (1, min(jobs, _MERGED_JOBS_AT_ONCE), min(config.lanes, self._group)),
            *(self._step, self._merges, self._partials, call.out, Constants(config)),
            num_warps=2,
            maxnreg=128,  # or the compiler would save registers by loading one state at a time
        )

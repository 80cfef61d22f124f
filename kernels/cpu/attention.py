"""The attention backends of a CPU. They take any head size and any block size."""

from typing import Literal

import numpy as np
import torch
from torch import Tensor, bfloat16, float32

from samebits.kernels.attention.base import (
    HeadAttention,
    HeadNorms,
    LatentAttention,
    PagedAttention,
    StepLayout,
)
from samebits.kernels.cpu import paged_attention, store
from samebits.kernels.cpu.matmul import PANEL_COST
from samebits.kernels.cpu.memory import address


class _CpuPagedAttention(PagedAttention):
    """A slot of the cache holds one entry for each key head."""

    def begin(self, layout: StepLayout, rows: int) -> None:
        positions, slots = layout.locate_tokens(self.capacity.block_size)
        # Compiled code checks no bounds.
        if not len(positions) <= rows <= self.capacity.tokens:
            raise ValueError(f"{len(positions)} tokens in {rows} rows do not fit {self.capacity}.")
        if np.any(positions >= len(self.rotary)):
            raise ValueError(f"A position lies beyond the rotary table's {len(self.rotary)}.")
        if np.any((layout.blocks < 0) | (layout.blocks >= self.cache.shape[1])):
            raise ValueError(f"A block lies outside the cache's {self.cache.shape[1]}.")
        self.faults.zero_()
        self.rotary = self.rotary.float().contiguous()
        self._rows, self._tokens, self._sequences = rows, len(positions), len(layout.starts)
        self._positions, self._slots, *self._tables = (
            torch.from_numpy(part.astype(np.int32))
            for part in (positions, slots, layout.starts, layout.counts, layout.block_offsets, layout.blocks)
        )
        self._keys_read = int(positions.sum()) + PANEL_COST * int((layout.starts + layout.counts).sum())

    def _turn(
        self,
        source: int,
        strides: tuple[int, int],
        heads: int,
        gain: Tensor | None,
        epsilon: float,
        role: Literal["query", "key", "value"],
    ) -> Tensor:
        size, gain = self.shape.head_size, None if gain is None else gain.float()
        _, tables, pairs = self.rotary.shape
        out = self._new_rows(heads, size)
        store.turn_heads(
            *(source, *strides, self._tokens, heads, size),
            gain=address(gain, float32, size),
            epsilon=float(epsilon),
            rotary=self.rotary.data_ptr() + (role == "query") * (tables - 2) * pairs * float32.itemsize,
            rotary_stride=tables * pairs,
            half=0 if role == "value" else pairs,
            positions=self._positions.data_ptr(),
            scale=self.shape.query_scale if role == "query" else 1.0,
            out=out.data_ptr(),
        )
        return out

    def _new_rows(self, *shape: int) -> Tensor:
        # Padding is zeroed, since NaN would send later products down their slow path.
        allocate = torch.empty if self._rows == self._tokens else torch.zeros
        return allocate(self._rows, *shape, dtype=bfloat16)

    def _write(self, cache: Tensor, left: Tensor, right: int, right_stride: int) -> None:
        store.write_entries(
            *(left.data_ptr(), left.shape[-1], right, self.shape.head_size, right_stride),
            *(self._tokens, self.shape.kv_heads, self._slots.data_ptr()),
            *(cache.data_ptr(), self.faults.data_ptr()),
        )

    def _mix(
        self, cache: Tensor, queries: Tensor, value_offset: int, value_size: int, sinks: Tensor | None = None
    ) -> Tensor:
        heads, key_size = self.shape.heads, queries.shape[-1]
        out = self._new_rows(heads * value_size)
        paged_attention.mix(
            self._keys_read * heads * (key_size + value_size),
            *(address(queries, bfloat16, self._rows, heads, key_size), heads, key_size),
            *(cache.data_ptr(), self.shape.kv_heads, value_offset, value_size, self.capacity.block_size),
            *(self.shape.window or len(self.rotary), address(sinks, bfloat16, heads)),
            *(self._sequences, *(table.data_ptr() for table in self._tables), out.data_ptr()),
        )
        return out


class CpuAttention(_CpuPagedAttention, HeadAttention):
    def cache_shape(self, blocks: int) -> tuple[int, ...]:
        return (blocks, self.capacity.block_size, self.shape.kv_heads, 2, self.shape.head_size)

    def attend(
        self, layer: int, qkv: Tensor, norms: HeadNorms | None = None, sinks: Tensor | None = None
    ) -> Tensor:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        query_gain, key_gain, epsilon = norms or (None, None, 0.0)
        raw_queries = address(qkv, bfloat16, self._rows, (heads + 2 * kv_heads * self.has_keys(qkv)) * size)
        raw_keys = raw_queries + heads * size * bfloat16.itemsize
        values = raw_keys + kv_heads * size * bfloat16.itemsize
        cache, strides = self.cache[layer], (qkv.stride(0), size)
        queries = self._turn(raw_queries, strides, heads, query_gain, epsilon, "query")
        if self.has_keys(qkv):
            keys = self._turn(raw_keys, strides, kv_heads, key_gain, epsilon, "key")
            if self.shape.value_norm:
                normed = self._turn(values, strides, kv_heads, torch.ones(size), epsilon, "value")
                self._write(cache, keys, normed.data_ptr(), normed.stride(0))
            else:
                self._write(cache, keys, values, qkv.stride(0))
        return self._mix(cache, queries, value_offset=size, value_size=size, sinks=sinks)


class CpuLatentAttention(_CpuPagedAttention, LatentAttention):
    def store(self, layer: int, turning: Tensor, latents: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        heads, size = self.shape.heads, self.shape.head_size
        plain, raw_keys = torch.split(latents, [self.shape.latent_size, size], dim=-1)
        source = address(raw_keys, bfloat16, self._rows, size)
        keys = self._turn(source, (raw_keys.stride(0), 0), 1, None, 0.0, "key")
        self._write(self.cache[layer], self.kernels.norm(plain, gain, epsilon), keys.data_ptr(), size)
        source = address(turning, bfloat16, self._rows, heads, size)
        strides = turning.stride(0), turning.stride(1)
        return self._turn(source, strides, heads, None, 0.0, "query")

    def mix(self, layer: int, absorbed: Tensor, turned: Tensor) -> Tensor:
        size = self.shape.latent_size
        queries = torch.cat([absorbed, turned], dim=-1)
        mixed = self._mix(self.cache[layer], queries, value_offset=0, value_size=size)
        return mixed.view(self._rows, self.shape.heads, size)

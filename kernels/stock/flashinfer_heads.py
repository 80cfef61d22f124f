"""FLASHINFER: stock torch turns and stores, and FlashInfer's batched paged kernel attends. Not invariant."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper
from torch import Tensor

from samebits.kernels.arithmetic import LN_2
from samebits.kernels.attention.base import AttentionShape, Capacity, Ints, StepLayout
from samebits.kernels.interface import KernelSet
from samebits.kernels.stock.attention import StockHeads
from samebits.kernels.stock.flashinfer_plans import Planned, offsets, pinned

# One compiled module serves prefill and decode, on every GPU and for any number of heads in a group.
_KERNEL = "fa2"


def _workspace_bytes(shape: AttentionShape, graph_rows: int, processors: int) -> int:
    """Room for the partial results of the most query tiles that FlashInfer's planner may split."""
    group = shape.heads // shape.kv_heads
    eager = 2 * processors // shape.kv_heads * 128
    graphed = graph_rows * (group + (16 if group <= 16 else 128))
    return (max(eager, graphed) + 128) * shape.heads * (shape.head_size + 1) * torch.float32.itemsize


class FlashInferAttention(StockHeads):
    """A padding row is a sequence of one token in a spare block, so that a graph has one fixed batch."""

    def __init__(
        self, kernels: KernelSet[Any], shape: AttentionShape, capacity: Capacity, rotary: Tensor
    ) -> None:
        super().__init__(kernels, shape, capacity, rotary)
        processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        workspace_bytes = _workspace_bytes(shape, capacity.sequences, processors)
        self._workspace = torch.zeros(workspace_bytes, dtype=torch.uint8, device=self.device)
        self._positions = self._ints(capacity.tokens)
        self._slots = self._ints(capacity.tokens).long()
        most_blocks = capacity.sequences * -(-capacity.length // capacity.block_size)
        self._graph_blocks = self._ints(most_blocks + capacity.sequences)
        self._eager = Planned(BatchPrefillWithPagedKVCacheWrapper(self._workspace, backend=_KERNEL))
        self._graphed: dict[int, Planned] = {}

    def _ints(self, count: int) -> Tensor:
        return torch.zeros(count, dtype=torch.int32, device=self.device)

    def _graph_wrapper(self, rows: int) -> Planned:
        if rows not in self._graphed:
            wrapper = BatchPrefillWithPagedKVCacheWrapper(
                self._workspace,
                use_cuda_graph=True,
                qo_indptr_buf=self._ints(rows + 1),
                paged_kv_indptr_buf=self._ints(rows + 1),
                paged_kv_indices_buf=self._graph_blocks,
                paged_kv_last_page_len_buf=self._ints(rows),
                backend=_KERNEL,
            )
            self._graphed[rows] = Planned(wrapper)
        return self._graphed[rows]

    def allocate(self, blocks: int) -> None:
        super().allocate(blocks + 1)
        self._spare_block = blocks

    def begin(self, layout: StepLayout, rows: int) -> Hashable | None:
        block_size = self.capacity.block_size
        positions, slots = layout.locate_tokens(block_size)

        def padded(values: Ints, filler: int) -> Ints:
            return np.append(values, np.full(rows - len(positions), filler, dtype=np.int32))

        self.faults.zero_()
        self.positions, self.slots = self._positions[:rows], self._slots[:rows]
        self.positions.copy_(self._send(padded(positions, 0)))
        self.slots.copy_(self._send(padded(slots, self._spare_block * block_size)))
        graphed = len(positions) == len(layout.counts) and rows <= self.capacity.sequences
        self._wrapper = self._graph_wrapper(rows) if graphed else self._eager
        self._wrapper.plan(
            qo_indptr=offsets(padded(layout.counts, 1)),
            paged_kv_indptr=offsets(padded(np.diff(layout.block_offsets), 1)),
            # From the host, FlashInfer would wait for this copy.
            paged_kv_indices=self._send(padded(layout.blocks, self._spare_block)),
            paged_kv_last_page_len=pinned(padded((layout.starts + layout.counts - 1) % block_size + 1, 1)),
            num_qo_heads=self.shape.heads,
            num_kv_heads=self.shape.kv_heads,
            head_dim_qk=self.shape.head_size,
            page_size=block_size,
            causal=not graphed,  # a lone query sees every key
            sm_scale=LN_2,  # scores are already exponents of 2
        )
        return "decode" if graphed else None

    def _send(self, values: Ints) -> Tensor:
        return pinned(values).to(self.device, non_blocking=True)

    def mix(self, layer: int, queries: Tensor, sinks: Tensor | None) -> Tensor:
        return self._wrapper.run(queries.contiguous(), tuple(self.cache[layer].unbind(2)))

"""What the two Triton backends share: describing a step to the GPU, and launching its jobs."""

from abc import abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from samebits.kernels.arithmetic import KEY_CHUNK, KEY_TILE
from samebits.kernels.attention.base import (
    AttentionShape,
    Capacity,
    Ints,
    PagedAttention,
    StepLayout,
)
from samebits.kernels.cuda import cache_write, paged_attention, prefixes, work
from samebits.kernels.cuda.launch import Constants, ceil_div, hardware, launch, upload
from samebits.kernels.cuda.tiles import AttentionTile, attention_tile, prefix_tile, specialized_prefill_lanes
from samebits.kernels.interface import KernelSet

# The least and the most. The least also holds the states of Hopper's latent prefill.
_PARTIAL_BYTES = 64 << 20, 256 << 20
# Less, since a model may have a dozen groups of windowed layers.
_WINDOW_PARTIAL_BYTES = 16 << 20, 16 << 20
_MAX_GRID_HEIGHT = 65535
# Each phase's job span takes 16 bytes, since Triton compiles again for another alignment.
_SPAN = 4
_HEADER = 5 * _SPAN


@dataclass(frozen=True)
class Phase:
    """The jobs of the sequences that have one token in a step, of their shared prefixes, or of the others."""

    config: paged_attention.AttentionConfig
    job_span: Tensor


class Call(NamedTuple):
    """One layer's tensors. The cache is a row for each key."""

    queries: Tensor
    extra_queries: Tensor | None  # with MLA, their rotated parts
    cache: Tensor
    out: Tensor
    sinks: Tensor | None

    @property
    def both_queries(self) -> tuple[Tensor, Tensor]:
        assert self.extra_queries is not None
        return self.queries, self.extra_queries


class TritonPaged(PagedAttention):
    """Keeps a step's description at a fixed address, where a replayed graph finds it.

    It goes up in one copy: the job spans, each row's position and slot, the block tables, the members
    of shared prefixes, then the jobs.
    """

    def __init__(
        self, kernels: KernelSet[Any], shape: AttentionShape, capacity: Capacity, rotary: Tensor
    ) -> None:
        super().__init__(kernels, shape, capacity, rotary)
        self._group = shape.heads // shape.kv_heads
        decode_tile = attention_tile(shape, decode=True)
        decode_config = self._config(decode_tile)
        # hopper/latent_decode.py has a top, a total and a count of arrivals for each strip of columns.
        strips = max(shape.latent_size // 32, shape.kv_heads)
        partial_size = decode_config.lanes * (shape.kv_heads * decode_config.padded_size + 2 * strips)
        bounds = _WINDOW_PARTIAL_BYTES if shape.window else _PARTIAL_BYTES
        least, most = (size // (partial_size * torch.float32.itemsize) for size in bounds)
        decode_jobs = capacity.sequences * decode_config.jobs_a_row
        partials = min(max(decode_jobs * ceil_div(capacity.length, KEY_CHUNK), least), most)
        self._partials = torch.empty((partials, partial_size), dtype=torch.float32, device=self.device)
        self._arrivals = self._integers(partials, strips)
        self._jobs_at_once = ceil_div(hardware().processors * decode_tile.programs, shape.kv_heads)

        prefill_tile = attention_tile(shape, decode=False)
        lanes = specialized_prefill_lanes(shape, capacity.block_size)
        self._specialized = lanes is not None
        prefill_tile = replace(prefill_tile, lanes=lanes or prefill_tile.lanes)
        prefill_jobs = capacity.tokens * self._group // prefill_tile.lanes + capacity.sequences
        last_jobs = decode_jobs + 2 * capacity.sequences
        most_jobs = 2 * decode_jobs + 2 * partials + prefill_jobs + last_jobs
        most_blocks = capacity.sequences * ceil_div(capacity.length, capacity.block_size)
        tables = most_blocks + capacity.sequences + decode_jobs
        self._step = self._integers(_HEADER + 2 * capacity.tokens + tables + most_jobs * len(work.Field))
        spans = self._step[:_HEADER].view(-1, _SPAN)
        self._decode = Phase(decode_config, spans[0])
        self._prefill = Phase(self._config(prefill_tile), spans[1])
        self._prefixes = Phase(self._config(prefix_tile(shape)), spans[2])
        self._merges = spans[3]
        self._last_prefill = replace(self._prefill, job_span=spans[4])
        self._places = self._step[_HEADER:]
        self._prefilling = self._sharing = False

    def _integers(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, device=self.device)

    def _config(self, tile: AttentionTile) -> paged_attention.AttentionConfig:
        shape, block_size = self.shape, self.capacity.block_size
        size, extra = (shape.latent_size, shape.head_size) if shape.uses_mla else (shape.head_size, 0)
        by_tma = tile.tma and hardware().has_tma and block_size >= KEY_TILE
        return paged_attention.AttentionConfig(
            tile.lanes, self._group, shape.kv_heads, size, extra, block_size, by_tma, shape.window
        )

    def _heads(self, count: int, size: int) -> Constants:
        _, table_rows, pairs = self.rotary.shape
        return Constants(cache_write.Heads(count, size, pairs, table_rows))

    def _whole_jobs(self, layout: StepLayout, chosen: NDArray[np.bool_], lanes: int) -> Ints:
        jobs = work.whole_jobs(layout, chosen, self._group, lanes)
        if self.shape.window:
            work.skip_old_chunks(jobs, self.shape.window, self._group, self.capacity.block_size)
        return jobs

    def begin(self, layout: StepLayout, rows: int) -> Hashable:
        places = np.zeros((rows, 2), np.int32)
        places[:, 1] = -1
        tokens = int(layout.counts.sum())
        places[:tokens, 0], places[:tokens, 1] = layout.locate_tokens(self.capacity.block_size)

        decoding = layout.counts == 1
        decode, shared, members = self._decode_jobs(layout, decoding)
        self._prefilling = not decoding.all()
        general = self._prefilling or (self.general and rows > 1)
        self._sharing = (general and not self.shape.window) or len(shared) > 0
        prefill = decode[:0]
        if self._prefilling:
            prefill = self._whole_jobs(layout, ~decoding, self._prefill.config.lanes)

        merges = work.last_pieces(decode) if self.shape.uses_mla else decode[:0]
        narrow = self._prefilling and layout.last_rows_only
        last = work.with_last_rows(prefill, layout, self._group) if narrow else decode[:0]
        phases = [
            work.longest_first(jobs) if len(jobs) else jobs
            for jobs in (decode, prefill, shared, merges, last)
        ]
        tables_at = _HEADER + places.size
        members_at = tables_at + layout.blocks.size
        header, jobs_at = [], members_at + members.size
        for jobs in phases:
            jobs[:, work.Field.TABLE_OFFSET] += tables_at
            header.append([jobs_at, len(jobs), members_at, 0])
            jobs_at += jobs.size
        if not narrow:
            header[-1] = header[1]  # the last layer has the jobs of the others
        upload([np.array(header, np.int32), places, layout.blocks, members, *phases], self._step)
        self.faults.zero_()
        return self._prefilling, self._sharing

    def _decode_jobs(self, layout: StepLayout, decoding: NDArray[np.bool_]) -> tuple[Ints, Ints, Ints]:
        """Each sequence's own jobs, the jobs of shared prefixes, and their members."""
        config, room = self._decode.config, len(self._partials)
        jobs, found = self._whole_jobs(layout, decoding, config.lanes), None
        if not self.shape.window:
            found = prefixes.find_prefixes(layout, self.capacity.block_size, room // config.jobs_a_row)
        if found is None:
            return work.split_long_jobs(jobs, self._jobs_at_once, room)[0], jobs[:0], jobs[:0]
        places = np.cumsum(decoding)[found.sequences] - 1
        own_jobs = places[:, None] * config.jobs_a_row + np.arange(config.jobs_a_row)
        jobs[own_jobs, work.Field.KEY_START] = found.lengths[:, None]
        jobs, first_partials = work.split_long_jobs(jobs, self._jobs_at_once, room)
        members = np.column_stack([layout.first_rows[found.sequences], first_partials[own_jobs]])
        return jobs, prefixes.prefix_jobs(found, layout, self._group, self._prefixes.config.lanes), members

    def _run(
        self, kernel: Any, phase: Phase, tile: AttentionTile, programs: int, call: Call, *arguments: object
    ) -> None:
        config = phase.config
        parts = [
            TensorDescriptor.from_tensor(call.cache, [KEY_TILE, width]) if config.by_tma else call.cache
            for width in (config.padded_size, config.extra)
            if width
        ]
        launch(
            kernel,
            (config.kv_heads, min(programs, _MAX_GRID_HEIGHT)),
            *(call.queries, call.extra_queries, parts[0], parts[-1] if config.extra else None, self._step),
            *(phase.job_span, *arguments, Constants(config)),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
        )

    def _attend(
        self, layer: int, queries: Tensor, extra_queries: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        call = Call(
            queries, extra_queries, self.cache[layer].flatten(0, -2), torch.empty_like(queries), sinks
        )
        sequences = min(len(queries), self.capacity.sequences)
        if self._prefilling:
            jobs = ceil_div(len(queries) * self._group, self._prefill.config.lanes)
            jobs += min(sequences, self._jobs_at_once)
            phase = self._last_prefill if layer == self.shape.layers - 1 else self._prefill
            if self._specialized:
                self._prefill_on_hopper(phase, min(jobs * self.shape.kv_heads, hardware().processors), call)
            else:
                tile = attention_tile(self.shape, decode=False)
                self._run(paged_attention.attend, phase, tile, jobs, call, None, None, call.out, sinks, False)
        if self._sharing:
            tile, decode = prefix_tile(self.shape), Constants(self._decode.config)
            resident = max(hardware().processors * tile.programs // self.shape.kv_heads, 1)
            self._run(
                paged_attention.attend_prefixes, self._prefixes, tile, resident, call, self._partials, decode
            )
        self._run_decodes(sequences * self._decode.config.jobs_a_row, call)
        return call.out

    def _run_decodes(self, jobs: int, call: Call) -> None:
        """There are at most so many `jobs`, before any is split."""
        tile = attention_tile(self.shape, decode=True, rows=len(call.queries))
        programs = max(jobs, min(32 * jobs, 4 * self._jobs_at_once))
        arrivals = None if self.shape.uses_mla else self._arrivals  # MLA merges in a kernel of its own
        ends = self._partials, arrivals, call.out, call.sinks
        self._run(paged_attention.attend, self._decode, tile, programs, call, *ends, self._sharing)

    @abstractmethod
    def _prefill_on_hopper(self, phase: Phase, programs: int, call: Call) -> None: ...

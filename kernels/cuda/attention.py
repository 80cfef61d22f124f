"""The TRITON_ATTN and TRITON_MLA backends."""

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
    HeadAttention,
    HeadNorms,
    Ints,
    LatentAttention,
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
# With MLA, a step of at most so many lanes takes the kernels of hopper/latent_decode.py.
_FEW_LANES = 32
_MERGED_JOBS_AT_ONCE = 16


@dataclass(frozen=True)
class _Phase:
    """The jobs of the sequences that have one token in a step, of their shared prefixes, or of the others."""

    config: paged_attention.AttentionConfig
    job_span: Tensor


class _Call(NamedTuple):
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


class _TritonPaged(PagedAttention):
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
        most_jobs = (
            2 * decode_jobs
            + 2 * partials
            + capacity.tokens * self._group // prefill_tile.lanes
            + 3 * capacity.sequences
            + decode_jobs
        )
        most_blocks = capacity.sequences * ceil_div(capacity.length, capacity.block_size)
        tables = most_blocks + capacity.sequences + decode_jobs
        self._step = self._integers(_HEADER + 2 * capacity.tokens + tables + most_jobs * len(work.Field))
        spans = self._step[:_HEADER].view(-1, _SPAN)
        self._decode = _Phase(decode_config, spans[0])
        self._prefill = _Phase(self._config(prefill_tile), spans[1])
        self._prefixes = _Phase(self._config(prefix_tile(shape)), spans[2])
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

        phases = [work.longest_first(jobs) if len(jobs) else jobs for jobs in (decode, prefill, shared)]
        phases.append(work.last_pieces(decode) if self.shape.uses_mla else decode[:0])
        narrow = self._prefilling and layout.last_rows_only
        phases.append(work.with_last_rows(phases[1], layout, self._group) if narrow else decode[:0])
        tables_at = _HEADER + places.size
        members_at = tables_at + layout.blocks.size
        header, jobs_at = [], members_at + members.size
        for jobs in phases:
            jobs[:, work.Field.TABLE_OFFSET] += tables_at
            header.append([jobs_at, len(jobs), members_at, 0])
            jobs_at += jobs.size
        header[4] = header[4 if narrow else 1]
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
        self, kernel: Any, phase: _Phase, tile: AttentionTile, programs: int, call: _Call, *arguments: object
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
        call = _Call(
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
                self._run(
                    paged_attention.attend,
                    phase,
                    tile,
                    jobs,
                    call,
                    None,
                    None,
                    call.out,
                    sinks,
                    False,
                )
        if self._sharing:
            tile, decode = prefix_tile(self.shape), Constants(self._decode.config)
            resident = max(hardware().processors * tile.programs // self.shape.kv_heads, 1)
            self._run(
                paged_attention.attend_prefixes, self._prefixes, tile, resident, call, self._partials, decode
            )
        self._run_decodes(sequences * self._decode.config.jobs_a_row, call, self._arrivals)
        return call.out

    def _run_decodes(self, jobs: int, call: _Call, arrivals: Tensor | None) -> None:
        """There are at most so many `jobs`, before any is split."""
        tile = attention_tile(self.shape, decode=True, rows=len(call.queries))
        programs = max(jobs, min(32 * jobs, 4 * self._jobs_at_once))
        ends = self._partials, arrivals, call.out, call.sinks
        self._run(paged_attention.attend, self._decode, tile, programs, call, *ends, self._sharing)

    @abstractmethod
    def _prefill_on_hopper(self, phase: _Phase, programs: int, call: _Call) -> None: ...


class TritonAttention(_TritonPaged, HeadAttention):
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

    def _prefill_on_hopper(self, phase: _Phase, programs: int, call: _Call) -> None:
        from samebits.kernels.cuda.hopper.head_prefill import prefill_heads

        jobs = self._step, phase.job_span
        prefill_heads(programs, call.queries, call.cache, jobs, call.out, phase.config)


class TritonLatentAttention(_TritonPaged, LatentAttention):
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

    def _prefill_on_hopper(self, phase: _Phase, programs: int, call: _Call) -> None:
        from samebits.kernels.cuda.hopper.latent_prefill import prefill_latents

        # The decode kernel comes after, so its partial states' memory is free.
        jobs = self._step, phase.job_span
        prefill_latents(programs, call.both_queries, call.cache, jobs, self._partials, call.out, phase.config)

    def _run_decodes(self, jobs: int, call: _Call, arrivals: Tensor | None) -> None:
        config = self._decode.config
        if len(call.queries) * self._group <= len(self._scores) and not self._sharing:
            from samebits.kernels.cuda.hopper.latent_decode import decode_latents

            scratch = self._scores, self._partials, self._arrivals
            decode_latents(
                call.both_queries, call.cache, (self._step, self._decode.job_span), scratch, call.out, config
            )
            return
        super()._run_decodes(jobs, call, None)
        launch(
            paged_attention.merge_pieces,
            (1, min(jobs, _MERGED_JOBS_AT_ONCE), min(config.lanes, self._group)),
            *(self._step, self._merges, self._partials, call.out, Constants(config)),
            num_warps=2,
            maxnreg=128,  # or the compiler would save registers by loading one state at a time
        )

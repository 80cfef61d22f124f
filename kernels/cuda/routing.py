"""Choosing experts, sorting slots by expert, and adding the experts' outputs up again."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from samebits.kernels import arithmetic
from samebits.kernels.cuda.activations import activated
from samebits.kernels.cuda.elementary import INFINITY, LOG2_E, exp2, over_one_plus_exp, to_ordered, tree_sum
from samebits.kernels.cuda.launch import (
    Constants,
    ceil_div,
    launch,
    pass_through,
    power_of_two,
)
from samebits.kernels.interface import Routing

_EPSILON = tl.constexpr(arithmetic.ROUTER_EPSILON)
_LEFT_OUT = tl.constexpr(-(2**31))
_COMBINE_COLUMNS = 1024
_FEWEST_TILE_TOKENS = 16


class ExpertGroups(NamedTuple):
    ids: Tensor  # [tokens, slots]
    experts: int
    # The first `counts[e]` of `members[e]` are expert e's slots, in any order. None if all fit in one tile.
    members: Tensor | None = None
    counts: Tensor | None = None

    def most_tiles(self, tokens: int) -> int:
        """The counts stay on the device, so a product is launched for what any routing could need."""
        slot_count = self.ids.numel()
        busy = min(self.experts, slot_count)
        return slot_count if self.members is None else busy + (slot_count - busy) // tokens


@triton.jit
def sorted_tile(
    tile: tl.tensor, groups: tl.tuple, experts: tl.tensor, lanes: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's expert, which is negative if it has no work, its slots, and which of them are real.

    `experts` and `lanes` count up from 0, through all experts and through a tile's tokens.
    """
    members, counts, slot_count, expert_count = groups
    sizes = tl.load(counts + experts, experts < expert_count, 0)
    tile_ends = tl.cumsum((sizes + lanes.shape[0] - 1) // lanes.shape[0], 0)
    expert = tl.sum((tile_ends <= tile).to(tl.int32), 0)
    first_tile = tl.max(tl.where(tile_ends <= tile, tile_ends, 0), 0)
    places = (tile - first_tile) * lanes.shape[0] + lanes
    taken = places < tl.load(counts + expert, expert < expert_count, 0)
    slots = tl.load(members + expert.to(tl.int64) * slot_count + places, taken, 0)
    return tl.where(expert < expert_count, expert, -1), slots, taken


@triton.jit
def unsorted_tile(
    tile: tl.tensor, ids: tl.tensor, slot_count: tl.tensor, slots: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each slot has a tile, and the first slot of an expert does the work of all."""
    expert = tl.load(ids + tile)
    taken = tl.load(ids + slots, slots < slot_count, -1) == expert
    return tl.where(tl.min(tl.where(taken, slots, tile), 0) == tile, expert, -1), slots, taken


@triton.jit
def _in_top_groups(
    merits: tl.tensor, EXPERTS: tl.constexpr, ROUTING: tl.constexpr, PADDED_GROUPS: tl.constexpr
) -> tl.tensor:
    UNPADDED: tl.constexpr = merits.shape[0] == EXPERTS
    groups = tl.arange(0, PADDED_GROUPS)
    if UNPADDED:  # then a group's row need hold only its own experts
        table = tl.reshape(merits, (PADDED_GROUPS, EXPERTS // PADDED_GROUPS))
    else:
        numbers = tl.arange(0, merits.shape[0])[None, :]
        belongs = (numbers // (EXPERTS // ROUTING.groups) == groups[:, None]) & (numbers < EXPERTS)
        table = tl.where(belongs, merits[None, :], -INFINITY)
    experts = tl.arange(0, table.shape[1])[None, :]
    group_merits = tl.max(table, 1)
    if ROUTING.group_leaders == 2:
        leaders = tl.min(tl.where(table == group_merits[:, None], experts, EXPERTS), 1)
        group_merits += tl.max(tl.where(experts == leaders[:, None], -INFINITY, table), 1)
    mine, other = group_merits[:, None], group_merits[None, :]
    ahead = (other > mine) | ((other == mine) & (groups[None, :] < groups[:, None]))
    chosen = tl.sum(ahead.to(tl.int32), 1) < ROUTING.top_groups
    if UNPADDED:
        inside = tl.reshape(tl.broadcast_to(chosen[:, None], table.shape), merits.shape)
    else:
        inside = tl.max((belongs & chosen[:, None]).to(tl.int32), 0) > 0
    return inside


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    stride: tl.tensor,
    EXPERTS: tl.constexpr,
    ROUTING: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_SLOTS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    experts = tl.arange(0, PADDED_EXPERTS)
    allowed = experts < EXPERTS
    if bias is not None:
        biases = tl.load(bias + experts, allowed, 0.0)
    pass_through()
    row = tl.load(logits + token * stride + experts, allowed, -INFINITY)
    if ROUTING.scoring == "softmax":
        powers = exp2((row - tl.max(row)) * LOG2_E, True)
        scores = tl.div_rn(powers, tl.reshape(tree_sum(powers[None, :]), (1,)))
    else:
        scores = over_one_plus_exp(1.0, row, True)
    merits = scores
    if bias is not None:
        merits += biases
    if ROUTING.groups > 1:
        allowed &= _in_top_groups(merits, EXPERTS, ROUTING, PADDED_GROUPS)

    ranks = tl.where(allowed, to_ordered(merits), _LEFT_OUT)
    slots = tl.arange(0, PADDED_SLOTS)
    slot_ids = tl.zeros((PADDED_SLOTS,), tl.int32)
    slot_weights = tl.zeros((PADDED_SLOTS,), tl.float32)
    total = 0.0
    for slot in tl.range(ROUTING.top_k):  # unrolled, it would take longer to fetch than to run
        best = tl.min(tl.where(ranks == tl.max(ranks), experts, PADDED_EXPERTS))
        ranks = tl.where(experts == best, _LEFT_OUT, ranks)
        score_bits = tl.sum(tl.where(experts == best, scores.to(tl.int32, bitcast=True), 0))
        score = score_bits.to(tl.float32, bitcast=True)
        total += score
        slot_ids = tl.where(slots == slot, best, slot_ids)
        slot_weights = tl.where(slots == slot, score, slot_weights)
    if ROUTING.normalize:
        slot_weights = tl.div_rn(slot_weights, total + _EPSILON)
    tl.store(ids + token * ROUTING.top_k + slots, slot_ids, slots < ROUTING.top_k)
    tl.store(weights + token * ROUTING.top_k + slots, slot_weights * ROUTING.scale, slots < ROUTING.top_k)


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    ids = torch.empty((tokens, routing.top_k), dtype=torch.int32, device=logits.device)
    weights = torch.empty_like(ids, dtype=torch.float32)
    padded = map(power_of_two, (experts, routing.groups, routing.top_k))
    arguments = logits, bias, ids, weights, logits.stride(0), experts, Constants(routing), *padded
    launch(_route, (tokens,), *arguments, num_warps=1)
    return ids, weights


@triton.jit(do_not_specialize=["slot_count"])
def _group(
    ids: tl.tensor, members: tl.tensor, counts: tl.tensor, slot_count: tl.tensor, STEP: tl.constexpr
) -> None:
    pass_through()
    expert = tl.program_id(0)
    members += expert.to(tl.int64) * slot_count
    # Each lane counts its own finds and then writes them in a run, so that no step needs the other lanes.
    lanes, found = tl.arange(0, STEP), tl.zeros((STEP,), tl.int32)
    for at in range(0, slot_count, STEP):
        found += (tl.load(ids + at + lanes, at + lanes < slot_count, -1) == expert).to(tl.int32)
    tl.store(counts + expert, tl.sum(found))
    places = tl.cumsum(found, 0) - found
    for at in range(0, slot_count, STEP):
        mine = tl.load(ids + at + lanes, at + lanes < slot_count, -1) == expert
        tl.store(members + places, at + lanes, mine)
        places += mine.to(tl.int32)


def group(expert_ids: Tensor, experts: int) -> ExpertGroups:
    expert_ids, slot_count = expert_ids.contiguous(), expert_ids.numel()
    if slot_count <= _FEWEST_TILE_TOKENS:
        return ExpertGroups(expert_ids, experts)
    members = expert_ids.new_empty((experts, slot_count))
    counts = expert_ids.new_empty(experts)
    step, warps = (128, 1) if slot_count <= 256 else (2048, 16) if slot_count <= 8192 else (8192, 32)
    launch(_group, (experts,), expert_ids, members, counts, slot_count, step, num_warps=warps)
    return ExpertGroups(expert_ids, experts, members, counts)


@triton.jit
def _combine(
    outputs: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    pass_through()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    total = tl.zeros((COLUMNS,), tl.float32)
    for slot in tl.static_range(SLOTS):
        output = tl.load(outputs + (token * SLOTS + slot) * width + columns, inside).to(tl.float32)
        total = tl.fma(output, tl.load(weights + token * SLOTS + slot), total)
    if shared is not None:
        output = tl.load(shared + token * width + columns, inside).to(tl.float32)
        if gates is not None:
            gate = tl.load(gates + token + 0 * columns).to(tl.float32)
            output = activated(gate, output, 1.0, 0.0, "sigmoid").to(tl.bfloat16).to(tl.float32)
        total += output
    tl.store(out + token * width + columns, total, inside)


def combine(outputs: Tensor, weights: Tensor, shared: Tensor | None, gate: Tensor | None = None) -> Tensor:
    tokens, slots, width = outputs.shape
    out = outputs.new_empty((tokens, width))
    launch(
        _combine,
        (tokens, ceil_div(width, _COMBINE_COLUMNS)),
        *(None if x is None else x.contiguous() for x in (outputs, weights, shared, gate)),
        *(out, width, slots, _COMBINE_COLUMNS),
    )
    return out

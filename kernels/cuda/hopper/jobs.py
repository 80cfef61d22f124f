"""What both prefill kernels share: dealing out the jobs of work.py, and a tile's softmax."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from samebits.kernels import arithmetic
from samebits.kernels.cuda.elementary import INFINITY, exp2
from samebits.kernels.cuda.hopper.pipeline import Shared, column_numbers, rows_layout, sums_layout
from samebits.kernels.cuda.paged_attention import FIELDS, TILE
from samebits.kernels.cuda.softmax_states import ONES
from samebits.kernels.cuda.tiles import GROUP_LANES

CHUNK_TILES = gl.constexpr(arithmetic.KEY_CHUNK // arithmetic.KEY_TILE)
LANES = gl.constexpr(GROUP_LANES)


@gluon.jit
def _dealt(deal: gl.tensor) -> gl.tensor:
    """Jobs come longest first, so dealing them back and forth gives each program about as much."""
    programs = gl.num_programs(0)
    return deal * programs + gl.where(deal % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def job_count(jobs: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    """This program's, with each key head apart. `jobs` is the step's description and their span in it."""
    total = gl.load(jobs[1] + 1) * CONFIG.kv_heads
    deals = total // gl.num_programs(0)
    return deals + (_dealt(deals) < total).to(gl.int32)


@gluon.jit
def read_job(jobs: gl.tuple, deal: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """Its key head, first lane, number of lanes, position shift, block table and number of key tiles."""
    step, job_span = jobs
    number = _dealt(deal)
    job = step + gl.load(job_span) + number // CONFIG.kv_heads * FIELDS
    table, tiles = step + gl.load(job + 3), gl.cdiv(gl.load(job + 5), TILE)
    gl.assume(tiles > 0)
    return number % CONFIG.kv_heads, gl.load(job), gl.load(job + 1), gl.load(job + 2), table, tiles


@gluon.jit
def make_ones() -> Shared:
    ones = gl.full([ONES, TILE], 1.0, gl.bfloat16, rows_layout(ONES, TILE, gl.num_warps()))
    return gl.allocate_shared_memory(gl.bfloat16, [ONES, TILE], gl.NVMMASharedLayout(128, 16), ones)


@gluon.jit
def lane_positions(first_lane: gl.tensor, shift: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """Each lane's position, and the first one's."""
    lanes = first_lane + gl.arange(0, LANES, gl.SliceLayout(1, sums_layout(LANES, TILE, 4)))
    return lanes // CONFIG.group + shift, first_lane // CONFIG.group + shift


@gluon.jit
def masked(scores: gl.tensor, tile: gl.tensor, positions: gl.tuple) -> gl.tensor:
    if (tile + 1) * TILE > positions[1] + 1:
        keys = column_numbers(TILE, gl.constexpr(scores.type.layout))
        # A thread's keys differ by constants. With its own part on the right, those need no registers.
        scores = gl.where(
            (keys & ~6) <= (positions[0] - tile * TILE)[:, None] - (keys & 6), scores, -INFINITY
        )
    return scores


@gluon.jit
def weigh(scores: gl.tensor, top: gl.tensor, tile: gl.tensor, positions: gl.tuple) -> gl.tuple:
    """The chunk's new top, what its sums so far are multiplied by, and the tile's fp32 weights."""
    scores = masked(scores, tile, positions)
    new_top = gl.maximum(top, gl.max(scores, 1))
    return new_top, exp2(top - new_top, False), exp2(scores - new_top[:, None], False)


@gluon.jit
def by_lane(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """[lanes] as a column that broadcasts against `like`, whose lanes sit in the same threads."""
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]

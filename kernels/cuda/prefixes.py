"""Finding the first keys that decoding sequences have in common, so that one job reads them for all.

It goes by the block tables alone, so it finds samples of one prompt, a common system prompt, or both at once.
"""

from typing import NamedTuple

import numpy as np

from samebits.kernels.arithmetic import KEY_CHUNK, KEY_TILE
from samebits.kernels.attention.base import Ints, StepLayout
from samebits.kernels.cuda.work import Field, spread

# A shorter prefix saves about what its partial state costs.
_SHORTEST = 2 * KEY_TILE
# Over all sequences. Below this, one more kernel costs more time than reading the keys again.
_FEWEST_SAVED = 4096


class Prefixes(NamedTuple):
    """In an order that puts sequences with a common prefix side by side. Lengths are whole tiles."""

    sequences: Ints
    lengths: Ints  # of the longest prefix that each shares with another
    with_previous: Ints  # of the prefix that each shares with the one before


def find_prefixes(layout: StepLayout, block_size: int, most_chunks: int) -> Prefixes | None:
    """Together they have at most `most_chunks` chunks, each of which needs a partial state."""
    sequences = np.flatnonzero((layout.counts == 1) & (layout.starts >= max(_SHORTEST, block_size)))
    offsets = layout.block_offsets[sequences]
    if len(set(layout.blocks[offsets].tolist())) == len(sequences):
        return None
    # Only blocks that the step does not write to. The padding is equal in no two sequences.
    counts = layout.starts[sequences, None] // block_size
    columns = np.arange(counts.max() + 1)
    padding = -1 - np.arange(len(sequences), dtype=np.int32)[:, None]
    tables = np.where(columns < counts, layout.blocks.take(offsets[:, None] + columns, mode="clip"), padding)
    order = np.argsort(tables.view(f"V{tables[0].nbytes}")[:, 0])
    tables = tables[order]
    common = np.zeros(len(order) + 1, np.int32)
    common[1:-1] = (tables[1:] != tables[:-1]).argmax(1) * block_size // KEY_TILE * KEY_TILE
    common[common < _SHORTEST] = 0
    lengths = np.maximum(common[:-1], common[1:])
    kept = (lengths > 0) & (np.cumsum(-(-lengths // KEY_CHUNK)) <= most_chunks)
    found = Prefixes(sequences[order[kept]].astype(np.int32), lengths[kept], common[:-1][kept])
    return found if found.with_previous.sum() >= _FEWEST_SAVED else None


def prefix_jobs(prefixes: Prefixes, layout: StepLayout, group: int, lanes: int) -> Ints:
    """Each takes one chunk, or its first tiles. Its lanes count through `prefixes`, and not through rows."""
    members, chunks = spread(-(-prefixes.lengths // KEY_CHUNK))
    by_chunk = np.argsort(chunks, kind="stable")
    members, starts = members[by_chunk], chunks[by_chunk] * KEY_CHUNK
    ends = np.minimum(prefixes.lengths[members], starts + KEY_CHUNK)
    joins = prefixes.with_previous[members] >= ends  # then the one before has this chunk too
    joins[1:] &= ends[1:] == ends[:-1]
    leaders = np.flatnonzero(~joins)
    run_lanes = np.diff(leaders, append=len(members)) * group
    runs, numbers = spread(-(-run_lanes // lanes))
    leaders = leaders[runs]
    jobs = np.zeros((len(runs), len(Field)), np.int32)
    jobs[:, Field.FIRST_LANE] = members[leaders] * group + numbers * lanes
    jobs[:, Field.LANES] = np.minimum(run_lanes[runs] - numbers * lanes, lanes)
    jobs[:, Field.TABLE_OFFSET] = layout.block_offsets[prefixes.sequences[members[leaders]]]
    jobs[:, Field.KEY_START], jobs[:, Field.KEY_END] = starts[leaders], ends[leaders]
    return jobs

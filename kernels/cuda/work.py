"""Dividing a step's attention into jobs. How it is divided changes time, never bits.

The queries that share a key head form *lanes*: lane `row * group + i` is that row's i-th head of the group.
A job takes some consecutive lanes of one sequence through its keys. It either takes all their chunks, or is
a *piece*: it takes one chunk and leaves a partial state, which the last of its siblings to finish merges.
A job whose first keys are shared (see prefixes.py) finds their partial states ready, and starts after them.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from samebits.kernels.arithmetic import KEY_CHUNK
from samebits.kernels.attention.base import Ints, StepLayout

# Below this, merging partial states costs what splitting saves.
_SHORTEST_SPLIT = 2 * KEY_CHUNK


class Field(IntEnum):
    FIRST_LANE = 0
    LANES = 1
    POSITION_SHIFT = 2  # a row's position, less its number
    TABLE_OFFSET = 3
    KEY_START = 4
    KEY_END = 5
    FIRST_PARTIAL = 6  # where the partial states of its lanes start, one for each chunk
    CHUNKS = 7
    PIECES = 8  # 0 for a whole job


def spread(counts: Ints) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For owners with these many parts each: every part's owner, and its number within the owner."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _last_rows(jobs: Ints, group: int) -> Ints:
    return (jobs[:, Field.FIRST_LANE] + jobs[:, Field.LANES] - 1) // group


def whole_jobs(layout: StepLayout, chosen: NDArray[np.bool_], group: int, lanes: int) -> Ints:
    """Jobs of at most `lanes` lanes for the chosen sequences, in their order."""
    sequence_lanes = (layout.counts * chosen * group).astype(np.int32)
    sequences, numbers = spread(-(-sequence_lanes // lanes))
    first_rows = layout.first_rows[sequences]
    jobs = np.zeros((len(sequences), len(Field)), np.int32)
    jobs[:, Field.FIRST_LANE] = first_rows * group + numbers * lanes
    jobs[:, Field.LANES] = np.minimum(sequence_lanes[sequences] - numbers * lanes, lanes)
    jobs[:, Field.POSITION_SHIFT] = layout.starts[sequences] - first_rows
    jobs[:, Field.TABLE_OFFSET] = layout.block_offsets[sequences]
    jobs[:, Field.KEY_END] = _last_rows(jobs, group) + jobs[:, Field.POSITION_SHIFT] + 1
    return jobs


def skip_old_chunks(jobs: Ints, window: int, group: int, block_size: int) -> None:
    """Count each job's positions from the chunk in which its window starts."""
    first_positions = jobs[:, Field.FIRST_LANE] // group + jobs[:, Field.POSITION_SHIFT]
    skipped = np.maximum(first_positions - window + 1, 0) // KEY_CHUNK * KEY_CHUNK
    jobs[:, Field.POSITION_SHIFT] -= skipped
    jobs[:, Field.KEY_END] -= skipped
    jobs[:, Field.TABLE_OFFSET] += skipped // block_size


def longest_first(jobs: Ints) -> Ints:
    return jobs[np.argsort(jobs[:, Field.KEY_START] - jobs[:, Field.KEY_END], kind="stable")]


def with_last_rows(jobs: Ints, layout: StepLayout, group: int) -> Ints:
    """Those that have a lane of a sequence's last row."""
    return jobs.compress(np.isin(_last_rows(jobs, group), np.cumsum(layout.counts) - 1), axis=0)


def last_pieces(jobs: Ints) -> Ints:
    """One of each job that was split. A whole job has no chunks."""
    return jobs.compress(jobs[:, Field.KEY_START] // KEY_CHUNK == jobs[:, Field.CHUNKS] - 1, axis=0)


def split_long_jobs(jobs: Ints, at_once: int, partials: int) -> tuple[Ints, Ints]:
    """Split by chunk the jobs that would outlast the rest, when `at_once` jobs run at a time, for as long
    as there is room among `partials` partial states. Also gives each unsplit job's first partial state."""
    starts, ends = jobs[:, Field.KEY_START], jobs[:, Field.KEY_END]
    lengths, states = ends - starts, -(-starts // KEY_CHUNK)
    long = np.flatnonzero(lengths >= max(_SHORTEST_SPLIT, int(lengths.sum()) // at_once // 2))
    if len(long):
        long = long[np.argsort(-lengths[long], kind="stable")]
        chunks = -(-ends[long] // KEY_CHUNK)
        long = long[np.cumsum(chunks - states[long]) <= partials - states.sum()]
        states[long] = chunks[: len(long)]
    firsts = jobs[:, Field.FIRST_PARTIAL] = np.cumsum(states, dtype=np.int32) - states
    if not len(long):
        return jobs, firsts
    first_chunks = starts[long] // KEY_CHUNK
    counts = states[long] - first_chunks
    owners, numbers = spread(counts)
    pieces, chunk_starts = jobs[long[owners]], (first_chunks[owners] + numbers) * KEY_CHUNK
    pieces[:, Field.KEY_START] = np.maximum(pieces[:, Field.KEY_START], chunk_starts)
    pieces[:, Field.KEY_END] = np.minimum(pieces[:, Field.KEY_END], chunk_starts + KEY_CHUNK)
    pieces[:, Field.CHUNKS], pieces[:, Field.PIECES] = states[long][owners], counts[owners]
    return np.concatenate([np.delete(jobs, long, 0), pieces]), firsts

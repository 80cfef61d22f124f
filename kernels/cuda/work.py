"""Dividing a step's attention into jobs. How it is divided changes time, never bits.

The queries that share a key head form *lanes*: lane `row * group + i` is that row's i-th head of the group.
A job takes some consecutive lanes of one sequence through its keys. It either walks all their chunks, or
takes one chunk and leaves a partial state, which the last of its siblings to finish merges.
"""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from samebits.kernels.arithmetic import KEY_CHUNK
from samebits.kernels.attention.base import Ints, StepLayout

WHOLE = -1
# Below this, merging partial states costs what splitting saves.
_SHORTEST_SPLIT = 2 * KEY_CHUNK


class Field(IntEnum):
    FIRST_LANE = 0
    LANES = 1
    POSITION_SHIFT = 2  # a row's position, less its number
    TABLE_OFFSET = 3
    KEY_START = 4
    KEY_END = 5
    FIRST_PARTIAL = 6  # where the siblings' partial states start, or WHOLE
    CHUNKS = 7


def _spread(counts: Ints) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For owners with these many parts each: every part's owner, and its number within the owner."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def whole_jobs(layout: StepLayout, chosen: NDArray[np.bool_], group: int, lanes: int) -> Ints:
    """Jobs of at most `lanes` lanes for the chosen sequences, longest first."""
    sequence_lanes = (layout.counts * chosen * group).astype(np.int32)
    sequences, numbers = _spread(-(-sequence_lanes // lanes))
    first_rows = layout.first_rows[sequences]
    jobs = np.zeros((len(sequences), len(Field)), np.int32)
    jobs[:, Field.FIRST_LANE] = first_rows * group + numbers * lanes
    jobs[:, Field.LANES] = np.minimum(sequence_lanes[sequences] - numbers * lanes, lanes)
    jobs[:, Field.POSITION_SHIFT] = layout.starts[sequences] - first_rows
    jobs[:, Field.TABLE_OFFSET] = layout.block_offsets[sequences]
    last_rows = (jobs[:, Field.FIRST_LANE] + jobs[:, Field.LANES] - 1) // group
    jobs[:, Field.KEY_END] = last_rows + jobs[:, Field.POSITION_SHIFT] + 1
    jobs[:, Field.FIRST_PARTIAL] = WHOLE
    return jobs[np.argsort(-jobs[:, Field.KEY_END], kind="stable")]


def split_long_jobs(jobs: Ints, at_once: int, partials: int) -> Ints:
    """Split by chunk the jobs that would outlast the rest, when `at_once` jobs run at a time, for as long
    as there is room for their `partials` partial states."""
    lengths = jobs[:, Field.KEY_END]
    chunks = -(-lengths // KEY_CHUNK)
    fair_share = int(lengths.sum()) // at_once
    long = np.count_nonzero(
        (lengths >= max(_SHORTEST_SPLIT, fair_share // 2)) & (np.cumsum(chunks) <= partials)
    )
    if not long:
        return jobs
    owners, numbers = _spread(chunks[:long])
    pieces = jobs[owners]
    pieces[:, Field.KEY_START] = numbers * KEY_CHUNK
    pieces[:, Field.KEY_END] = np.minimum(lengths[owners], (numbers + 1) * KEY_CHUNK)
    pieces[:, Field.FIRST_PARTIAL] = np.arange(len(owners)) - numbers
    pieces[:, Field.CHUNKS] = chunks[owners]
    jobs = np.concatenate([jobs[long:], pieces])
    return jobs[np.argsort(jobs[:, Field.KEY_START] - jobs[:, Field.KEY_END], kind="stable")]

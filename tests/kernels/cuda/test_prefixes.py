"""The jobs of a decode step cover each lane's keys once, and read a shared prefix once."""

from collections import Counter

import numpy as np
import pytest

from samebits.kernels.arithmetic import KEY_CHUNK
from samebits.kernels.attention.base import StepLayout
from samebits.kernels.cuda import prefixes, work
from samebits.kernels.cuda.work import Field

GROUP, LANES = 4, 64


def decode_step(tables, block_size):
    """Each sequence decodes the first position of its last block."""
    sizes = np.int32(list(map(len, tables)))
    starts = (sizes - 1) * block_size
    offsets = np.cumsum([0, *sizes], dtype=np.int32)
    return StepLayout(starts, np.ones_like(starts), starts, offsets, np.concatenate(tables, dtype=np.int32))


def forked_tables(rng, block_size):
    tables, fresh = [[]], iter(range(10**6))
    for _ in range(40):
        source = tables[rng.integers(len(tables))]
        shared = source[:-1][: rng.integers(3000 // block_size)]
        tables.append(shared + [next(fresh) for _ in range(1 + rng.integers(1500 // block_size))])
    return tables[1:]


@pytest.mark.parametrize("block_size", [16, 64, 256])
@pytest.mark.parametrize("room", [40, 10**4])
def test_each_key_is_attended_to_once_and_each_partial_state_has_its_own_place(block_size, room):
    for seed in range(10):
        tables = forked_tables(np.random.default_rng(seed), block_size)
        layout = decode_step(tables, block_size)
        found = prefixes.find_prefixes(layout, block_size, room)
        jobs = work.whole_jobs(layout, layout.counts == 1, GROUP, 8)
        jobs[found.sequences, Field.KEY_START] = found.lengths
        jobs, firsts = work.split_long_jobs(jobs, 50, room)
        spans, places = [[] for _ in tables], Counter()
        for first_lane, lanes, _, offset, start, end, *_ in prefixes.prefix_jobs(found, layout, GROUP, LANES):
            for sequence in found.sequences[first_lane // GROUP :][: lanes // GROUP]:
                assert tables[sequence][: end // block_size] == list(
                    layout.blocks[offset:][: end // block_size]
                )
                spans[sequence].append((start, end))
                places[firsts[sequence] + start // KEY_CHUNK] += 1
        for first_lane, _, _, _, start, end, first, _, pieces in jobs:
            spans[first_lane // GROUP].append((start, end))
            places[first + start // KEY_CHUNK] += pieces > 0 and start % KEY_CHUNK == 0
        assert max(places.values()) == 1 and max(+places) < room
        for position, own in zip(layout.starts, map(sorted, spans), strict=True):
            assert [0, *(end for _, end in own)] == [*(start for start, _ in own), position + 1]


def test_samples_read_their_prompt_once_and_all_read_the_system_prompt_once():
    system = list(range(8))
    tables = [[*system, *range(100 + i % 2 * 100, 110 + i % 2 * 100), 1000 + i] for i in range(16)]
    layout = decode_step(tables, 64)
    jobs = prefixes.prefix_jobs(prefixes.find_prefixes(layout, 64, 100), layout, GROUP, LANES)
    assert (jobs[:, Field.KEY_END] - jobs[:, Field.KEY_START]).sum() == (8 + 2 * 10) * 64


def test_sequences_that_share_little_or_nothing_need_no_further_kernel():
    apart = [list(range(100 * i, 100 * i + 30)) for i in range(16)]
    assert prefixes.find_prefixes(decode_step(apart, 64), 64, 100) is None
    assert prefixes.find_prefixes(decode_step([[0, *table] for table in apart], 64), 64, 100) is None

"""Made-up steps that compile every kernel, find the memory peak and capture the graphs before a request does.

They all write to block 0 and bypass the scheduler, so nothing of theirs enters the prefix cache.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from samebits.kernels.attention.base import Capacity
from samebits.kernels.interface import NO_EXPERT
from samebits.workers.execution.graphs import buckets
from samebits.workers.execution.masks import apply_bits
from samebits.workers.execution.runner import Runner
from samebits.workers.execution.sampling import SCORED_ROWS
from samebits.workers.messages import Request, Sampling
from samebits.workers.parallel.overlap import splits
from samebits.workers.scheduling.batch import Batch
from samebits.workers.scheduling.scheduler import most_drafted
from samebits.workers.scheduling.sequence import Sequence

_GREEDY = Sampling(max_tokens=1)
_EDITED = replace(_GREEDY, repetition_penalty=2.0, logit_bias=((0, 1.0),))
_EVERYTHING = replace(_EDITED, temperature=0.5, top_k=2, top_p=0.5, min_p=0.1, logprobs=1, prompt_logprobs=1)


def run_samplers(runner: Runner) -> None:
    """A few tiny steps that take each path through the sampler, and feed its tokens back."""
    capacity = runner.attention.capacity
    runner.launch(_prefill(capacity, min(2, capacity.tokens), _EVERYTHING)).wait()
    # Greedy, noise alone and truncation each compile apart, with logprobs and without.
    paths = [replace(_GREEDY, temperature=t, logprobs=count) for t in (0, 1, 0.5) for count in (None, 1)]
    for sampling in (*paths, _EDITED):
        batch = _decode(capacity, 1, sampling)
        batch.sequences[0].tokens.pop()
        batch.awaited_indexes = [0]
        runner.launch(batch).wait()
    apply_bits(torch.zeros((1, 8), device=runner.device), [0], np.ones((1, 1), np.uint8))


def run_largest(runner: Runner) -> None:
    """The steps that need the most memory: the most sequences, the longest chunks, the longest context."""
    capacity = runner.attention.capacity
    runner.launch(_batch(capacity, capacity.tokens, capacity.sequences, _EVERYTHING)).wait()
    runner.launch(_prefill(capacity, capacity.tokens)).wait()
    if runner.speculation:
        runner.launch(_drafting(capacity, _most_draws(capacity))).wait()
    for tokens in (1, min(2, capacity.tokens, capacity.length)):
        runner.launch(_batch(capacity, tokens, 1, _GREEDY, start=capacity.length - tokens)).wait()


def run_largest_graph(runner: Runner) -> None:
    """Eagerly, the largest step that will get a graph."""
    runner.launch(_with_graphs(runner)[0]).wait()


def run_sizes(runner: Runner, *, capture: bool) -> None:
    """A step of each bucket, since kernels choose their tiles by size, and then the graphs."""
    capacity = runner.attention.capacity
    mixed = buckets(capacity, decoding=False)
    batches = _with_graphs(runner)
    # An expert's tile follows its share of the rows, so it can also change in steps too large for a graph.
    rows = mixed[-1]
    while (rows := 2 * rows) < capacity.tokens:
        runner.launch(_prefill(capacity, rows)).wait()
    _in_each_form(runner, batches, lambda batch: runner.launch(batch).wait())
    if runner.speculation:
        # With few sequences, drafts alone give the last layer 4 or 8 rows.
        for rows in {min(rows, _most_draws(capacity)) for rows in (4, 8, *mixed)}:
            runner.launch(_drafting(capacity, rows)).wait()
    if capture:
        capture_graphs(runner)
        # A graph's first replay is slow: it uploads the graph.
        _in_each_form(runner, batches, lambda batch: runner.launch(batch).wait())
        runner.graphs.replays = 0


def capture_graphs(runner: Runner) -> None:
    """`run_sizes` must have compiled their kernels."""
    _in_each_form(runner, _with_graphs(runner), runner.capture)


def _with_graphs(runner: Runner) -> list[Batch]:
    """Largest first, so that the smaller graphs fit in the memory that it took."""
    capacity, model = runner.attention.capacity, runner.model
    batches = [_decode(capacity, rows, _EVERYTHING) for rows in buckets(capacity, decoding=True)]
    mixed = set(buckets(capacity, decoding=False))
    # In halves, each kernel is launched twice and the host may lag. Under load most such steps are full.
    if model.tensor.overlap and splits(capacity.tokens, model.spec.hidden_size):
        mixed.add(capacity.tokens)
    for rows in mixed:
        batches.append(_prefill(capacity, rows, _EVERYTHING if rows <= SCORED_ROWS else _GREEDY))
    return sorted(batches, key=lambda batch: -len(batch.token_ids))


def _in_each_form(runner: Runner, batches: list[Batch], run: Callable[[Batch], object]) -> None:
    """A step that only decodes has a form for shared prefixes, and may have a leaner one."""
    attention = runner.attention
    for batch in batches:
        run(batch)
        if not attention.general and len(batch.token_ids) == len(batch.sequences) > 1:
            attention.general = True
            run(batch)
            attention.general = False


def run_received_rows(
    experts: Callable[[Tensor, Tensor], Tensor], most: int, width: int, device: torch.device
) -> None:
    """With EP, the routing decides how many rows come to a rank's `experts` in a step that has no graph."""
    # Tiles and the way of grouping change just after a power of two, or less often than rows double.
    for rows in {min(2**power + more, most) for power in range(most.bit_length() + 1) for more in (0, 1)}:
        x = torch.zeros((rows, width), dtype=torch.bfloat16, device=device)
        experts(x, torch.full((rows, 1), NO_EXPERT, dtype=torch.int32, device=device))


def _decode(capacity: Capacity, sequences: int, sampling: Sampling) -> Batch:
    return _batch(capacity, sequences, sequences, sampling, start=min(1, capacity.length - 1))


def _prefill(capacity: Capacity, tokens: int, sampling: Sampling = _GREEDY) -> Batch:
    return _batch(capacity, tokens, -(-tokens // capacity.length), sampling)


def _most_draws(capacity: Capacity) -> int:
    return min(capacity.sequences + most_drafted(capacity.tokens), capacity.tokens)


def _drafting(capacity: Capacity, rows: int) -> Batch:
    """Draws a token after each of its rows."""
    batch, sequences = Batch(capacity.block_size), -(-rows // capacity.length)
    for index in range(sequences):
        sequence = Sequence(Request(index, [0], _EVERYTHING))
        sequence.draft = [0] * ((rows + index) // sequences - 1)
        sequence.blocks.extend([0] * -(-capacity.length // capacity.block_size))
        batch.add_known(sequence, rows)
        batch.add_draft(sequence.draft)
    return batch


def _batch(capacity: Capacity, tokens: int, sequences: int, sampling: Sampling, start: int = 0) -> Batch:
    """`tokens` rows, shared evenly. Rows after a `start` count as generated, the others as prompt."""
    batch = Batch(capacity.block_size)
    for index in range(sequences):
        end = start + (tokens + index) // sequences
        sequence = Sequence(Request(index, [0] * (start or end), sampling))
        sequence.tokens = [0] * end
        sequence.computed = start
        sequence.blocks.extend([0] * -(-end // capacity.block_size))
        batch.add_known(sequence, tokens)
    return batch

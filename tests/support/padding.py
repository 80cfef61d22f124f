"""Pads a CPU's steps as a GPU's graphs do. A "graph" here just runs the forward pass again."""

from contextlib import contextmanager

from samebits.workers.execution import warmup


def record(step):
    """In place of a capture: a replay computes into a fixed output."""
    hidden = step()
    return lambda: hidden.copy_(step()), hidden


def pad_steps(engine, most_rows=None):
    """Steps of more than `most_rows` stay eager, as long prefills do on a GPU.

    Finds the rows of padding in each step after the warm-up.
    """
    runner = engine.runner
    graphs, begin, capture = runner.graphs, runner.attention.begin, runner.capture
    padding = []

    def keyed(layout, rows):
        begin(layout, rows)
        padding.append(rows - layout.counts.sum())
        return bool((layout.counts != 1).any())

    runner.attention.begin, graphs._record = keyed, record
    if most_rows:
        runner.capture = lambda batch: len(batch.token_ids) <= most_rows and capture(batch)
    warmup.run_sizes(runner, capture=True)
    padding.clear()
    return padding


@contextmanager
def padded():
    yield lambda engine: pad_steps(engine, most_rows=32)

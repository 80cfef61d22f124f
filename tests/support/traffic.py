"""Counts what ranks exchange in a padded decode step: `python -m tests.support.traffic [RANKS]`.

The counts come from a run on the CPU. A layer's are the difference between models of three layers and of two.
"""

import shutil
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

from samebits.workers.models.spec_reader import read_spec
from samebits.workers.parallel.communicator import Communicator
from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.padding import pad_steps
from tests.support.rank_pool import RankPool
from tests.support.workload import request

SEQUENCES, ROWS = 5, 8  # of each replica: five sequences decode in the bucket of eight
# For each of Group's collectives: its name, and how many times its input a rank receives among n, in a ring.
_COLLECTIVES = {
    "gather": ("all-gather", lambda n: n - 1),
    "all_to_all": ("all-to-all", lambda n: (n - 1) / n),
    "add_": ("all-reduce", lambda n: 2 * (n - 1) / n),
    "broadcast_": ("broadcast", lambda n: 1),
}


class Layout(NamedTuple):
    tp: int
    dp: int = 1
    ep: bool = False

    def __str__(self):
        sizes = [f"{name}={size}" for name, size in (("TP", self.tp), ("DP", self.dp)) if size > 1]
        return " ".join(sizes) + " EP" * self.ep


class Widths(NamedTuple):
    hidden: int
    heads: int  # all heads' outputs, side by side
    inner: int  # of a dense MLP, or of all the routed experts that a token picks
    shared: int = 0
    slots: int = 0

    @staticmethod
    def of(spec):
        heads = spec.heads * (spec.latent.value_size if spec.latent else spec.head_size)
        if (experts := spec.experts) is None:
            return Widths(spec.hidden_size, heads, spec.mlp_width)
        inner = experts.top_k * experts.width
        return Widths(spec.hidden_size, heads, inner, experts.shared_width, experts.top_k)


def formula(widths, layout, invariant, rows):
    """A layer's collectives and the bytes that a rank receives, as in docs/internals/parallelism.md."""
    tp, ranks, traffic = layout.tp, layout.tp * layout.dp, Counter()

    def across_tp(name, *columns):
        if tp > 1:
            traffic[name] += len(columns)
            traffic["bytes"] += 2 * rows * sum(columns) * (tp - 1) // tp

    if invariant:
        across_tp("all-gather", widths.heads, widths.hidden)
    else:
        across_tp("all-reduce", 2 * widths.hidden)
    if layout.ep:
        home = -(-rows // tp)
        traffic.update({"all-gather": 1 + (tp > 1), "all-to-all": 1})
        traffic["bytes"] += (ranks - 1) * home * (2 * widths.hidden * (1 + widths.slots) + 32)
        traffic["bytes"] += (tp - 1) * home * 2 * widths.hidden
    elif invariant:
        across_tp("all-gather", *filter(None, (widths.inner, widths.shared, widths.hidden)))
    else:
        across_tp("all-reduce", 2 * widths.hidden)
    return traffic


@contextmanager
def _counting():
    """Finds the traffic of the last step."""
    step, launching = Counter(), []

    def counted(collective, name, times):
        def count(group, x, *args):
            if launching and group.size > 1:
                step.update({name: 1, "bytes": round(x.nbytes * times(group.size))})
            return collective(group, x, *args)

        return count

    def prepare(engine):
        pad_steps(engine)
        launch = engine.runner.launch

        def watched(batch):
            step.clear()
            launching.append(batch)
            pending = launch(batch)
            launching.clear()
            return pending

        engine.runner.launch = watched
        return step

    with ExitStack() as patches:
        for method, (name, times) in _COLLECTIVES.items():
            patches.enter_context(
                patch.object(Communicator, method, counted(getattr(Communicator, method), name, times))
            )
        yield prepare


def count(rank_pool, family, layout, invariant):
    """The traffic of a layer, and that of a step outside its layers."""

    def of_step(layers):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(tiny_checkpoint(family) / "config.json", folder)
            edit_config(
                Path(folder), num_hidden_layers=layers, first_k_dense_replace=0, without=["layer_types"]
            )
            options = {"model": folder, "load_format": "dummy", "invariant": invariant}
            options |= {"max_num_batched_tokens": 16, "enable_expert_parallel": layout.ep}
            with rank_pool.serving(family, tp=layout.tp, dp=layout.dp, around=_counting, **options) as front:
                requests = [request(number, 2, 2, prompt_logprobs=None) for number in range(SEQUENCES)]
                front.run(*[requests] * layout.dp)
        return front.findings[0]

    two = of_step(2)
    layer = of_step(3) - two
    return layer, two - layer - layer


def cases(ranks):
    yield "qwen3", Layout(ranks)
    yield "deepseek_v3", Layout(ranks)
    yield "deepseek_v3", Layout(ranks, ep=True)
    yield "deepseek_v3", Layout(1, ranks, ep=True)


def _describe(traffic):
    calls = ", ".join(f"{traffic[name]} {name}" for name, _ in _COLLECTIVES.values() if traffic[name])
    return f"{calls or 'none'} | {traffic['bytes']:,}"


def _print_counts(rank_pool, ranks):
    print(
        "| tiny model | layout | invariant | a layer | bytes | rest of the step | bytes |\n"
        + "|---" * 7
        + "|"
    )
    for family, layout in cases(ranks):
        for invariant in (True, False):
            layer, rest = count(rank_pool, family, layout, invariant)
            assert layer == formula(Widths.of(read_spec(tiny_checkpoint(family))), layout, invariant, ROWS)
            mode = "yes" if invariant else "no"
            print(f"| {family} | {layout} | {mode} | {_describe(layer)} | {_describe(rest)} |", flush=True)


def main(ranks=2):
    rank_pool = RankPool()
    try:
        _print_counts(rank_pool, int(ranks))
    finally:
        rank_pool.dismiss()


if __name__ == "__main__":
    main(*sys.argv[1:])

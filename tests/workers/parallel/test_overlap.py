"""A step in two halves gives the bits of one rank, and each gather has the other half's work beside it."""

from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from samebits.workers.execution import graphs
from samebits.workers.parallel import overlap
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.overlap import Overlap
from tests.support.checkpoints import FAMILIES
from tests.support.engine import DENSE, LATENT
from tests.support.padding import pad_steps, record
from tests.support.workload import REQUESTS, alone, reference, request

QUICK = (LATENT, "qwen3_5_moe_text")


@contextmanager
def splitting_every_step():
    """Finds how many gathers were under way as each one started."""
    gather, open_gathers, found = Communicator.gather_while, [], []

    def counted(group, x, meanwhile):
        found.append(len(open_gathers))
        open_gathers.append(x)
        gathered = gather(group, x, meanwhile)
        open_gathers.pop()
        return gathered

    with patch.object(overlap, "SPLIT_ABOVE_BYTES", 0), patch.object(Communicator, "gather_while", counted):
        yield lambda engine: found


@contextmanager
def swapping_the_halves():
    cat = torch.cat
    swapping = SimpleNamespace(cat=lambda halves: cat(halves[::-1]))
    with splitting_every_step() as prepare, patch.object(overlap, "torch", swapping):
        yield prepare


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *(pytest.param(each, "cpu", marks=() if each in QUICK else pytest.mark.slow) for each in FAMILIES),
        *(pytest.param(each, "cuda", marks=pytest.mark.gpu) for each in (DENSE, LATENT)),
    ],
)
def test_halves_give_the_bits_of_one_rank(rank_pool, family, device):
    options = {"around": splitting_every_step, "device": device, "enforce_eager": True}
    with rank_pool.serving(family, tp=2, **options) as front:
        assert front.run(REQUESTS) == [reference(family, device=device)[1]]
        unscored = [request(3, 70, prompt_logprobs=None)]  # so its last layer is whole
        assert front.run(unscored) == [alone(family, unscored, device=device)[1]]
    # Only the first gather after the halves have met starts on an idle link.
    under_way = front.findings[0]
    assert under_way and (0, 0) not in pairwise(under_way)


@contextmanager
def graphing_only_the_full_step(device):
    """Finds the rows of each step that a graph ran, and the tokens of every step."""
    replayed, tokens = [], []

    def prepare(engine):
        if device == "cpu":
            pad_steps(engine)
        steps = engine.runner.graphs
        forward = steps.forward

        def noting(token_ids, *rest):
            before, hidden = steps.replays, forward(token_ids, *rest)
            replayed.extend([len(token_ids)] * (steps.replays - before))
            return hidden

        steps.forward, launch = noting, engine.runner.launch
        engine.runner.launch = lambda batch: tokens.append(len(batch.token_ids)) or launch(batch)
        return replayed, tokens

    with splitting_every_step(), patch.object(graphs, "_MIXED_BUCKETS", (16,)):
        yield prepare


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_full_step_in_halves_has_a_graph_and_no_other_is_padded_to_it(rank_pool, device):
    around = partial(graphing_only_the_full_step, device)
    plain = partial(request, prompt_logprobs=None)
    # A step that scores its prompt needs every row of the last layer, and that graph gives only some.
    scripts = [plain(0, 100, 3)], [request(1, 70, 1, prompt_logprobs=1)], [plain(2, 9, 1), plain(3, 55, 2)]
    with rank_pool.serving(LATENT, tp=2, device=device, around=around) as front:
        for requests in scripts:
            assert front.run(requests) == [alone(LATENT, requests, device=device)[1]]
    replayed, steps = front.findings[0]
    assert (steps, replayed) == ([64, 36, 1, 1, 64, 6, 64, 1], [64, 1, 1, 16, 64, 1])


@pytest.mark.parametrize(("rows", "replays"), [([7, 3], 1), ([7, 3, 5], 0), (None, 0)])
def test_a_full_steps_graph_serves_only_as_many_rows_as_it_keeps(monkeypatch, rows, replays):
    monkeypatch.setattr(graphs.Graphs, "_record", staticmethod(record))
    steps = graphs.Graphs(
        lambda ids, rows: ids * 2 if rows is None else ids[rows] * 2, 2000, torch.device("cpu"), 2
    )
    steps.capture(2000, "key", decoding=False)
    hidden = steps.forward(torch.arange(2000), "key", rows and torch.tensor(rows))
    assert (hidden.tolist(), steps.replays) == ([2 * row for row in rows or range(2000)], replays)


def test_halves_in_the_wrong_order_give_other_bits(rank_pool):
    with rank_pool.serving(LATENT, tp=2, around=swapping_the_halves) as front:
        assert front.run(REQUESTS) != [reference(LATENT, device="cpu")[1]]


def test_an_error_in_one_half_ends_the_step_and_leaves_the_next_alone():
    halves, attention, x = Overlap(), SimpleNamespace(shape=None, faults=None), torch.arange(5)

    def layers(attention, rows, more):
        halves.give_way()
        if more is not None and len(rows) == 2:
            raise torch.OutOfMemoryError
        return rows * 2

    with pytest.raises(torch.OutOfMemoryError):
        halves.run(layers, attention, x, x)
    assert halves.give_way is None
    assert torch.equal(halves.run(layers, attention, x, None), x * 2)


def test_the_streams_wait_for_each_other_around_attention_and_at_both_ends(monkeypatch):
    events, halves = [], Overlap()
    streams = SimpleNamespace(
        enter=lambda half: events.append(half), let=lambda half: events.append(f"let {half}")
    )
    monkeypatch.setattr(overlap, "_NoStreams", lambda: streams)

    def attend_heads(layer, qkv, norms, sinks):
        events.append("attend")
        return qkv

    attention = SimpleNamespace(shape=None, faults=None, attend_heads=attend_heads)
    halves.run(
        lambda joint, rows, more: joint.attend_heads(0, rows, None, None), attention, torch.arange(4), None
    )
    assert events == ["let 1", 0, 1, 0, "let 0", "attend", "let 1", 1, 0, "let 0"]

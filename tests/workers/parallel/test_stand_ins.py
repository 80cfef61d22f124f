"""A rehearsed rank 0 does what a real one does, among peers that route independently."""

from contextlib import ExitStack, closing, contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch

from samebits.workers.config import EngineConfig
from samebits.workers.engine import Engine
from samebits.workers.models.mlp_blocks import Mlp
from samebits.workers.parallel import link
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.experts import ExpertExchange, ExpertSizes
from samebits.workers.parallel.link import Link, h100_seconds
from samebits.workers.parallel.rank_info import RankInfo
from samebits.workers.parallel.shard import Shard, Share
from samebits.workers.parallel.stand_ins import StandIns
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE, LATENT, SMALL, run
from tests.support.padding import pad_steps
from tests.support.workload import REQUESTS

CPU = torch.device("cpu")
SIZES = ExpertSizes(experts=64, top_k=4, hidden_size=16, width=8)


def rehearsed(family, tp=1, dp=1, device="cpu", link="none", **options):
    layout = {"tensor_parallel_size": tp, "data_parallel_size": dp, "enable_expert_parallel": dp > 1}
    options = SMALL | layout | options
    config = EngineConfig(model=str(tiny_checkpoint(family)), device=device, max_model_len=256, **options)
    return closing(Engine(config, RankInfo(0, 0, "", 0, rehearsal=link)))


@contextmanager
def listing_collectives(kind):
    """Finds each collective of the padded steps: its name, its ranks and the shape of its input."""
    calls, launching = [], []

    def listed(name, collective):
        def call(group, x, *args):
            if launching and group.size > 1:
                calls.append((name, group.size, tuple(x.shape)))
            return collective(group, x, *args)

        return call

    def prepare(engine):
        pad_steps(engine, most_rows=16)
        launch = engine.runner.launch

        def watched(batch):
            launching.append(batch)
            pending = launch(batch)
            launching.clear()
            return pending

        engine.runner.launch = watched
        return calls

    with ExitStack() as patches:
        for name in ("gather", "all_to_all", "add_"):
            patches.enter_context(patch.object(kind, name, listed(name, getattr(kind, name))))
        yield prepare


@pytest.mark.parametrize(
    ("family", "tp", "dp"),
    [(DENSE, 2, 1), (LATENT, 1, 2), pytest.param(LATENT, 2, 2, marks=pytest.mark.slow)],
)
def test_it_holds_the_weights_and_makes_the_collectives_of_a_real_rank(rank_pool, family, tp, dp):
    with rank_pool.serving(family, tp=tp, dp=dp, around=partial(listing_collectives, Communicator)) as front:
        front.run(*[REQUESTS[:1]] * dp)
    with listing_collectives(StandIns) as prepare, rehearsed(family, tp, dp) as engine:
        calls = prepare(engine)
        run(engine, REQUESTS[:1])
    assert calls and calls == front.findings[0]
    assert engine.info.weight_bytes == front.infos[0].weight_bytes


def test_tokens_of_the_peers_vocabulary_get_rows_of_their_own():
    with rehearsed(DENSE, tp=8) as engine:
        model = engine.runner.model
        rows = model.tensor.embed(model.kernels, model.embedding, torch.arange(300, 308).int(), 384)
    assert len(rows.float().unique(dim=0)) == 8


@pytest.mark.parametrize("padded", [False, True], ids=["exact", "padded"])
@pytest.mark.parametrize(
    ("tp", "tokens", "rows", "peer_tokens"),
    [(1, 20, 32, 7 * 20), (8, 20, 32, 16), (8, 1, 1, 0), (4, 1, 1, 1)],
)
def test_the_peers_real_tokens_pick_experts_evenly_whatever_this_rank_picks(
    tp, tokens, rows, peer_tokens, padded
):
    group, replica = StandIns(8, Link("none", CPU)), StandIns(tp, Link("none", CPU))
    exchange = ExpertExchange(group, replica, Shard(experts=Share(0, 8)), SIZES, 64, CPU)
    home = exchange.home_rows(torch.ones((rows, SIZES.hidden_size), dtype=torch.bfloat16))
    elsewhere = torch.arange(60, 64, dtype=torch.int32).repeat(len(home), 1)
    picked, steps = [], 300

    def experts_here(received, numbers):
        picked.extend(numbers[numbers >= 0].tolist())
        return received[:, None].masked_fill(numbers[..., None] < 0, torch.nan)

    for _ in range(steps):
        exchange.begin(tokens, rows, padded=padded)
        assert exchange.prepare(home, elsewhere, experts_here)().isfinite().all()
    expected = steps * peer_tokens * SIZES.top_k / SIZES.experts
    counts = torch.tensor(picked, dtype=torch.int64).bincount(minlength=8)
    assert (counts - expected).abs().max() <= 4 * expected**0.5


def test_with_symm_mem_a_padded_step_needs_no_all_to_all_for_experts_and_gathers_the_same_columns():
    with listing_collectives(StandIns) as prepare, rehearsed(LATENT, 2, 2, gather="symm_mem") as engine:
        calls = prepare(engine)
        assert run(engine, REQUESTS[:1])[0].finish_reason == "length"
        x = torch.arange(48).bfloat16().view(3, 16)
        assert torch.equal(engine.runner.model.tensor.join(x), torch.cat([x, x], 1))
    # The logits' all-to-all is among a replica's 2 ranks. The experts' would be among all 4.
    assert {name for name, ranks, _ in calls if ranks == 4} == {"gather"}
    assert {name for name, ranks, _ in calls if ranks == 2} == {"gather", "add_", "all_to_all"}


def test_the_link_passes_through_the_published_figures():
    received = [1, 14 << 10, 448 << 10, 3584 << 10, (3584 << 10) + 350_000_000]
    assert [round(h100_seconds(size) * 1e6) for size in received] == [11, 11, 15, 33, 1033]
    assert [round(h100_seconds(size, direct=True) * 1e6) for size in received] == [5, 5, 12, 31, 1031]


@pytest.mark.parametrize(("name", "charged"), [("none", []), ("h100", [7 * 512, 7 * 64, 9 * 32, 896])])
def test_the_link_is_charged_for_what_crosses_it(name, charged):
    group, x = StandIns(8, Link(name, CPU)), torch.ones((16, 16), dtype=torch.bfloat16)
    with patch.object(link, "h100_seconds", return_value=0) as seconds:
        group.gather(x)
        group.all_to_all(x)
        assert len(group.all_to_all(x[:3], [1, 2, *[0] * 6], [1, 9, *[0] * 6])) == 10
        group.add_(x.view(torch.uint8))
    assert [call.args[0] for call in seconds.call_args_list] == charged


@pytest.mark.gpu
@pytest.mark.parametrize(("link", "gather"), [("none", "nccl"), ("h100", "nccl"), ("h100", "symm_mem")])
@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (2, 2)])
def test_on_a_gpu_it_replays_graphs_and_every_answer_is_whole(tp, dp, link, gather):
    with rehearsed(LATENT, tp, dp, "cuda", link, gather=gather) as engine:
        assert [answer.finish_reason for answer in run(engine, REQUESTS)] == ["length"] * len(REQUESTS)
        assert engine.stats.graph_replays > 0


@pytest.mark.gpu
def test_a_graph_holds_the_stream_up_at_each_replay():
    from samebits.kernels.cuda.peers import delay

    start, end = (torch.zeros(1, dtype=torch.int64, device="cuda") for _ in range(2))

    def hold_up():
        delay.note_time(start)
        delay.wait(start, 1_000_000)
        delay.note_time(end)

    hold_up()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        hold_up()
    for _ in range(2):
        before = int(end)
        graph.replay()
        assert before <= int(start) <= int(end) - 1_000_000


@pytest.mark.parametrize(
    ("layout", "hints"),
    [({"tp": 2}, (False, 1)), ({"tp": 2, "gather": "symm_mem"}, (True, 1)), ({"dp": 2}, (True, 2))],
)
def test_the_kernels_learn_what_the_layout_means_for_their_tiles(layout, hints):
    with rehearsed(LATENT, **layout) as engine:
        kernels = engine.runner.model.kernels
    assert (kernels.runs_ahead, kernels.expert_ranks) == hints


def test_an_eager_step_gathers_its_counts_before_the_shared_experts_and_its_rows_after_them():
    calls = []

    def noting(owner, name):
        method = getattr(owner, name)
        return patch.object(owner, name, lambda *arguments: calls.append(name) or method(*arguments))

    with (
        rehearsed(LATENT, dp=2) as engine,
        noting(StandIns, "gather"),
        noting(StandIns, "all_to_all"),
        noting(Mlp, "__call__"),
    ):
        run(engine, REQUESTS[:1])
    first = calls.index("all_to_all")
    assert calls[first - 2 : first] == ["gather", "__call__"]

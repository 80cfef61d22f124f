"""The expert exchange alone: every slot gets its expert's answer, and the buffer is never exceeded."""

import numpy as np
import pytest
import torch

from samebits.workers.parallel import experts
from samebits.workers.parallel.communicator import Communicator
from samebits.workers.parallel.experts import ExpertExchange, ExpertSizes
from samebits.workers.parallel.rounds import plan_rounds
from samebits.workers.parallel.shard import Shard, Share
from tests.support.bits import assert_same_bits
from tests.support.thread_ranks import on_threads

CPU = torch.device("cpu")
SIZES = ExpertSizes(experts=14, top_k=3, hidden_size=16, width=8)
RANKS, BUFFER_ROWS = 4, 10


def answer(x, expert_ids):
    return x[:, None] * (expert_ids[..., None] + 2)


def exchange_on_all(tokens, *, choices=range(14), round_robin=False, padded=False):
    """Checks each rank's answers, and gives the rows that it moved in each all-to-all."""

    def work(group):
        shard = Shard(experts=Share(group.index, RANKS), round_robin=round_robin)
        held = torch.tensor(shard.experts_on(group.index, SIZES.experts))
        exchange = ExpertExchange(group, Communicator(), shard, SIZES, 64, CPU)
        count = tokens[group.index]
        rows = max(tokens) if padded else max(count, 1)
        generator = torch.Generator().manual_seed(group.index)
        x = torch.randn((rows, SIZES.hidden_size), generator=generator).bfloat16()
        picks = torch.rand((rows, len(choices)), generator=generator).topk(SIZES.top_k).indices
        expert_ids = torch.tensor(choices, dtype=torch.int32)[picks]

        def experts_here(received, numbers):
            assert numbers.numel() <= exchange.most_received
            return answer(received, held[numbers]).masked_fill(numbers[..., None] < 0, torch.nan)

        exchange.begin(count, rows, padded=padded)
        answers = exchange.prepare(x, expert_ids, experts_here)()
        assert_same_bits(answers[:count], answer(x, expert_ids)[:count])
        return group.moved

    return on_threads(RANKS, work)


@pytest.mark.parametrize("round_robin", [False, True])
@pytest.mark.parametrize("tokens", [(9, 9, 9, 9), (40, 0, 1, 3), (0, 0, 0, 1)], ids=str)
def test_an_eager_step_moves_one_row_a_slot_each_way_and_a_padded_one_gives_the_same(tokens, round_robin):
    moved = exchange_on_all(tokens, round_robin=round_robin)
    slots = [count * SIZES.top_k for count in tokens]
    assert [(out[0], back[1]) for out, back in moved] == list(zip(slots, slots, strict=True))
    exchange_on_all(tokens, round_robin=round_robin, padded=True)


@pytest.mark.parametrize("choices", [range(14), range(3, 7)], ids=["even", "all_to_one_rank"])
def test_no_collective_exceeds_the_buffer_and_no_token_is_dropped(monkeypatch, choices):
    tokens = (40, 0, 17, 33)
    assert np.max(exchange_on_all(tokens, choices=choices)) > BUFFER_ROWS
    monkeypatch.setattr(experts, "BUFFER_BYTES", BUFFER_ROWS * SIZES.hidden_size * 2)
    moved = np.array(exchange_on_all(tokens, choices=choices))
    assert moved.max() <= BUFFER_ROWS
    assert moved[:, ::2, 0].sum(1).tolist() == [count * SIZES.top_k for count in tokens]


def test_rounds_cover_every_row_once_and_match_between_ranks():
    rng = np.random.default_rng(0)
    for _ in range(100):
        size = int(rng.integers(2, 7))
        counts = rng.integers(40, size=(size, size)) * rng.integers(2, size=(size, size))
        most = int(rng.integers(size, 80))
        plans = [plan_rounds(counts, rank, most) for rank in range(size)]
        sent, due = np.array(
            [[[[run.stop - run.start for run in runs] for runs in each] for each in plan] for plan in plans]
        ).transpose(2, 1, 0, 3)
        assert (sent == due.transpose(0, 2, 1)).all() and (sent.sum(0) == counts).all()
        assert max(sent.sum(2).max(), due.sum(2).max()) <= most
        rows = [row for each in plans[0] for run in each.sent for row in range(run.start, run.stop)]
        assert sorted(rows) == list(range(counts[0].sum()))


@pytest.mark.parametrize(("tp", "dp", "most_padded"), [(8, 1, 1024), (1, 8, 256), (1, 16, 128)])
def test_deepseek_r1_reserves_what_the_docs_say(tp, dp, most_padded):
    group, replica = Communicator(), Communicator()
    group.size, replica.size = tp * dp, tp
    shard = Shard(experts=Share(0, tp * dp))
    exchange = ExpertExchange(group, replica, shard, ExpertSizes(256, 8, 7168, 2048), 8192, CPU)
    assert (exchange.most_received, exchange.most_bytes >> 20) == (18724, 585)
    assert max(filter(exchange.can_pad, (128, 160, 256, 384, 1024))) == most_padded

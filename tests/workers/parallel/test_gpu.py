"""Two ranks on one GPU, through NCCL. Both processes serve every test."""

import pytest

from tests.support.engine import DENSE, EXPERTS, LATENT
from tests.support.workload import REQUESTS, prompt_error, reference

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hired(rank_pool):
    rank_pool.hire(2)  # they import torch while this process computes the reference


@pytest.mark.parametrize(
    ("family", "options"),
    [(DENSE, {}), (EXPERTS, {}), (LATENT, {"enable_expert_parallel": True})],
    ids=["dense", "experts", "latent_ep"],
)
def test_tp2_gives_the_bits_of_one_rank(rank_pool, family, options):
    info, expected = reference(family, device="cuda")
    with rank_pool.serving(family, tp=2, device="cuda", **options) as front:
        assert {(each.fingerprint, each.all_reduce) for each in front.infos} == {(info.fingerprint, "off")}
        assert front.run(REQUESTS) == [expected]
    assert all(stats.graph_replays > 0 for stats in front.stats)


@pytest.mark.parametrize("eager", [False, True], ids=["graphs", "eager"])
def test_dp2_with_ep_gives_the_bits_of_one_rank(rank_pool, eager):
    info, expected = reference(EXPERTS, device="cuda")
    with rank_pool.serving(EXPERTS, dp=2, device="cuda", enforce_eager=eager) as front:
        assert {each.fingerprint for each in front.infos} == {info.fingerprint}
        assert front.run(REQUESTS, []) == [expected, []]
        # One decodes while the other prefills.
        assert front.run(REQUESTS[:1], [(2, REQUESTS[1])]) == [expected[:1], expected[1:2]]
    assert [stats.graph_replays > 0 for stats in front.stats] == [not eager] * 2


def test_without_invariance_symmetric_memory_adds_the_partial_sums(rank_pool):
    _, exact = reference(DENSE, device="cuda")
    with rank_pool.serving(DENSE, tp=2, device="cuda", invariant=False) as front:
        assert [each.all_reduce for each in front.infos] == ["symm_mem"] * 2
        [answers] = front.run(REQUESTS)
        assert 0 < prompt_error(answers, exact) < 0.15
    assert all(stats.graph_replays > 0 for stats in front.stats)

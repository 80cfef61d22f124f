import pytest

from tests.support.rank_pool import RankPool


@pytest.fixture(scope="package")
def rank_pool():
    rank_pool = RankPool()
    yield rank_pool
    rank_pool.dismiss()

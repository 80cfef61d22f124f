import pytest

from tests.support.soak import soak


@pytest.mark.slow
def test_a_short_soak_loses_nothing_and_changes_nothing(standing_ray):
    figures, wrong = soak(seconds=10, seed=1, environment=standing_ray.environment)
    assert not wrong, figures
    assert all(figures[name] for name in ("streamed", "whole", "left", "bad", "failovers")), figures

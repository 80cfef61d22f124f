import pytest

from samebits.cluster.fleet.watchdog import Watchdog
from samebits.cluster.routing.wire import HEARTBEAT_SECONDS

TIMEOUT = 10


def seconds_until_stuck(*, on_cpu=True, owing=True, each_heartbeat=lambda watchdog: None):
    watchdog = Watchdog(1, TIMEOUT, on_cpu=on_cpu)
    for heartbeat in range(10_000):
        each_heartbeat(watchdog)
        watchdog.tick()
        if watchdog.stuck(owing=owing):
            return heartbeat * HEARTBEAT_SECONDS
    return None


def test_a_group_is_stuck_only_if_it_owes_answers_and_neither_steps_nor_computes():
    assert seconds_until_stuck() == TIMEOUT
    assert seconds_until_stuck(owing=False) is None
    assert seconds_until_stuck(each_heartbeat=Watchdog.stepped) is None
    assert seconds_until_stuck(each_heartbeat=Watchdog.computed) == 60 * TIMEOUT
    assert seconds_until_stuck(each_heartbeat=Watchdog.computed, on_cpu=False) == TIMEOUT


def test_a_rank_that_loads_may_be_silent_for_longer():
    watchdog = Watchdog(2, TIMEOUT, on_cpu=True)
    for _ in range(int(TIMEOUT / HEARTBEAT_SECONDS) + 1):
        assert watchdog.silent_rank(loading=False) is None
        watchdog.heard(0)
        watchdog.tick()
    assert (watchdog.silent_rank(loading=False), watchdog.silent_rank(loading=True)) == (1, None)


@pytest.mark.parametrize(
    ("heartbeat", "seconds"),
    [
        ({"advanced": False, "computing": False}, 300),
        ({"advanced": False, "computing": True}, 1800 + 300),
        ({"advanced": True, "computing": False}, None),
    ],
)
def test_an_update_may_take_as_long_as_it_makes_progress(heartbeat, seconds):
    watchdog, stuck_at = Watchdog(1, TIMEOUT, on_cpu=False), None
    for count in range(1, 10_000):
        watchdog.tick()
        watchdog.progressed(**heartbeat)
        if watchdog.update_stuck(updating=True):
            stuck_at = int(count * HEARTBEAT_SECONDS)
            break
    assert stuck_at == seconds
    assert not watchdog.update_stuck(updating=False)


def test_restarts_back_off():
    pytest.importorskip("ray")
    from samebits.cluster.fleet.supervisor import pause

    assert [pause(troubles, 30) for troubles in (1, 2, 3, 4, 6, 7, 5000)] == [0, 1, 2, 4, 16, 30, 30]
    assert [pause(troubles, 0.1) for troubles in (1, 2, 5000)] == [0, 0.1, 0.1]

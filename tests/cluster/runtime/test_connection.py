"""What `samebits serve` says when the Ray that it was given will not do."""

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.layouts import serve
from tests.support.ray_cluster import free_port
from tests.support.server import PATIENCE

pytest.importorskip("ray")


@pytest.mark.parametrize(
    "address", ["127.0.0.1:{}", "ray://127.0.0.1:{}", "http://127.0.0.1:{}", "127.0.0.1"]
)
def test_a_wrong_address_is_refused_at_once(address):
    from samebits.cluster.runtime.connection import connected_ray
    from samebits.errors import StartupError

    with pytest.raises(StartupError, match="HOST:PORT"), connected_ray(address.format(free_port())):
        pass


@pytest.mark.parametrize(
    ("flags", "changes", "complaint"),
    [
        (["--device", "cuda"], {}, "Ray sees no GPU"),
        pytest.param([], {"RAY_AUTH_TOKEN": "stale"}, "RAY_AUTH_TOKEN", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_is_one_line(standing_ray, flags, changes, complaint):
    environment = standing_ray.environment | {"RAY_ADDRESS": ""} | changes
    address = ["--ray-address", standing_ray.address]
    with serve(tiny_checkpoint("llama"), *address, *flags, environment=environment) as server:
        assert server.process.wait(PATIENCE) == 1
        assert server.log.splitlines()[-1].startswith("samebits: error: ")
        assert complaint in server.log.splitlines()[-1]
        assert "Traceback" not in server.log

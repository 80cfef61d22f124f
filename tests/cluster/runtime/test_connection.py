"""What `samebits serve` says when the Ray that it was given will not do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.layouts import serve
from tests.support.ray_cluster import free_port
from tests.support.server import PATIENCE, wait_for

pytest.importorskip("ray")


@pytest.mark.parametrize(
    "address", ["127.0.0.1:{}", "ray://127.0.0.1:{}", "http://127.0.0.1:{}", "127.0.0.1"]
)
def test_a_wrong_address_is_refused_at_once(address):
    from samebits.cluster.runtime.connection import connected_ray
    from samebits.errors import StartupError

    with pytest.raises(StartupError, match="HOST:PORT"), connected_ray(address.format(free_port())):
        pass


def check_refusal(server, complaint):
    assert server.process.wait(PATIENCE) == 1
    assert server.log.splitlines()[-1].startswith("samebits: error: ")
    assert complaint in server.log.splitlines()[-1]
    assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_wrong_token_is_one_line(standing_ray):
    environment = standing_ray.environment | {"RAY_ADDRESS": "", "RAY_AUTH_TOKEN": "stale"}
    with serve(
        tiny_checkpoint("llama"), "--ray-address", standing_ray.address, environment=environment
    ) as server:
        check_refusal(server, "RAY_AUTH_TOKEN")


@pytest.mark.slow
def test_an_embedded_ray_without_a_gpu_waits_for_none():
    with serve(
        tiny_checkpoint("llama"), "--device", "cuda", environment={"CUDA_VISIBLE_DEVICES": ""}
    ) as server:
        check_refusal(server, "Ray sees no GPU")


def test_a_start_that_waits_for_gpus_says_so_at_once_and_holds_other_requests(standing_ray):
    port = free_port()
    flags = ["--ray-address", standing_ray.address, "--device", "cuda", "--port", str(port)]
    environment = standing_ray.environment | {"RAY_ADDRESS": ""}
    with (
        serve(tiny_checkpoint("llama"), *flags, environment=environment) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        server.http.base_url = f"http://127.0.0.1:{port}"
        wait_for(lambda: "Connecting to Ray" in server.log, "the port")
        early = pool.submit(server.http.get, "/v1/models")
        assert server.http.get("/health").status_code == 503
        wait_for(lambda: "waits for Ray to find them" in server.log, "the request for a GPU")
        health = server.http.get("/health")
        assert (health.status_code, "needs 1 free GPUs" in health.json()["error"]["message"]) == (503, True)
        assert not early.done()
        server.process.terminate()
        assert (early.result().status_code, server.process.wait(PATIENCE)) == (503, 0)

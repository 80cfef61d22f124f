"""Placement on GPUs, where Ray only pretends to have some. A torch without CUDA warns, and uses the CPU."""

import pytest
import torch

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.layouts import Layout, check_bits, serve
from tests.support.namespaces import HEAD, OTHER, two_nodes
from tests.support.ray_cluster import start_standing_ray
from tests.support.server import PATIENCE, wait_for

pytest.importorskip("ray")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(torch.version.cuda), reason="torch would look for a driver"),
]


@pytest.fixture(scope="module")
def environment():
    with start_standing_ray(gpus=2) as started:
        yield started.environment


@pytest.mark.parametrize(
    ("layout", "flags", "gpus"), [(Layout(tp=2), [], 2), (Layout(dp=3), ["--share-gpu"], 1)], ids=str
)
def test_ranks_get_a_gpu_each_or_share_one(environment, layout, flags, gpus):
    with serve(tiny_checkpoint(DENSE), *layout.flags, *flags, environment=environment) as server:
        check_bits(server, tiny_checkpoint(DENSE), layout)
        assert len({int(worker["gpu"]) for worker in server.workers()}) == gpus
        assert "has no CUDA" in server.log


def test_too_few_gpus(environment):
    with serve(tiny_checkpoint(DENSE), "-tp", "4", environment=environment) as server:
        assert server.process.wait(PATIENCE) == 1
        assert "needs 4 GPUs, and Ray has 2" in server.log


def test_device_cuda_waits_for_a_node_with_a_gpu_and_starts_its_rank_there():
    with two_nodes() as nodes, nodes.node(HEAD, 1):
        inside = {"environment": nodes.environment, "prefix": nodes.inside(HEAD)}
        with serve(tiny_checkpoint(DENSE), "--device", "cuda", **inside) as server:
            wait_for(lambda: "waits for Ray to find them" in server.log, "the request for a GPU")
            assert "Starting the workers" not in server.log
            with nodes.node(OTHER, 1, gpus=1):
                assert server.process.wait(PATIENCE) == 1
            assert "--device cuda cannot be used: this build of torch has no CUDA" in server.log

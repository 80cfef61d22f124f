"""Placement on GPUs, where Ray only pretends to have some. The engine finds none, and uses the CPU."""

import pytest
import torch

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.layouts import Layout, check_bits, serve
from tests.support.ray_cluster import start_standing_ray
from tests.support.server import PATIENCE

pytest.importorskip("ray")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU is real")]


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


def test_too_few_gpus(environment):
    with serve(tiny_checkpoint(DENSE), "-tp", "4", environment=environment) as server:
        assert server.process.wait(PATIENCE) == 1
        assert "needs 4 GPUs, and Ray has 2" in server.log

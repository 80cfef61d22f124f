"""Requests that harm their replica, and replicas that cannot come back."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import read_tensors, tiny_checkpoint, write_tensors
from tests.support.engine import DENSE
from tests.support.faults import sitecustomize as faults
from tests.support.live_streams import LONG, Stream, all_ready, read
from tests.support.server import PATIENCE, Server, alive, wait_for

pytest.importorskip("ray")

BROKEN_TOKEN = 99
HEALTHY = LONG | {"logit_bias": {BROKEN_TOKEN: -100}}


def altered(folder, value):
    shutil.copytree(tiny_checkpoint(DENSE), folder, dirs_exist_ok=True)
    tensors = read_tensors(folder)
    tensors["model.embed_tokens.weight"][BROKEN_TOKEN] = value
    write_tensors(folder, tensors)
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = altered(tmp_path_factory.mktemp("model"), float("nan"))
    path = os.pathsep.join(filter(None, [str(Path(faults.__file__).parent), os.environ.get("PYTHONPATH")]))
    flags = ["--skip-tokenizer-init", "--hang-timeout", "3", "--replica-wait", "600"]
    with Server(model, *flags, environment={"PYTHONPATH": path}) as started:
        yield started.ready()


def beside_a_stream(server, prompt):
    """Sends the prompt while another stream is open, checks that one, and counts the restarts."""
    expected, bystander = read(server, HEALTHY), Stream()
    [before] = server.replicas()
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read, server, HEALTHY, bystander)
        wait_for(lambda: bystander.tokens, "the bystander")
        result = read(server, HEALTHY | {"prompt": prompt, "max_tokens": 2, "stream": False})
        assert (reading.result().choices, bystander.error) == (expected.choices, None)
    all_ready(server)
    return result, server.replicas()[0]["restarts"] - before["restarts"]


def test_logits_that_are_not_finite_fail_one_request_and_poison_no_block(server):
    prefix = list(range(3, 43))
    result, restarts = beside_a_stream(server, [*prefix, BROKEN_TOKEN, *prefix])
    assert (result.status, restarts) == (500, 0)
    assert "finite" in result.error
    after = HEALTHY | {"prompt": prefix * 2, "max_tokens": 4}
    cached, cold = read(server, after), read(server, after | {"cache_salt": "cold"})
    assert (cached.choices, cached.tokens) == (cold.choices, 4)


def test_a_long_step_that_computes_is_no_hang(server):
    result, restarts = beside_a_stream(server, faults.SLOW)
    assert (result.tokens, restarts) == (2, 0)


@pytest.mark.parametrize(
    "prompt", [faults.CRASH, pytest.param(faults.HANG, marks=pytest.mark.slow)], ids=["crash", "hang"]
)
def test_a_request_that_brings_down_its_replica_is_failed_alone(server, prompt):
    result, restarts = beside_a_stream(server, prompt)
    assert (result.status, "twice" in result.error) == (500, True)
    assert restarts in (2, 3)  # the third tells it from the bystander
    assert ("makes no progress" in server.log) >= (prompt == faults.HANG)


@pytest.mark.slow
def test_a_replica_with_other_weights_is_never_admitted_and_the_server_gives_up(tmp_path, standing_ray):
    flags = ["--skip-tokenizer-init", "--replica-wait", "600"]
    with Server(altered(tmp_path, 0), *flags, environment=standing_ray.environment) as server:
        [worker] = server.ready().workers()
        altered(tmp_path, 1)
        psutil.Process(worker["pid"]).kill()
        refused = read(server, LONG | {"stream": False})
        assert (refused.status, "fingerprint" in refused.error) == (503, True)
        assert server.process.wait(PATIENCE) == 1
        assert server.log.count("A restart of replica 0 failed") == 3


@pytest.mark.slow
def test_no_worker_outlives_a_front_that_is_killed_on_a_standing_ray(standing_ray):
    flags = ["--skip-tokenizer-init", "-tp", "2"]
    with Server(tiny_checkpoint(DENSE), *flags, environment=standing_ray.environment) as server:
        workers = [psutil.Process(worker["pid"]) for worker in server.ready().workers()]
        workers[0].suspend()
        server.process.kill()
        wait_for(lambda: not alive(workers), "the workers to go")

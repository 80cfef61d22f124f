"""A real server that sleeps. Its two replicas share their experts, and each has a follower."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import EXPERTS
from tests.support.server import Server, wait_for
from tests.support.versions import checkpoint, later_tensors

pytest.importorskip("ray")
pytestmark = pytest.mark.slow

FLAGS = ("--enable-weight-updates", "--enable-sleep-mode", "--skip-tokenizer-init", "--max-model-len", "64")
LAYOUT = ("-tp", "2", "-dp", "2", "--enable-expert-parallel", "--num-gpu-blocks-override", "8192")


def test_a_server_sleeps_through_an_update_and_a_kill(tmp_path):
    def answer():
        reply = server.complete(prompt=list(range(40)), max_tokens=6, seed=1, logprobs=1)
        return reply["system_fingerprint"], reply["choices"]

    def post(route, **body):
        response = server.http.post(route, json=body or None)
        assert response.status_code == 200, response.text
        return response.json()

    def resident():
        return [psutil.Process(worker["pid"]).memory_info().rss for worker in server.workers()]

    first, later = tiny_checkpoint(EXPERTS), checkpoint(EXPERTS, tmp_path, later_tensors(EXPERTS))
    with Server(first, *FLAGS, *LAYOUT) as server, ThreadPoolExecutor(1) as pool:
        server.ready()
        post("/update_weights", weight_dir=str(later))
        expected = answer()
        post("/update_weights", weight_dir=str(first))
        before, awake = answer(), resident()
        assert before[1] != expected[1]
        for route in ("/sleep?level=3", "/sleep?mode=never", "/wake_up?tags=all"):
            assert server.http.post(route).status_code == 400

        assert post("/sleep")["is_sleeping"] and server.http.get("/health").status_code == 200
        assert all(was - now > 2**24 for was, now in zip(awake, resident(), strict=True))
        waiting = pool.submit(answer)
        assert post("/wake_up?tags=weights")["is_sleeping"] and not waiting.done()
        assert not post("/wake_up?tags=kv_cache")["is_sleeping"]
        assert waiting.result() == before

        post("/sleep?level=2")
        post("/update_weights", weight_dir=str(later))
        post("/wake_up")
        assert answer() == expected

        post("/sleep")
        waiting = pool.submit(answer)
        psutil.Process(server.workers()[1]["pid"]).kill()
        wait_for(lambda: "waits until the server is woken" in server.log, "the restart to be put off")
        post("/wake_up?tags=weights")
        assert server.http.get("/is_sleeping").json() == {"is_sleeping": True}
        post("/update_weights", weight_dir=str(first))
        post("/wake_up")
        assert waiting.result() == before

"""Starting, stopping and failing, on a tiny model."""

import json
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.live_streams import LONG, Stream, read
from tests.support.server import PATIENCE, Server, wait_for

pytest.importorskip("ray")

# At one request a step this would take far longer than the tests wait.
ENDLESS = {"prompt": [[1]] * 10, "n": 100, "max_tokens": 2000, "ignore_eos": True}


def tiny_server(*flags, folder=None):
    return Server(folder or tiny_checkpoint("llama"), "--skip-tokenizer-init", "--max-num-seqs", "1", *flags)


def last_error(lines):
    *_, error, done = filter(None, lines)
    assert done == "data: [DONE]"
    return json.loads(error.removeprefix("data: "))["error"]["message"]


def test_a_client_that_leaves_frees_the_engine_and_ctrl_c_leaves_no_process():
    with tiny_server() as server:
        server.ready()
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as stream:
            next(stream.iter_lines())
        assert server.complete(prompt=[1], max_tokens=1)["usage"]["completion_tokens"] == 1

        worker, body = server.worker(), json.dumps(ENDLESS)
        idle = worker.cpu_times().user
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as leaver:
            head = f"Host: here\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            leaver.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
            wait_for(lambda: worker.cpu_times().user > idle + 0.5, "the unstreamed request to run")
        assert server.complete(prompt=[1], max_tokens=1)["usage"]["completion_tokens"] == 1
        wait_for(lambda: worker.cpu_percent(0.3) < 20, "the idle worker to sleep")

        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as stream:
            lines = stream.iter_lines()
            next(lines)
            server.press_ctrl_c()
            assert "shutting down" in last_error(lines)
        assert server.process.wait(PATIENCE) == 0
        assert server.processes() == []
        assert "Traceback" not in server.log


def test_sigterm_to_every_process_finishes_open_streams_refuses_new_requests_and_leaves_no_process():
    with tiny_server() as server, ThreadPoolExecutor(1) as pool:
        expected, stream, worker = read(server.ready(), LONG), Stream(), server.worker()
        worker.suspend()  # so that the stream is still open when the rest is checked
        reading = pool.submit(read, server, LONG, stream)
        wait_for(lambda: stream.status, "the stream")
        for process in server.processes():  # as systemd does
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        wait_for(lambda: server.http.get("/health").status_code == 503, "the drain")
        refused = read(server, LONG)
        assert (refused.status, refused.error) == (503, "The server is shutting down.")
        assert not reading.done()
        worker.resume()
        assert reading.result().choices == expected.choices
        assert server.process.wait(PATIENCE) == 0
        assert server.processes() == []
        assert "Restarting" not in server.log


@pytest.mark.slow
@pytest.mark.parametrize("daemon", ["raylet", "gcs_server"])
def test_the_death_of_the_embedded_ray_ends_the_server_with_its_cause(daemon):
    with tiny_server() as server:
        with server.ready().http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as stream:
            lines = stream.iter_lines()
            next(lines)
            server.named(daemon)[0].kill()
            assert f"{daemon} died" in last_error(lines)
        assert server.process.wait(PATIENCE) == 1
        assert server.log.splitlines()[-1].startswith(f"samebits: error: The embedded Ray's {daemon} died")
        assert "Traceback" not in server.log
        assert server.processes() == []


def test_a_wait_for_a_replica_ends_in_a_503_and_killing_the_front_leaves_nothing():
    with tiny_server("--replica-wait", "0.2") as server:
        with server.ready().http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as stream:
            lines = stream.iter_lines()
            next(lines)
            server.worker().kill()
            assert "died" in last_error(lines)
        for response in (
            server.http.get("/health"),
            server.http.post("/v1/completions", json={"prompt": [1], "stream": True}),
        ):
            assert response.status_code == 503
            assert "died" in response.json()["error"]["message"]

        [successor] = wait_for(lambda: server.named("ray::RankActor.run"), "the restart")
        rays_folder = Path(successor.environ()["SAMEBITS_RAY"])
        successor.suspend()  # it cannot even notice
        server.process.kill()
        wait_for(lambda: not server.processes(), "every process to go")
        assert not rays_folder.exists()


@pytest.mark.parametrize("process_name", ["gcs_server", "raylet", "ray::RankActor"])
def test_ctrl_c_during_start_up_leaves_no_process(process_name):
    with tiny_server() as server:
        wait_for(lambda: server.named(process_name) or server.process.poll() is not None, process_name)
        assert server.process.poll() is None, server.log
        server.press_ctrl_c()
        server.process.wait(PATIENCE)
        assert server.processes() == []
        assert "Traceback" not in server.log
        assert "Serving" not in server.log


def test_a_checkpoint_that_the_worker_refuses_is_one_line(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "model")
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with tiny_server(folder=folder) as server:
        assert server.process.wait(PATIENCE) == 1
        [complaint] = [line for line in server.log.splitlines() if " INFO " not in line]
        assert complaint.startswith("samebits: error: ")
        assert "model.safetensors" in complaint
        assert server.processes() == []

import json

import httpx
import psutil
import pytest

from tests.support.checkpoints import tiny_checkpoint
from tests.support.documented import documented, run
from tests.support.ray_cluster import RAY, start_standing_ray
from tests.support.ray_serve import ray_serve
from tests.support.server import alive, wait_for

REQUEST = {"prompt": [5, 6, 7], "seed": 1, "ignore_eos": True, "return_token_ids": True, "max_tokens": 600}


def tiny(**more):
    return {"model": str(tiny_checkpoint("llama")), "skip_tokenizer_init": True} | more


def chunks(response):
    assert response.status_code == 200
    for line in response.iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))["choices"][0]["token_ids"]


def token_ids(application):
    return application.http.post("/v1/completions", json=REQUEST).json()["choices"][0]["token_ids"]


def smoke_job(application, ray, *flags):
    command = documented("guide/deployment.md", "samebits smoke", {"http://127.0.0.1:8000": application.url})
    return run([*command, *flags], ray)


def gone(processes):
    wait_for(lambda: not alive(processes), "the workers to go")


@pytest.mark.slow
def test_run_smoke_redeploy_and_ctrl_c(standing_ray):
    with ray_serve(standing_ray, **tiny(api_key="secret")) as application:
        front = application.front()
        assert application.http.get("/v1/models").status_code == 401
        application.http.headers["Authorization"] = "Bearer secret"
        [worker] = application.workers()
        listening = {each.laddr.ip for each in front.net_connections() if each.status == psutil.CONN_LISTEN}
        assert listening <= {"127.0.0.1", "::ffff:127.0.0.1"}
        status, log = smoke_job(application, standing_ray, "--api-key", "secret")
        assert status == 0 and "7 passed, 0 failed, 0 skipped" in log, log

        # The first tokens arrive before the rest exist, and the stream outlasts the start of a redeploy.
        whole = token_ids(application)
        with application.http.stream("POST", "/v1/completions", json=REQUEST | {"stream": True}) as response:
            stream = chunks(response)
            first = next(stream)
            worker.suspend()
            try:
                application.deploy(tiny(invariant=False))
            finally:
                worker.resume()
            rest = [token for chunk in stream for token in chunk]
        assert rest and first + rest == whole

        new_front = application.front(other_than=front)
        gone([front, worker])
        # The control.
        status, log = run(
            documented("guide/smoke.md", "samebits smoke", {"http://127.0.0.1:8000": application.url})
        )
        assert status == 1 and "has logprob" in log, log
        processes = [new_front, *application.workers()]
    gone(processes)


@pytest.mark.slow
def test_a_dead_worker_keeps_the_front_and_a_dead_front_frees_its_workers(standing_ray):
    with ray_serve(standing_ray, **tiny()) as application:
        front = application.front()
        whole = token_ids(application)
        application.workers()[0].kill()
        assert token_ids(application) == whole and application.front() == front
        workers = application.workers()
        front.kill()
        gone(workers)
        application.front(other_than=front)
        assert token_ids(application) == whole


@pytest.mark.slow
def test_a_client_that_leaves_ends_its_request(standing_ray):
    def metric(name):
        lines = application.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    with ray_serve(standing_ray, **tiny(max_num_seqs=1)) as application:
        application.front()
        body = REQUEST | {"stream": True, "n": 16, "max_tokens": 2000}
        with application.http.stream("POST", "/v1/completions", json=body) as response:
            next(chunks(response))
        token_ids(application)  # it would wait for all 32,000 tokens
        assert 0 < metric("vllm:generation_tokens_total") < 16_000


@pytest.mark.slow
def test_a_redeploy_needs_no_spare_gpu():
    """Ray is told of one GPU. Where there is none, the worker holds it all the same, and runs on the CPU."""
    with start_standing_ray(gpus=1) as ray, ray_serve(ray, **tiny()) as application:
        front = application.front()
        [worker] = application.workers()
        wait_for(lambda: "1.0/1.0 GPU" in run([*RAY, "status"], ray)[1], "Ray to show the GPU as taken")
        whole = token_ids(application)
        application.deploy(tiny(max_num_seqs=3))
        application.front(other_than=front)
        assert token_ids(application) == whole
        gone([worker])


@pytest.mark.slow
def test_a_bad_argument_or_model_fails_the_deploy_with_its_cause(standing_ray, tmp_path):
    def failed_with(cause):
        seen = application.application()
        messages = [seen.get("message"), *(each["message"] for each in seen.get("deployments", {}).values())]
        return seen.get("status") == "DEPLOY_FAILED" and cause in str(messages)

    with ray_serve(standing_ray, max_model_length=64) as application:
        wait_for(lambda: failed_with("There is no option"), "the refusal of the argument")
        application.deploy({"model": str(tmp_path / "absent")})
        wait_for(lambda: failed_with("neither a folder nor"), "the refusal of the model")
        with pytest.raises(httpx.HTTPStatusError):
            application.http.get("/health").raise_for_status()

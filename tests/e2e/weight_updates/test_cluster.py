"""Updates of real clusters."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import edit_config, tiny_checkpoint
from tests.support.engine import DENSE, EXPERTS, LATENT
from tests.support.layouts import PARAMS, PROMPTS, Layout, ask, one_rank, serve
from tests.support.live_streams import LIMITABLE, LONG, limited_steps, read, with_tokenizer
from tests.support.receipt_files import replay
from tests.support.server import PATIENCE, REPOSITORY, Server, wait_for
from tests.support.versions import checkpoint, fresh_state, later_tensors

pytest.importorskip("ray")

LAST = "model.layers.1.self_attn.o_proj.weight"


def start(family, layout, standing_ray, *flags):
    flags = [*layout.flags, "--enable-weight-updates", *flags]
    return serve(tiny_checkpoint(family), *flags, environment=standing_ray.environment | LIMITABLE)


def post(server, route, status=200, **body):
    response = server.http.post(route, json=body or None)
    assert response.status_code == status, response.text
    return response.json()


def update(server, folder):
    return post(server, "/update_weights", weight_dir=str(folder))["system_fingerprint"]


def assert_serves(server, folder, ranks=(0, 1)):
    """Each of those replicas, like a fresh start. Requests that need no invariance take turns."""
    info, expected = one_rank(folder)
    unseen = set(ranks)
    while unseen:
        rank, *answer = ask(server, PROMPTS, invariant=False)
        assert answer == [info.fingerprint, expected]
        unseen.discard(rank)


@contextmanager
def load(server):
    """Gives a list that gains (rank, response) pairs, and the clients. One that fails raises at the end."""
    replies, stop, seeds = [], threading.Event(), itertools.count()

    def client(prompt):
        while not stop.is_set():
            body = PARAMS | {"prompt": prompt, "seed": next(seeds), "max_tokens": 12, "return_receipt": True}
            response = server.http.post("/v1/completions", json=body)
            assert response.status_code == 200, response.text
            replies.append((int(response.headers["x-samebits-rank"]), response.json()))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(client, prompt) for prompt in PROMPTS[-4:]]
        try:
            yield replies, clients
        finally:
            stop.set()
    for each in clients:
        each.result()


def check_updates_under_load(server, family, tmp_path):
    later = later_tensors(family)
    later[LAST][-1, -1] = torch.nan  # with TP, one rank alone reads it
    broken = checkpoint(family, tmp_path / "broken", later)
    versions = [checkpoint(family, tmp_path / str(n), later_tensors(family, n)) for n in (1, 2)]
    folders = {}

    def both_replicas_answer():
        ranks = {rank for rank, reply in replies[since:] if reply["system_fingerprint"] == fingerprint}
        return ranks == {0, 1} or any(client.done() for client in clients)

    with load(server) as (replies, clients):
        for folder in (tiny_checkpoint(family), *versions):
            if folder == versions[1]:
                post(server, "/pause")
            folders[fingerprint := update(server, folder)] = folder
            post(server, "/resume")
            error = post(server, "/update_weights", 400, weight_dir=str(broken))["error"]
            assert f"{LAST} holds a NaN" in error["message"]
            assert error["param"] == "weight_dir"
            since = len(replies)
            wait_for(both_replicas_answer, "answers")
    assert len(folders) == 3
    assert {reply["system_fingerprint"] for _, reply in replies} == folders.keys()
    assert [replica["restarts"] for replica in server.replicas()] == [0, 0]
    assert_serves(server, versions[1])

    for fingerprint, folder in folders.items():
        choices = [reply["choices"][0] for _, reply in replies if reply["system_fingerprint"] == fingerprint]
        assert all(choice["finish_reason"] == "length" for choice in choices)
        receipts = [choice["receipt"] for choice in choices]
        assert replay(folder, receipts)[:2] == (0, [f"{len(choices)} matched, 0 differed, 0 unchecked."])
    assert replay(versions[0], receipts)[0] == 2
    print(f"{len(replies)} answers under {len(folders)} fingerprints were replayed.")


@pytest.fixture(scope="module")
def server(standing_ray):
    with start(DENSE, Layout(dp=2, routing="spread"), standing_ray) as server:
        yield server.ready()


def test_updates_under_load_lose_no_request_and_each_answer_replays(server, tmp_path):
    check_updates_under_load(server, DENSE, tmp_path)


@pytest.mark.slow
def test_the_same_with_replicas_that_share_their_experts(standing_ray, tmp_path):
    with start(LATENT, Layout(2, 2, "round_robin", "spread"), standing_ray) as server:
        check_updates_under_load(server.ready(), LATENT, tmp_path)
        check_reset(server)
        check_keeping(server, LATENT, tmp_path / "kept", 8)


def check_reset(server):
    def cached():
        reply = server.complete(**PARAMS, prompt=PROMPTS[6])
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()][1] > 0
    post(server, "/reset_prefix_cache")
    assert cached() == 0


def test_a_reset_empties_the_prefix_cache(server):
    check_reset(server)


def test_a_pause_can_abort(server):
    body = PARAMS | {"prompt": PROMPTS[0], "max_tokens": 250, "n": 64, "return_token_ids": True}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.complete, **body)
        wait_for(lambda: any(each["stats"]["running"] for each in server.replicas()), "the request to run")
        assert post(server, "/pause?mode=abort")["paused"]
        choices = reply.result()["choices"]
    assert server.http.get("/health").status_code == 200
    assert not post(server, "/resume")["paused"]
    assert choices[-1]["finish_reason"] == "abort"
    [whole] = server.complete(**body | {"n": 1, "max_tokens": len(choices[0]["token_ids"])})["choices"]
    assert whole["token_ids"] == choices[0]["token_ids"]


def over_a_pause(server, body, meanwhile):
    """The response to a request that is kept once its answers have begun."""

    def generated():
        return re.search(r"^vllm:generation_tokens_total\S* (.*)", server.http.get("/metrics").text, re.M)[1]

    with ThreadPoolExecutor(1) as pool:
        with limited_steps(server, 100):
            before, reply = generated(), pool.submit(server.complete, **body)
            wait_for(lambda: generated() != before, "a token")
            assert post(server, "/pause?mode=keep&clear_cache=false")["paused"]
        try:
            assert server.http.get("/is_paused").json() == {"is_paused": True}
            assert not any(replica["open_answers"] for replica in server.replicas())
            meanwhile()
            assert not reply.done()
        finally:
            post(server, "/resume")
        return reply.result()


def check_keeping(server, family, tmp_path, choices):
    first, later = tiny_checkpoint(family), checkpoint(family, tmp_path, later_tensors(family, 7))
    body = PARAMS | {"prompt": PROMPTS[6], "max_tokens": 150, "n": choices}
    body |= {"return_token_ids": True, "return_receipt": True}
    old = update(server, first)
    undisturbed = server.complete(**body)["choices"]
    assert over_a_pause(server, body, lambda: None)["choices"] == undisturbed

    reply = over_a_pause(server, body, lambda: update(server, later))
    new = server.http.get("/cluster").json()["system_fingerprint"]
    mixed = [each for each in reply["choices"] if len(each.get("weight_spans", ())) == 2]
    assert mixed and reply["system_fingerprint"] == old != new
    for choice in mixed:
        cut, whole = choice["weight_spans"][0]["end"], undisturbed[choice["index"]]["token_ids"]
        assert choice["weight_spans"] == [
            {"start": 0, "end": cut, "system_fingerprint": old},
            {"start": cut, "end": 150, "system_fingerprint": new},
        ]
        assert choice["token_ids"][:cut] == whole[:cut] and choice["receipt"]["samebits_receipt"] == 2
    summary = f"{choices} matched, 0 differed, 0 unchecked."
    assert replay(first, [reply], "--weights", str(later))[:2] == (0, [summary])
    assert replay(first, [reply]).status == 2


def test_a_pause_keeps_answers_over_an_update_and_each_span_replays(server, tmp_path):
    check_keeping(server, DENSE, tmp_path, 16)


def test_a_pause_can_clear_the_cache(server):
    def cached_after(route):
        server.complete(**PARAMS, prompt=PROMPTS[6])
        post(server, route)
        post(server, "/resume")
        return server.complete(**PARAMS, prompt=PROMPTS[6])["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert cached_after("/pause?mode=keep&clear_cache=true") == 0 < cached_after("/pause?mode=keep")


def test_server_info_has_what_trainers_read(server):
    config = server.http.get("/server_info?config_format=json").json()["vllm_config"]
    assert config["parallel_config"]["data_parallel_size"] == 2 and config["lora_config"] is None
    assert [config["model_config"][name] for name in ("dtype", "logprobs_mode", "return_sampling_mask")] == [
        "torch.bfloat16",
        "raw_logprobs",
        False,
    ]


def test_bad_bodies(server):
    for route, body, param in (
        ("/pause?mode=freeze", {}, "mode"),
        ("/pause", {"abort": True}, "abort"),
        ("/update_weights", {"folder": "a"}, "weight_dir"),
        ("/update_weights", {"weight_dir": ""}, "weight_dir"),
        ("/update_weights", {"weight_dir": "a\0b"}, "weight_dir"),
        ("/update_weights", {"weight_dir": "owner/model"}, "weight_dir"),
        ("/update_weights", {"weight_dir": str(tiny_checkpoint(EXPERTS))}, "weight_dir"),
    ):
        assert post(server, route, 400, **body)["error"]["param"] == param
    assert not server.http.get("/cluster").json()["paused"]


def kill(server, rank):
    os.kill(server.replicas()[rank]["workers"][0]["pid"], signal.SIGKILL)
    wait_for(lambda: server.replicas()[rank]["state"] != "ready", "the loss to be seen")


def wait_until_ready(server, rank):
    wait_for(lambda: server.replicas()[rank]["state"] != "restarting", "the restart")
    assert server.replicas()[rank]["state"] == "ready", server.log


def test_a_restarted_worker_has_the_new_weights(server, tmp_path):
    update(server, later := checkpoint(DENSE, tmp_path, later_tensors(DENSE, 3)))
    kill(server, 1)
    wait_until_ready(server, 1)
    assert_serves(server, later)


@pytest.mark.slow
def test_a_worker_that_finds_other_weights_is_not_admitted_until_the_next_update(server, tmp_path):
    first, second = (checkpoint(DENSE, tmp_path / str(n), later_tensors(DENSE, n)) for n in (4, 5))
    update(server, first)
    one_rank(first)
    checkpoint(DENSE, first, later_tensors(DENSE, 6))
    kill(server, 1)
    wait_for(lambda: "A restart of replica 1 failed: A worker on" in server.log, "the refusal")
    assert_serves(server, first, ranks=[0])

    # This one arrives while the worker starts again, on the folder before it.
    time.sleep(5)
    assert server.replicas()[1]["state"] == "restarting"
    update(server, second)
    wait_until_ready(server, 1)
    assert_serves(server, second)


@pytest.mark.slow
def test_a_worker_that_stops_during_an_update_is_noticed_within_the_hang_timeout(standing_ray, tmp_path):
    later = checkpoint(DENSE, tmp_path, later_tensors(DENSE))
    with start(DENSE, Layout(dp=2), standing_ray, "--hang-timeout", "4") as server:
        os.kill(server.ready().workers()[1]["pid"], signal.SIGSTOP)
        # The patience for a loading worker is 300 s.
        response = server.http.post("/update_weights", json={"weight_dir": str(later)}, timeout=120)
        assert (response.status_code, "lost during the check" in response.text) == (503, True)
        assert_serves(server, tiny_checkpoint(DENSE), ranks=[0])
        assert "has fallen silent" in server.log


@pytest.mark.slow
def test_a_restart_needs_no_file_but_the_latest_weights_and_logs_no_token(standing_ray, tmp_path):
    first, later = with_tokenizer(DENSE, tmp_path / "first"), checkpoint(DENSE, tmp_path / "later", {})
    body = LONG | {"max_tokens": 20, "structured_outputs": {"regex": "[a-z]{30}"}}
    variables = {"HF_TOKEN": "hf_not_a_real_token", "NCCL_ALGO": "Ring"}
    flags = ["--enable-weight-updates", "--max-model-len", "256", "--replica-wait", "600"]
    with Server(first, *flags, environment=standing_ray.environment | variables) as server:
        expected = read(server.ready(), body).choices
        drawn = expected[0].token_ids
        (first / "generation_config.json").write_text(json.dumps({"eos_token_id": drawn[1]}))
        kill(server, 0)
        assert read(server, body).choices == expected
        update(server, later)
        shutil.rmtree(first)
        kill(server, 0)
        assert read(server, body).choices == expected
        assert server.log.count("Loading the weights.") == 3
        assert variables["HF_TOKEN"] not in server.log


@pytest.mark.slow
def test_overrides_hold_for_an_update_and_for_a_restart_after_it(standing_ray, tmp_path):
    later, edited = (checkpoint(DENSE, tmp_path / name, later_tensors(DENSE)) for name in "ab")
    edit_config(edited, rms_norm_eps=0.01)
    with start(DENSE, Layout(), standing_ray, "--hf-overrides.rms_norm_eps", "0.01") as server:
        assert update(server.ready(), later) != one_rank(later)[0].fingerprint
        kill(server, 0)
        assert_serves(server, edited, ranks=[0])


SCRIPT = """
import json, os, signal, sys
from samebits import RequestError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.versions import later_tensors, state, tiny_llm

family = sys.argv[1]
with tiny_llm(tiny_checkpoint(family), tensor_parallel_size=2, enable_expert_parallel=True) as llm:
    state(llm)
    llm.update_weights(later_tensors(family, 2))
    llm.update_weights(iter(later_tensors(family, 1).items()))
    llm.update_weights({"model.norm.weight": later_tensors(family, 2)["model.norm.weight"]})
    try:
        llm.update_weights({"model.norm.weight": later_tensors(family, 3)["model.norm.weight"][1:]})
    except RequestError as error:
        refusal = str(error)
    updated, deltas = state(llm), os.listdir(scratch := llm._host._deltas._scratch.name)
    llm.reset_prefix_cache()
    os.kill(llm._host._router.describe()["replicas"][0]["workers"][1]["pid"], signal.SIGKILL)
    print(json.dumps([updated, state(llm), refusal, len(deltas), scratch]))
"""


@pytest.mark.slow
def test_an_llm_of_several_ranks_takes_named_tensors_and_keeps_them_over_a_restart(standing_ray, tmp_path):
    command, environment = [sys.executable, "-c", SCRIPT, EXPERTS], os.environ | standing_ray.environment
    done = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    [line] = [line for line in done.stdout.splitlines() if line.startswith(b"[[")]  # Ray reports the death
    updated, restarted, refusal, deltas, scratch = json.loads(line)
    tensors = later_tensors(EXPERTS, 1) | {
        "model.norm.weight": later_tensors(EXPERTS, 2)["model.norm.weight"]
    }
    expected = json.loads(json.dumps(fresh_state(checkpoint(EXPERTS, tmp_path, tensors))))
    assert updated == restarted == expected
    assert "model.norm.weight in the update has the shape" in refusal
    assert deltas == 2
    assert not Path(scratch).exists()

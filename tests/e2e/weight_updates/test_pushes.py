"""Weights that a trainer pushes to a real cluster. A socket stands in for NCCL, but in the GPU's test."""

import base64
import importlib.util
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import torch

from samebits.deploy.bench.push import LOOPBACK, OWN_HOST
from tests.support.checkpoints import read_tensors, tiny_checkpoint
from tests.support.clients import OFFLINE
from tests.support.engine import DENSE, LATENT
from tests.support.layouts import PROMPTS, Layout, ask, one_rank, serve
from tests.support.pushing import WITHOUT_NCCL, Trainer, announce
from tests.support.ray_cluster import free_port
from tests.support.server import PATIENCE, REPOSITORY, wait_for
from tests.support.versions import checkpoint, later_tensors

pytest.importorskip("ray")

NORM, LAST = "model.norm.weight", "model.layers.1.self_attn.o_proj.weight"


@contextmanager
def start(family, scratch, *flags):
    environment = WITHOUT_NCCL | {"TMPDIR": str(scratch)}
    flags = ["--enable-weight-updates", "--device", "cpu", *flags]
    with serve(tiny_checkpoint(family), *flags, environment=environment) as server:
        server.folders = lambda: list(scratch.glob("samebits-pushes-*/*"))
        yield server.ready()
    assert not list(scratch.glob("samebits-pushes-*"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start(DENSE, tmp_path_factory.mktemp("t"), "--max-logprobs", "100") as started:
        yield started


def post(server, route, body=None, status=200, meanwhile=lambda: None):
    """Returns the fingerprint, or the error's message."""
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(server.http.post, route, json=body)
        meanwhile()
        response = call.result()
    assert response.status_code == status, response.text
    return response.json()["system_fingerprint"] if status == 200 else response.json()["error"]["message"]


@contextmanager
def connected(server, chunk_bytes=50_000):
    with closing(
        Trainer(server.http.get("/get_world_size").json()["world_size"] + 1, chunk_bytes)
    ) as trainer:
        post(server, "/init_weight_transfer_engine", {"init_info": trainer.init_info}, meanwhile=trainer.meet)
        yield trainer


def send(server, trainer, tensors, status=200, announced=True):
    body = {"update_info": announce(tensors) if announced else {}}
    return post(server, "/update_weights", body, status, lambda: trainer.send(tensors.values()))


def push(server, trainer, tensors, status=200):
    post(server, "/start_weight_update", {"is_checkpoint_format": True})
    send(server, trainer, tensors)
    return post(server, "/finish_weight_update", {}, status)


def state(server):
    return ask(server, PROMPTS)[1:]


def fresh(family, folder, tensors):
    info, answers = one_rank(checkpoint(family, folder, tensors))
    return info.fingerprint, answers


def test_a_push_is_all_or_nothing(server, tmp_path):
    first, second = later_tensors(DENSE, 1), later_tensors(DENSE, 2)
    before = state(server)
    with connected(server) as trainer:
        post(server, "/start_weight_update")
        send(server, trainer, {name: x.float() for name, x in first.items() if name != NORM})
        send(server, trainer, {NORM: first[NORM]})
        assert state(server) == before
        fingerprint = post(server, "/finish_weight_update")
        assert (served := state(server)) == fresh(DENSE, tmp_path / "1", first)
        assert served[0] == fingerprint and served[1] != before[1]

        for message, tensors in {
            f"{LAST} holds a NaN": second | {LAST: second[LAST] * torch.nan},
            f"{NORM} in the update has the shape": second | {NORM: second[NORM][1:]},
            "is stored as I64": second | {NORM: second[NORM].long()},
            "does not use: other": second | {"other": second[NORM]},
            f"lacks the tensor {LAST}": {name: x for name, x in second.items() if name != LAST},
        }.items():
            assert message in push(server, trainer, tensors, 400)
        post(server, "/start_weight_update")
        assert "No tensor was sent" in post(server, "/finish_weight_update", status=400)
        post(server, "/start_weight_update")
        send(server, trainer, second)
        assert "sent twice" in send(server, trainer, second, 400)
        assert "sent twice" in post(server, "/finish_weight_update", status=400)
        assert state(server) == served

        post(server, "/start_weight_update")
        send(server, trainer, first)
        post(server, "/start_weight_update")  # as a trainer that starts over
        send(server, trainer, second, announced=False)
        post(server, "/finish_weight_update")
        assert (served := state(server)) == fresh(DENSE, tmp_path / "2", second)

        post(server, "/start_weight_update")
        body = {"update_info": announce(first)}
        cut_off = lambda: (trainer.send(first.values(), stop_after=2), trainer.close())  # noqa: E731
        assert "left the trainer's group" in post(server, "/update_weights", body, 400, cut_off)
    assert "The old weights stay" in post(server, "/finish_weight_update", status=400)
    assert "/init_weight_transfer_engine first" in post(server, "/start_weight_update", status=400)
    assert state(server) == served
    wait_for(lambda: len(server.folders()) == 1, "all but the latest push to be removed")


def test_bad_bodies(server):
    store = {"master_address": "127.0.0.1", "master_port": free_port(), "rank_offset": 1, "world_size": 2}
    one = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]]}
    for route, body, message in (
        ("/init_weight_transfer_engine", {"init_info": store | {"world_size": 9}}, "/get_world_size"),
        ("/init_weight_transfer_engine", {"init_info": store | {"master_port": None}}, "Give either"),
        ("/init_weight_transfer_engine", {"init_info": store | {"packed_buffer_size_bytes": 8}}, "16"),
        ("/start_weight_update", {"is_checkpoint_format": False}, "is_checkpoint_format"),
        ("/update_weights", {"update_info": one | {"shapes": []}}, "equally long"),
        ("/update_weights", {"update_info": one | {"dtype_names": ["load"]}}, "No weight can be 'load'"),
        (
            "/update_weights",
            {"update_info": one | {"packed": True}},
            "`packed` is not implemented",
        ),
        ("/update_weights", {"update_info": one, "weight_dir": "a"}, "either"),
        ("/finish_weight_update", {}, "No weight update is open"),
    ):
        assert message in post(server, route, body, 400)


@pytest.mark.slow
def test_a_restart_finds_the_pushed_weights_and_the_group_outlasts_it(server, tmp_path):
    first, second = later_tensors(DENSE, 3), later_tensors(DENSE, 4)
    with closing(Trainer()) as trainer:
        given = {"nccl_unique_id_b64": base64.b64encode(trainer.unique_id).decode()}
        body = {"init_info": given | {"rank_offset": 1, "world_size": 2}}
        post(server, "/init_weight_transfer_engine", body, meanwhile=trainer.accept)
        push(server, trainer, first)
        os.kill(server.workers()[0]["pid"], signal.SIGKILL)
        wait_for(lambda: server.replicas()[0]["state"] != "ready", "the loss to be seen")
        assert "no replica is up" in push(server, trainer, second, 503)
        assert state(server) == fresh(DENSE, tmp_path / "1", first)
        post(server, "/finish_weight_update")  # as TRL does after a 503
    assert state(server) == fresh(DENSE, tmp_path / "2", second)
    post(server, "/update_weights", {"weight_dir": str(tmp_path / "1")})
    wait_for(lambda: not server.folders(), "the pushes to be removed")


@pytest.mark.slow
def test_the_server_leaves_a_group_whose_broadcasts_it_does_not_take(server):
    for opened, info in ((False, {}), (True, {"src": 1}), (True, {"names": 1})):
        with connected(server):
            if opened:
                post(server, "/start_weight_update")
            post(server, "/update_weights", {"update_info": info}, 400)
            assert "in no trainer's group" in post(server, "/start_weight_update", status=400)


@pytest.mark.slow
def test_a_finish_cuts_off_a_push_that_has_stalled(server):
    before, tensors = state(server), later_tensors(DENSE, 5)
    with connected(server) as trainer:
        post(server, "/start_weight_update")
        earlier = set(server.folders())

        def stall():
            trainer.send(tensors.values(), stop_after=1)
            wait_for(lambda: set(server.folders()) - earlier, "the push to begin")
            assert state(server) == before
            assert "cut off" in post(server, "/finish_weight_update", status=400)

        assert "cut off" in post(server, "/update_weights", {"update_info": announce(tensors)}, 400, stall)
    assert state(server) == before


@pytest.mark.slow
def test_experts_on_two_ranks_keep_their_router_biases_and_a_silent_trainer_is_left(
    tmp_path, tmp_path_factory
):
    tensors = {name: x for name, x in later_tensors(LATENT).items() if "correction_bias" not in name}
    assert len(tensors) < len(read_tensors(tiny_checkpoint(LATENT)))
    flags = [*Layout(2, 1, "linear").flags, "--weight-push-timeout", "15"]
    with start(LATENT, tmp_path_factory.mktemp("t"), *flags) as server, connected(server) as trainer:
        push(server, trainer, tensors)
        post(server, "/start_weight_update")
        assert "--weight-push-timeout" in post(
            server, "/update_weights", {"update_info": announce(tensors)}, 400
        )
        assert state(server) == fresh(LATENT, tmp_path, tensors)


@pytest.mark.slow
def test_trls_own_client_pushes_generates_and_scores(server, tmp_path, monkeypatch):
    """Without vLLM, whose sender is the stand-in's here."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    module = pytest.importorskip("trl.generation.vllm_client")
    from transformers import AutoModelForCausalLM

    expected = fresh(DENSE, tmp_path, later_tensors(DENSE, 6))
    for name, value in {
        "is_vllm_available": lambda: True,
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "packed_nccl_broadcast_producer": lambda iterator, group, **_: group.send(x for _, x in iterator),
    }.items():
        monkeypatch.setattr(module, name, value, raising=False)
    client = module.VLLMClient(server.url)
    assert client.get_server_info()["model_config"]["logprobs_mode"] == "raw_logprobs"
    assert client.get_world_size() == 1
    with connected(server, 2**30) as client.communicator:
        client.update_model_params(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    client.reset_prefix_cache()
    assert state(server) == expected

    asked = {"n": 2, "logprobs": 2, "max_tokens": 5, "generation_kwargs": {"seed": 1, "ignore_eos": True}}
    answers = client.generate(PROMPTS[:2], **asked)
    for with_ids in (True, False):  # as with vLLM from 0.32, and before
        monkeypatch.setattr(module, "_HAS_GENERATE_LOGPROBS", with_ids)
        assert client.generate(PROMPTS[:2], features=[None, None], **asked) == answers
    scores = client.get_sequence_logprobs([PROMPTS[1] + answers["completion_ids"][2]], [len(PROMPTS[1])])
    assert {len(row) for row in scores["logprobs"][0]} == {100}
    assert [row[:2] for row in scores["logprobs"][0]] == [row[:2] for row in answers["logprobs"][2]]


TRL_ON_A_GPU = """
import faulthandler, json, sys, torch
from transformers import AutoModelForCausalLM
from trl.generation.vllm_client import VLLMClient

faulthandler.dump_traceback_later(120, exit=True)
url, port, prompt, *folders = sys.argv[1:]
torch.cuda.set_stream(torch.cuda.Stream())  # vLLM does this itself only where it loads its own kernels
client = VLLMClient(url, group_port=int(port))
client.init_communicator(0)
for folder in folders:
    client.update_model_params(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda())
answers = client.generate([json.loads(prompt)], temperature=0, max_tokens=6)
client.close_communicator()
print(json.dumps(answers["completion_ids"][0]))
"""


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="TRL's client needs vLLM")
def test_trls_own_client_pushes_over_nccl(tmp_path):
    folders = [checkpoint(DENSE, tmp_path / str(n), later_tensors(DENSE, n)) for n in (1, 2)]
    flags = ["--enable-weight-updates", "--device", "cuda", "--weight-push-timeout", "60"]
    with serve(tiny_checkpoint(DENSE), *flags, environment=LOOPBACK) as server:
        before = state(server.ready())
        arguments = [server.url, str(free_port()), json.dumps(PROMPTS[3]), *folders]
        # TRL waits in NCCL for ever if the server refuses, so the trainer ends itself and shows where it was.
        done = subprocess.run(
            [sys.executable, "-c", TRL_ON_A_GPU, *arguments],
            cwd=REPOSITORY,
            env=os.environ | OFFLINE | LOOPBACK | OWN_HOST | {"NCCL_DEBUG": "WARN"},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr + server.log
        info, answers = one_rank(folders[1])
        assert state(server) == (info.fingerprint, answers) != before
        [(greedy, *_)] = ask(server, PROMPTS[3], temperature=0, ignore_eos=False)[2]
        assert json.dumps(greedy) in done.stdout.splitlines()

"""Real TRL against a real server."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

import samebits
from samebits import SamebitsError, StartupError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.grpo import GAP, grpo, logged
from tests.support.server import ENVIRONMENT, PATIENCE, REPOSITORY, Server

pytest.importorskip("ray")
pytest.importorskip("trl")
pytestmark = pytest.mark.slow

FLAGS = ("--enable-weight-updates", "--skip-tokenizer-init", "--max-model-len", "64")


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def on_two_ranks(family, url, folder, modes):
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared |= {"MASTER_ADDR": "127.0.0.1"}  # accelerate asks for one, though the ranks meet in a file
    with ExitStack() as stack:
        ranks = []
        for rank in "01":
            command = [sys.executable, "-m", "tests.support.sharded_grpo", rank, family, url, folder, *modes]
            environment = os.environ | ENVIRONMENT | shared | {"RANK": rank, "LOCAL_RANK": rank}
            ranks.append(stack.enter_context(subprocess.Popen(command, cwd=REPOSITORY, env=environment)))
            stack.callback(ranks[-1].kill)
        assert [process.wait(PATIENCE) for process in ranks] == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize(
    ("family", "modes"),
    [
        ("qwen2", ["ddp", "fsdp", "fsdp-bf16-ends", "fsdp-bf16-lora"]),
        ("deepseek_v3", ["ddp", "fsdp", "fsdp-bf16-ends", "ddp-lora"]),
        ("qwen3_5_text", ["ddp", "fsdp", "fsdp-bf16-ends", "fsdp-bf16-lora"]),
    ],
    ids=["dense", "experts", "recurrent"],
)
def test_two_ranks_have_no_gap_against_a_server_of_two(family, modes, tmp_path):
    # The trainer must set aside sampling defaults such as these.
    flags = ("--logprobs-mode", "processed_logprobs", "--override-generation-config", '{"top_k": 3}')
    with Server(tiny_checkpoint(family), "-tp", "2", *FLAGS, *flags) as server:
        first, second = on_two_ranks(family, server.ready().url, tmp_path, modes)
    assert first == second
    for mode in modes:
        assert first[mode]["gaps"] == [0, 0]
        assert first[mode]["changed"]
        if "lora" not in mode:  # the first step's answers are the same, and so are its averaged gradients
            assert first[mode]["first_norm"] == pytest.approx(first["ddp"]["first_norm"], rel=0.01)
        assert first[mode]["sharded"] == ("fsdp" in mode)
        assert (first[mode]["wrapper"] == "DistributedDataParallel") == ("ddp" in mode)
        assert len(list((tmp_path / mode / "_served").iterdir())) == 1


def test_a_server_of_raw_logprobs_does_at_temperature_1_and_each_fault_is_named(tmp_path):
    def trainer(family="qwen3", temperature=1.0, key="secret"):
        given = {"server_url": f"{server.url}/v1", "api_key": key}
        return grpo(samebits.ExactGRPOTrainer, family, tmp_path, {"temperature": temperature}, **given)

    with Server(tiny_checkpoint("qwen3"), *FLAGS, "--api-key", "secret") as server:
        server.ready()
        with pytest.raises(StartupError, match="--logprobs-mode processed_logprobs"):
            trainer(temperature=0.7)
        with pytest.raises(SamebitsError, match="gave 401"):
            trainer(key="wrong")
        with pytest.raises(SamebitsError, match="is of another model"):
            trainer("llama").train()
        ours = trainer()
        ours.train()
        assert logged(ours, GAP) == [0, 0]

        first = {"weight_dir": str(tiny_checkpoint("qwen3"))}
        server.http.post("/update_weights", json=first, headers={"Authorization": "Bearer secret"})
        with pytest.raises(SamebitsError, match="other weights than the trainer sent"):
            ours.sampler.sample([[5]], [0], {"max_tokens": 1})

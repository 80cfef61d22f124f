"""Adapters on a real server, whose experts are spread over two ranks."""

import shutil

import psutil
import pytest

from samebits import make_exact, served_weights
from tests.support.adapters import saved_adapter
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import LATENT
from tests.support.receipt_files import replay
from tests.support.server import Server, wait_for
from tests.support.versions import tiny_llm

pytest.importorskip("ray")
pytest.importorskip("peft")
pytestmark = pytest.mark.slow

FLAGS = ("--enable-weight-updates", "--skip-tokenizer-init", "--max-model-len", "64")
ASKED = {"prompt": [5, 6, 7], "max_tokens": 6, "seed": 1, "logprobs": 1, "return_receipt": True}


def test_an_adapter_is_served_replaced_found_after_a_kill_and_unloaded(tmp_path):
    base, first, second = tiny_checkpoint(LATENT), tmp_path / "first", tmp_path / "second"
    with tiny_llm(base) as llm:
        fingerprints = {"base": llm.info.fingerprint}
        for folder, rank in ((first, 4), (second, 3)):
            model = make_exact(saved_adapter(LATENT, folder, r=rank))
            fingerprints[folder.name] = llm.update_weights(served_weights(model))
    assert len(set(fingerprints.values())) == 3

    def serves(name):
        [card] = http.get("/v1/models").json()["data"]
        reply = server.complete(model=name, **ASKED)
        assert (card["id"], reply["model"], reply["system_fingerprint"]) == (name, name, fingerprints[name])
        for other in fingerprints.keys() - {name}:
            assert http.post("/v1/completions", json=ASKED | {"model": other}).status_code == 404
        return reply

    def load(name, folder):
        return http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(folder)})

    lora = ("--enable-lora", "--lora-modules", f"first={first}", "--max-lora-rank", "64")
    layout = ("-tp", "2", "--enable-expert-parallel", "--served-model-name", "base")
    with Server(base, *lora, *layout, *FLAGS) as server:
        http = server.ready().http
        assert replay(first, [serves("first")]).status == 0
        assert http.get("/server_info").json()["lora_adapter"] == {"name": "first", "path": str(first)}
        # So that TRL's asynchronous trainer does not load several adapters at once.
        assert http.get("/server_info").json()["vllm_config"]["lora_config"] is None
        assert "unload_lora_adapter" in http.post("/update_weights", json={"weight_dir": str(base)}).text
        assert [load(*bad).status_code for bad in [("base", second), ("second", base)]] == [400, 400]
        serves("first")

        assert load("second", second).status_code == 200
        shutil.rmtree(first)
        before = serves("second")
        psutil.Process(server.workers()[0]["pid"]).kill()
        wait_for(lambda: "Restarted" in server.log, "the restart")
        assert serves("second")["choices"] == before["choices"]
        assert replay(base, [before], "--lora-modules", f"any={second}").status == 0
        assert replay(base, [before]).status == 2

        assert http.post("/v1/unload_lora_adapter", json={"lora_name": "first"}).status_code == 404
        assert http.post("/v1/unload_lora_adapter", json={"lora_name": "second"}).status_code == 200
        serves("base")
        assert http.get("/server_info").json()["lora_adapter"] is None
        updated = http.post("/update_weights", json={"weight_dir": str(second)})
        assert updated.json()["system_fingerprint"] == fingerprints["second"]

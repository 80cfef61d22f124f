"""The clients of TRL and prime-rl, unchanged, against a live server. `programs` has what calls them."""

import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from torch.distributed import TCPStore

from samebits import SamplingParams
from samebits.workers.pushes.handshake import fetch_unique_id
from samebits.workers.pushes.protocol import CHUNK_BYTES, broadcasts
from tests.support.adapters import saved_adapter
from tests.support.answers import choice_bits, fp32_bits, output_bits
from tests.support.clients import CLIENTS, MARKS, chat_checkpoints, result_of
from tests.support.engine import DENSE
from tests.support.layouts import PROMPTS
from tests.support.ray_cluster import free_port
from tests.support.server import PATIENCE, Server
from tests.support.versions import tiny_llm

pytestmark = MARKS

PROGRAMS = Path(__file__).with_name("programs")
PRIME_RL = os.environ.get("SAMEBITS_PRIME_RL")
FLAGS = ("--enable-weight-updates", "--device", "cpu", "--max-model-len", "256", "--max-logprobs", "100")


def bits(values):
    return list(map(fp32_bits, values))


def trl_bits(answers):
    """As `choice_bits`. TRL sorts a position's tokens, and the drawn one is among them."""
    columns = (answers[name] for name in ("completion_ids", "logprob_token_ids", "logprobs"))
    return [
        (
            drawn,
            bits(row[ids.index(own)] for own, ids, row in zip(drawn, candidates, rows, strict=True)),
            [sorted(bits(row)) for row in rows],
        )
        for drawn, candidates, rows in zip(*columns, strict=True)
    ]


def test_trl_generates_and_scores_the_bits_of_the_plain_api(tmp_path):
    first, second = chat_checkpoints(tmp_path)
    asked = {"n": 2, "temperature": 0.8, "max_tokens": 5, "logprobs": 2}
    more = {"seed": 1, "ignore_eos": True}
    given = {"prompts": PROMPTS[2:5], "text": "Hello", "asked": asked | {"generation_kwargs": more}}

    def plain(prompt, **changes):
        ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
        return list(
            map(choice_bits, server.complete(prompt=prompt, **asked, **more, **ids, **changes)["choices"])
        )

    with Server(first, *FLAGS) as server:
        given |= {"url": server.ready().url, "second": second}
        result = result_of(tmp_path, PROGRAMS / "with_trl.py", given)
        for name, folder in (("second", second), ("first", first)):
            server.http.post("/update_weights", json={"weight_dir": str(folder)}).raise_for_status()
            calls, expected = result[name], plain(given["prompts"])
            assert trl_bits(calls["ids"]) == trl_bits(calls["tokens_route"]) == expected
            assert trl_bits(calls["text"]) == plain("Hello")
            assert trl_bits(calls["regex"]) == plain("Hello", structured_outputs={"regex": "[0-9]{9}"})
            assert trl_bits(calls["chat"]) == plain(
                "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
            )
            scores = calls["scores"]
            assert [bits(own for [own] in rows) for rows in scores["actual_logprobs"]] == [
                own for _, own, _ in expected
            ]
            assert [[row[:2] for row in rows] for rows in scores["logprobs"]] == [
                [row[:2] for row in rows] for rows in calls["ids"]["logprobs"]
            ]
    assert trl_bits(result["first"]["ids"]) != trl_bits(result["second"]["ids"])
    assert (result["world_size"], result["config"]["model_config"]["max_logprobs"]) == (1, 100)


def test_vllms_sender_shares_its_id_and_cuts_its_stream_as_the_server_expects(tmp_path):
    draw, port, unique_id = random.Random(0), free_port(), list(range(128, 256))
    streams = [([draw.randrange(100) for _ in range(9)], draw.randrange(16, 200)) for _ in range(300)]
    streams.append(([2**30 + 2**27, 2**13, 0, 2**30 - 2**27 - 2**13, 2], 2**30))
    with ThreadPoolExecutor(1) as pool:
        given = {"port": port, "id": unique_id, "streams": streams}
        sender = pool.submit(result_of, tmp_path, PROGRAMS / "with_vllm.py", given)
        fetched = fetch_unique_id("127.0.0.1", port, 2, PATIENCE)
        TCPStore("127.0.0.1", port, timeout=timedelta(seconds=PATIENCE)).set("read", "")
    assert list(fetched) == unique_id
    assert sender.result()["default"] == CHUNK_BYTES
    assert sender.result()["cuts"] == [
        [[pieces[-1].offset + pieces[-1].length, list(map(list, pieces))] for pieces in broadcasts(*stream)]
        for stream in streams
    ]


def as_prime_rl_saves(source, folder):
    """Its trainer writes no config.json, and leaves PEFT's prefix out of an adapter's names."""
    folder.mkdir()
    for path in source.glob("*.safetensors"):
        tensors = {name.removeprefix("base_model.model."): x for name, x in load_file(path).items()}
        save_file(tensors, folder / path.name)
    for path in source.glob("adapter_config.json"):
        shutil.copy(path, folder)
    (folder / "STABLE").touch()
    return folder


@pytest.mark.skipif(
    not PRIME_RL, reason="prime-rl is not on PyPI, and SAMEBITS_PRIME_RL names no clone of it"
)
def test_prime_rl_samples_scores_and_updates_with_the_bits_of_a_fresh_start(tmp_path):
    first, second = chat_checkpoints(tmp_path)
    folders = {"first": first, "second": second, "adapter": tmp_path / "adapter"}
    saved_adapter(DENSE, folders["adapter"])
    sent = {
        name: as_prime_rl_saves(folders[name], tmp_path / f"sent-{name}") for name in ("second", "adapter")
    }
    paths = [
        Path(CLIENTS, "prime-rl"),
        Path(PRIME_RL, "src"),
        Path(PRIME_RL, "packages/prime-rl-configs/src"),
    ]
    with Server(first, *FLAGS) as server:
        result = result_of(
            tmp_path,
            PROGRAMS / "with_prime_rl.py",
            sent | {"first": first, "url": server.ready().url},
            PYTHONPATH=os.pathsep.join(str(path.absolute()) for path in paths),
        )

    params = SamplingParams(temperature=0.8, seed=1, max_tokens=6, logprobs=0, stop_token_ids=[256, 258])
    with tiny_llm(first) as llm:
        for name, folder in folders.items():
            assert result[name]["fingerprint"] == llm.update_weights(folder)
            opening, sequel = result[name]["turns"]
            said = opening["prompt_ids"] + opening["completion_ids"]
            assert sequel["prompt_ids"][: len(said)] == said
            for turn in (opening, sequel):
                [answer] = llm.generate([{"prompt_token_ids": turn["prompt_ids"]}], params, use_tqdm=False)
                ids, own, _ = output_bits(answer.outputs[0])
                assert (turn["completion_ids"], bits(turn["completion_logprobs"])) == (list(ids), own)
                assert bits(turn["scores"][len(turn["prompt_ids"]) :]) == own
    assert len({version["fingerprint"] for version in result.values()}) == 3
    assert len({tuple(version["turns"][0]["scores"]) for version in result.values()}) == 3

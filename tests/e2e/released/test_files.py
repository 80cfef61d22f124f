"""Files that the release wrote, and that users still hold."""

import json
import os
import pickle
import subprocess
import sys
from base64 import b64decode
from dataclasses import asdict
from pathlib import Path

import pytest

from samebits import (
    CompletionOutput,
    Logprob,
    RequestError,
    RequestOutput,
    SamplingParams,
    StructuredOutputsParams,
)
from tests.support.checkpoints import SMOLLM2, tiny_checkpoint
from tests.support.server import ENVIRONMENT, PATIENCE, REPOSITORY

DATA = Path(__file__).with_name("data")
PICKLES = json.loads((DATA / "pickles.json").read_text())


def run_batch(model, output):
    files = ["-i", DATA / "batch_input.jsonl", "-o", output]
    flags = ["--load-format", "dummy", "--device", "cpu", "--served-model-name", "tiny", "--return-receipts"]
    subprocess.run(
        [sys.executable, "-m", "samebits", "run-batch", model, *files, *flags],
        cwd=REPOSITORY,
        env=os.environ | ENVIRONMENT | {"RAY_ADDRESS": ""},
        timeout=PATIENCE,
        check=True,
    )


def released_part(now, then):
    """`now`, without the keys that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: released_part(now[key], value) for key, value in then.items()}
    if isinstance(now, list) and isinstance(then, list):
        return [released_part(*pair) for pair in zip(now, then, strict=True)]
    return now


def answer(line):
    """What does not differ from run to run."""
    record = json.loads(line)
    return {key: record[key] for key in ("samebits", "custom_id", "error")} | {
        "choices": record["response"]["body"]["choices"]
    }


def test_receipts_still_replay(main, capsys):
    model, receipts = tiny_checkpoint("llama"), DATA / "receipts.jsonl"
    assert main(["replay", str(model), str(receipts), "--device", "cpu"]) == 0
    assert "3 matched, 0 differed, 0 unchecked." in capsys.readouterr().out


def test_a_torn_batch_resumes_to_the_same_answers(text_model, tmp_path):
    output, torn = tmp_path / "output.jsonl", (DATA / "batch_torn.txt").read_bytes()
    *stored, fragment = torn.split(b"\n")
    assert len(stored) == 2 and fragment
    output.write_bytes(torn)
    run_batch(text_model(SMOLLM2), output)
    lines = output.read_bytes().splitlines()
    assert set(stored) < set(lines)
    then = [answer(line) for line in (DATA / "batch_whole.jsonl").read_bytes().splitlines()]
    assert json.dumps(released_part([answer(line) for line in lines], then)) == json.dumps(then)


def unpickled(name):
    return pickle.loads(b64decode(PICKLES[name]["base64"]))


@pytest.mark.parametrize("name", ["RequestOutput", "SamplingParams"])
def test_a_pickle_loads_with_its_values(name):
    now, then = json.loads(json.dumps(asdict(unpickled(name)))), PICKLES[name]["fields"]
    assert json.dumps(released_part(now, then)) == json.dumps(then)


def test_pickles_load_as_the_public_classes():
    result, params, error = map(unpickled, ["RequestOutput", "SamplingParams", "RequestError"])
    [output] = result.outputs
    assert (type(result), type(output)) == (RequestOutput, CompletionOutput)
    assert type(output.logprobs[0][output.token_ids[0]]) is Logprob
    assert (type(params), type(params.structured_outputs)) == (SamplingParams, StructuredOutputsParams)
    assert (type(error), str(error), error.param) == (RequestError, PICKLES["RequestError"]["message"], "n")

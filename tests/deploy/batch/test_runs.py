"""`run-batch` with real processes and a real model."""

import json
import signal
import subprocess
from contextlib import contextmanager

import pytest

from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import SMOLLM2, tiny_checkpoint
from tests.support.documented import client_environment, documented, run
from tests.support.server import PATIENCE, REPOSITORY, wait_for

LINES = 120
BAD_LINE = 50


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def outcomes(path):
    return [
        (each["custom_id"], each["error"] or each["response"]["body"]["choices"]) for each in records(path)
    ]


def check_example(path):
    (_, [capital]), (_, [greeting]), (_, [score]) = outcomes(path)
    assert "Paris" in capital["text"] and greeting["message"]["content"]
    assert len(score["logprobs"]["token_logprobs"]) == 10


@pytest.mark.slow
def test_the_documented_ray_job(standing_ray, tmp_path):
    locate(SMOLLM2, weights=True)
    command = documented("guide/deployment.md", "run-batch", {"/mnt/results/answers.jsonl": tmp_path / "out"})
    status, log = run(command, standing_ray)
    assert status == 0 and "3/3" in log, log
    check_example(tmp_path / "out")


@pytest.mark.slow
def test_the_documented_command_on_an_embedded_ray(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    locate(SMOLLM2, weights=True)
    status, log = run(documented("guide/batch.md", "run-batch", {"answers.jsonl": tmp_path / "out"}))
    assert status == 0, log
    check_example(tmp_path / "out")


@pytest.mark.slow
def test_the_documented_batch_with_receipts_replays(tmp_path, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    locate(SMOLLM2, weights=True)
    place = {"answers.jsonl": tmp_path / "out"}
    for words in ("run-batch", "Instruct answers.jsonl"):
        status, log = run(documented("guide/receipts.md", words, place))
        assert status == 0, log
    assert "3 matched" in log
    check_example(tmp_path / "out")


@pytest.fixture
def command(tmp_path):
    """Unseeded requests of many lengths, and one that the server refuses."""
    with (tmp_path / "in").open("w") as file:
        for line in range(1, LINES + 1):
            body = {"prompt": [line if line != BAD_LINE else -1, 7], "max_tokens": 1 + line % 23}
            body |= {"logprobs": 1, "ignore_eos": True}
            print(json.dumps({"custom_id": f"r{line}", "url": "/v1/completions", "body": body}), file=file)

    def command(output, *flags):
        places = {"deploy/batch/example.jsonl": tmp_path / "in", "answers.jsonl": output}
        places[SMOLLM2] = tiny_checkpoint("llama")
        return [*documented("guide/batch.md", "run-batch", places), "--skip-tokenizer-init", *flags]

    return command


@contextmanager
def under_way(command, output, ray):
    slowly = command(output, "--max-num-seqs", "2")
    with subprocess.Popen(slowly, cwd=REPOSITORY, env=client_environment(ray)) as process:

        def begun():
            assert process.poll() is None
            return output.exists() and output.read_bytes().count(b"\n") >= 5

        try:
            wait_for(begun, "the first answers")
            yield process
        finally:
            process.kill()


def test_a_killed_run_resumes_to_the_same_answers(command, standing_ray, tmp_path):
    output, undisturbed = tmp_path / "out", tmp_path / "undisturbed"
    with under_way(command, output, standing_ray) as process:
        process.kill()
    *kept, torn = output.read_bytes().splitlines(keepends=True)
    assert len(kept) < LINES - 2
    output.write_bytes(b"".join(kept) + torn[: len(torn) // 2])

    for path in (output, undisturbed):
        status, log = run(command(path), standing_ray)
        assert status == 1 and f"line {BAD_LINE}: " in log, log
    assert outcomes(output) == outcomes(undisturbed)
    assert [each["custom_id"] for each in records(output)] == [f"r{line + 1}" for line in range(LINES)]
    assert [each["error"]["line"] for each in records(output) if each["error"]] == [BAD_LINE]
    assert set(kept) <= set(output.read_bytes().splitlines(keepends=True))  # with their ids, so not made anew


@pytest.mark.slow
def test_sigterm_stops_it_and_other_weights_cannot_finish_it(command, standing_ray, tmp_path):
    output = tmp_path / "out"
    with under_way(command, output, standing_ray) as process:
        process.send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 130
    before = output.read_bytes()
    status, log = run(command(output, "--load-format", "dummy"), standing_ray)
    assert status == 1 and "its weights or its arithmetic are not the same" in log, log
    assert output.read_bytes() == before

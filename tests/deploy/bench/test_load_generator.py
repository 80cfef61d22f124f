import json

import pytest

from samebits.deploy.bench.serving import Share, Timing, figures, main
from tests.support.documented import documented, run
from tests.support.mock_server import mock_server


def test_the_documented_command_sends_fresh_prompts(tmp_path):
    with mock_server(vocab=32000) as server:
        places = {"http://127.0.0.1:8000": server.url, "256": 3, "serving.json": tmp_path / "out.json"}
        command = documented("guide/deployment.md", "bench.serving", places)
        status, text = run([*command, "--processes", "2", "--rounds", "2", "--tokens-out", "8"])
    assert status == 0, text
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["tokens_per_second"] * report["seconds"] == pytest.approx(6 * 8)
    prompts = {tuple(body["prompt"]) for body in server.bodies}
    assert len(prompts) == 1 + 6 and {len(prompt) for prompt in prompts} == {512}


def test_figures():
    report = figures([Share([Timing(1, [2, 2, 4])], 1), Share([Timing(0, [4, 5])], 2)])
    assert report == {
        "seconds": 5,
        "tokens_per_second": 1,
        "first_token_ms": {"p50": 1000, "p99": 4000},
        "between_tokens_ms": {"p50": 1000, "p99": 2000},
        "client_load": 0.4,
    }


def test_short_answers_give_no_figure(capsys):
    with mock_server(vocab=32000, faults=["mute"]) as server:
        assert main([server.url]) == 1
    assert "no valid figure" in capsys.readouterr().err

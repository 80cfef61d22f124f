"""Every command and flag. A value is accepted if the command gets as far as the model or the server."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import ENVIRONMENT, PATIENCE, REPOSITORY

DATA = Path(__file__).with_name("data")
FLAGS = json.loads((DATA / "flags.json").read_text())
NO_MODEL = "no-model has no config.json"
# A command's least arguments, its groups of flags, and the status and the words that it then ends with.
COMMANDS = {
    "serve": ("{model} --port 0", ["serve", "front", "fleet", "engine"], 1, NO_MODEL),
    "run-batch": ("{model} -i {input} -o {output}", ["run-batch", "front", "fleet", "engine"], 1, NO_MODEL),
    "replay": ("{model} {receipts}", ["replay", "fleet", "engine"], 2, NO_MODEL),
    "bench": ("{model}", ["bench", "engine"], 1, NO_MODEL),
    "smoke": ("http://{address}", ["smoke"], 1, "does not answer"),
}
MODULES = {
    "samebits": ("serve {model} --port 0", 1, NO_MODEL),
    "samebits.deploy.bench.tune": ("qwen3-1.7b qwen3-8b", 2, "tuning needs a GPU"),
    "samebits.deploy.bench.floor": ("", 0, "qwen3-8b"),
    "samebits.deploy.bench.speculation": ("{model} --text {text} {text} --requests 1 --runs 1", 1, NO_MODEL),
    "samebits.deploy.bench.against_transformers": ("{model} --tokens 2 --runs 1", 1, NO_MODEL),
    "samebits.deploy.bench.cpu_matmul": ("--size 64", 0, "multiply-adds a second"),
    "samebits.deploy.bench.serving": (
        "http://{address} --api-key key --model tiny --timeout 5 --clients 2 --rounds 2 --processes 1 "
        "--tokens-in 4 --tokens-out 4 --vocab-size 100 --json {output}",
        1,
        "error: /v1/models",
    ),
}


@pytest.fixture
def words(no_model, dead_address, tmp_path):
    """Splits a command line, and fills in its places."""
    (tmp_path / "text.md").write_text("A paragraph of plain words is here to be corrected. " * 8)
    places = {
        "{model}": no_model,
        "{address}": dead_address,
        "{input}": DATA / "batch_input.jsonl",
        "{receipts}": DATA / "receipts.jsonl",
        "{output}": tmp_path / "output",
        "{text}": tmp_path / "text.md",
    }

    def split(line):
        for place, value in places.items():
            line = line.replace(place, shlex.quote(str(value)))
        return shlex.split(line)

    return split


def spellings(flag, *values):
    """With hyphens or underscores, and with the value apart or after `=`."""
    for name in dict.fromkeys([flag, flag[:2] + flag[2:].replace("-", "_")]):
        yield [name, *values]
        if len(values) == 1:
            yield [f"{name}={values[0]}"]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_every_released_flag(command, main, words, capsys):
    least, groups, status, ending = COMMANDS[command]
    for sample in (sample for group in groups for sample in FLAGS[group]):
        expected = "needs invariance" if (command, sample) == ("replay", "--no-invariant") else ending
        for given in spellings(*words(sample)):
            assert main([command, *words(least), *given]) == status, given
            assert expected in "".join(capsys.readouterr()), given


@pytest.mark.parametrize("command", COMMANDS)
def test_control_an_unknown_flag_is_refused_first(command, main, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([command, *words(COMMANDS[command][0]), "--never-released"])
    assert "--never-released" in capsys.readouterr().err


@pytest.mark.parametrize("module", MODULES)
def test_a_module_runs_with_its_released_flags(module, words):
    arguments, status, ending = MODULES[module]
    done = subprocess.run(
        [sys.executable, "-m", module, *words(arguments)],
        cwd=REPOSITORY,
        env=os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""},  # or `tune` would rewrite its table
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE,
    )
    assert done.returncode == status and ending in done.stdout, done.stdout


def test_ray_serve_can_build_the_application(no_model):
    from ray import serve

    from samebits.deploy.serve import build_app

    assert isinstance(build_app({"model": str(no_model), "max_model_len": "2048"}), serve.Application)

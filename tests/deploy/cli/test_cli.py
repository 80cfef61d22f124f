import socket
import subprocess
import sys

import pytest

from samebits import StartupError
from samebits.deploy.cli.commands import configure, parse
from samebits.workers.config import EngineConfig
from tests.support.checkpoints import tiny_checkpoint
from tests.support.server import REPOSITORY, Server


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv("VLLM_BATCH_INVARIANT", raising=False)
    monkeypatch.delenv("VLLM_ATTENTION_BACKEND", raising=False)


def configured(*flags, command="serve"):
    return configure(parse([command, "my_model", *flags]))


@pytest.mark.parametrize("command", ["serve", "bench"])
def test_flags_take_underscores(command):
    assert configured(command=command) == EngineConfig(model="my_model")
    flags = ["--max_num_seqs", "3", "--no_enable-prefix_caching", "--attention_backend=CPU_ATTN"]
    assert configured(*flags, command=command) == EngineConfig(
        model="my_model", max_num_seqs=3, enable_prefix_caching=False, attention_backend="CPU_ATTN"
    )


def test_vllms_variables_count_when_no_flag_does(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "0")
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "FLASHINFER")
    assert configured() == EngineConfig(model="my_model", invariant=False, attention_backend="FLASHINFER")
    assert configured("--invariant", "--attention-backend", "CPU_MLA") == EngineConfig(
        model="my_model", attention_backend="CPU_MLA"
    )
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "yes")
    with pytest.raises(StartupError, match="0 or 1"):
        configured()


def refusal(model, *flags):
    """The log is this one line, so Ray's start was never announced."""
    pytest.importorskip("ray")
    with Server(model, *flags) as server:
        assert server.process.wait() == 1
        [line] = server.log.splitlines()
        return line


def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal("any", "--port", str(taken.getsockname()[1]))


def test_a_wrong_model_is_one_line(tmp_path):
    assert "neither a folder nor" in refusal(tmp_path / "absent")


def test_llm_and_the_command_line_import_no_server_library():
    script = """
import sys
import samebits.deploy.cli.commands
from samebits import LLM

LLM(sys.argv[1], skip_tokenizer_init=True, device="cpu").generate({"prompt_token_ids": [1]})
print(sorted({"fastapi", "msgspec", "pydantic", "ray", "uvicorn", "zmq"} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", script, tiny_checkpoint("llama")]
    assert subprocess.check_output(command, cwd=REPOSITORY, text=True) == "[]\n"

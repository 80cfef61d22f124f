"""What 341cdcb released. It wrote the files in data/, so they are never recorded again.

A release may add names, arguments, flags and routes. These tests import only what users were shown.
"""

import json
import logging
import socket
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.support.checkpoints import GRANITE, SMOLLM2

# Fixed, so that an edit by a model's authors cannot look like a change in samebits.
REVISIONS = {
    SMOLLM2: "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    GRANITE: "0da7a48b0276d500ce5922fd2b33944091fc6c09",
}
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49168,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
    "eos_token_id": 2,
}


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """Makes a tiny model without weights, with a real model's tokenizer and chat template."""

    def make(name):
        folder, files = tmp_path_factory.mktemp("model"), ["tokenizer.json", "tokenizer_config.json"]
        source = Path(snapshot_download(name, revision=REVISIONS[name], allow_patterns=files))
        for file in files:
            (folder / file).symlink_to(source / file)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        return folder

    return make


@pytest.fixture
def no_model(tmp_path):
    """An empty folder. Its error comes only after every option has been accepted."""
    folder = tmp_path / "no-model"
    folder.mkdir()
    return folder


@pytest.fixture
def dead_address():
    """A port that is ours, and refuses every connection."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture
def main(monkeypatch):
    """The console script. It takes over the package's logger, which other tests read."""
    from samebits.deploy.cli import main

    logger = logging.getLogger("samebits")
    monkeypatch.setattr(logger, "handlers", list(logger.handlers))
    monkeypatch.setattr(logger, "propagate", logger.propagate)
    level = logger.level
    yield main
    logger.setLevel(level)

"""Programs in the virtual environment that `make test-clients` builds."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tokenizers
import transformers

from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.versions import checkpoint, later_tensors

CLIENTS = os.environ.get("SAMEBITS_CLIENTS")
MARKS = [
    pytest.mark.slow,
    pytest.mark.clients,
    pytest.mark.skipif(not CLIENTS, reason="SAMEBITS_CLIENTS names no virtual environment"),
]
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "WANDB_MODE": "disabled",
    "NO_PROXY": "127.0.0.1",
    "VLLM_HOST_IP": "127.0.0.1",  # or vLLM looks for its address by way of a public one
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_TARGET_DEVICE": "cpu",  # so that vLLM loads none of its kernels, which a client does not use
}

_MARKERS = (
    "<|endoftext|> <|im_start|> <|im_end|> <tool_call> </tool_call> <tool_response> </tool_response> </think>"
)
_TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)


def run(scratch, program, *arguments, **variables):
    command = [Path(CLIENTS).absolute() / "bin" / program, *arguments]
    environment = os.environ | OFFLINE | {"HF_HOME": str(scratch / "hub")} | variables
    done = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr


def result_of(scratch, script, given, **variables):
    """The script takes JSON as its argument, and writes result.json."""
    run(scratch, "python", script, json.dumps(given, default=str), **variables)
    return json.loads((scratch / "result.json").read_text())


def chat_checkpoints(folder):
    """Two versions of a tiny Qwen3, with a tokenizer of single bytes and Qwen's markers."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = tokenizers.Tokenizer(tokenizers.models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    pieces.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pieces.decoder = tokenizers.decoders.ByteLevel()
    pieces.add_special_tokens(_MARKERS.split())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces, chat_template=_TEMPLATE)
    first = shutil.copytree(tiny_checkpoint(DENSE), folder / "first")
    tokenizer.save_pretrained(first)
    return first, checkpoint(DENSE, folder / "second", later_tensors(DENSE))

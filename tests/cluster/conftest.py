import json
import shutil
from contextlib import ExitStack

import pytest
import tokenizers

from samebits.cluster.assistant.formats import CALL_FORMATS, END_THINK, THINK
from samebits.cluster.options.front import FrontOptions
from samebits.cluster.requests.intake import Intake
from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import SMOLLM2
from tests.support.server import Server

TEMPLATE = """\
{% if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{{ opening }}{% endif %}"""
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 49168,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "eos_token_id": 2,
}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny model without weights. Its tokenizer is SmolLM2's, with a token for each family's markers."""
    folder, source = tmp_path_factory.mktemp("model"), locate(SMOLLM2, weights=False)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens([THINK, END_THINK, *CALL_FORMATS["hermes"].markers])
    tokenizer.add_special_tokens(list(CALL_FORMATS["deepseek_v3"].markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture(scope="session")
def intake():
    return Intake(locate(SMOLLM2, weights=False))


@pytest.fixture(scope="session")
def live(folder):
    """A real server. Its random weights know nothing, so any order in an answer is the grammar's doing."""
    parsers = ["--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with Server(folder, "--load-format", "dummy", "--served-model-name", "tiny", *parsers) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def start_scripted(folder):
    from tests.support.scripted_front import ScriptedFront, serving

    def start(**options):
        front = FrontOptions(**{"api_key": None} | options)
        scripted = ScriptedFront(Intake(folder, front), front)
        scripted.http = stack.enter_context(serving(scripted))
        return scripted

    with ExitStack() as stack:
        yield start

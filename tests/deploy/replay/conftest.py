"""A batch that the real front and engine answer, without Ray."""

import asyncio
import shutil
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import pytest

from samebits.cluster.http.direct import answer_body
from samebits.cluster.http.frontend import Frontend
from samebits.cluster.options.combined import from_keywords
from samebits.cluster.requests.loading import read_model
from samebits.cluster.routing.replica import Replica
from samebits.cluster.routing.router import Router
from samebits.cluster.routing.wire import Step
from samebits.deploy.batch.command import settings_of
from samebits.deploy.batch.job import open_job
from samebits.workers.engine import Engine
from samebits.workers.orders import Add
from tests.support.checkpoints import tiny_checkpoint
from tests.support.receipt_files import read, saved, write_byte_tokenizer

MARKERS = "<think>", "</think>", "<tool_call>", "</tool_call>"
END_THINK = 260
TEMPLATE = "{{ messages[0].content }}{% if tools %}<think>\n{% endif %}"
CITY = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}},
    }
]
LETTERS = {"allowed_token_ids": list(range(67, 93)), "max_tokens": 6}
BODIES = {
    "plain": {"prompt": "The capital of France is", "logprobs": 2, "return_token_ids": True, **LETTERS},
    "seeded": {"prompt": "Hello", "seed": 2**62 + 1, "top_p": 0.9, **LETTERS},
    "chat": {
        "messages": [{"role": "user", "content": "Hi"}],
        "logprobs": True,
        "prompt_logprobs": 1,
        **LETTERS,
    },
    "call": {
        "messages": [{"role": "user", "content": "Rain?"}],
        "tools": TOOLS,
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "logit_bias": {"70": 30, str(END_THINK): 26, "2": 40},
        "frequency_penalty": 2,
        "temperature": 0,
    },
    "several": {"prompt": ["é", "b"], "n": 2, "echo": True, "logprobs": 1, "max_tokens": 3},
    "stop": {"prompt": [5, 6], "stop": "d", "logit_bias": {"70": 30}, "include_stop_str_in_output": True},
    "special": {
        "prompt": "x",
        "logit_bias": {"259": 30},
        "skip_special_tokens": False,
        "stop_token_ids": [2],
    },
    "truncated": {
        "prompt": "abcdef",
        "truncate_prompt_tokens": 2,
        "return_tokens_as_token_ids": True,
        "logprobs": 0,
    },
    "scoring": {"prompt": "abc", "max_tokens": 0, "echo": True, "logprobs": 1},
}


class Batch(NamedTuple):
    model: Path
    input: Path
    answers: list


def _answer(options, source, target, added):
    description, intake = read_model(options)
    with closing(Engine(options.engine, description=description)) as engine:
        replica = Replica(0, 0)

        def step():
            replica.absorb(Step(0, engine.step(), engine.stats))
            if replica.load:
                asyncio.get_running_loop().call_soon(step)

        def hear(orders):
            for order in orders:
                engine.add(order.request) if isinstance(order, Add) else engine.abort(order.id)
            asyncio.get_running_loop().call_soon(step)

        async def run():
            replica.open(hear, [], engine.info.cache_blocks)
            router = Router([replica], engine.info, options.fleet, caching=False)
            frontend = Frontend(model="tiny", front=options.front, intake=intake, router=router)
            await job.run(
                lambda url, body: answer_body(frontend, url, body | added), engine.info.fingerprint, 16
            )

        with open_job(source, target, settings_of(options) | added) as job:
            asyncio.run(run())
            job.finish()


@pytest.fixture(scope="session")
def run_batch(tmp_path_factory):
    model = tmp_path_factory.mktemp("model")
    shutil.copytree(tiny_checkpoint("llama"), model, dirs_exist_ok=True)
    write_byte_tokenizer(model, MARKERS)
    (model / "chat_template.jinja").write_text(TEMPLATE)

    def run(names=BODIES, changes=None, receipts=True, **flags):
        """`changes` go into each body."""
        folder = tmp_path_factory.mktemp("batch")
        requests = [
            {
                "custom_id": name,
                "url": "/v1/chat/completions" if "messages" in BODIES[name] else "/v1/completions",
                "body": BODIES[name] | (changes or {}),
            }
            for name in names
        ]
        usual = {
            "device": "cpu",
            "max_model_len": 256,
            "reasoning_parser": "qwen3",
            "tool_call_parser": "hermes",
        }
        source, target = saved(requests, folder / "input.jsonl"), folder / "output.jsonl"
        _answer(
            from_keywords(str(model), **usual | flags),
            source,
            target,
            {"return_receipt": True} if receipts else {},
        )
        return Batch(model, source, read(target))

    return run


@pytest.fixture(scope="session")
def batch(run_batch):
    return run_batch()

"""Reading a stream bit for bit, and harming the worker that holds it."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support.answers import choice_bits
from tests.support.checkpoints import tiny_checkpoint
from tests.support.faults import sitecustomize as faults
from tests.support.server import REPOSITORY, wait_for

LONG = {
    "prompt": [5, 6, 7],
    "max_tokens": 300,
    "ignore_eos": True,
    "seed": 7,
    "logprobs": 2,
    "return_token_ids": True,
}
_PATH = os.pathsep.join(map(str, [Path(faults.__file__).parent, REPOSITORY, "${PYTHONPATH}"]))
# For a server on a standing Ray. Without it, `limited_steps` has no effect.
LIMITABLE = {"RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": {"PYTHONPATH": _PATH}}})}


def with_tokenizer(family, folder):
    """A tiny model whose tokens are bytes and pairs of letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pairs = [(first, second) for first in "aeiou" for second in "bcdfghjklmnpqrstvwxyzaeio"]
    tokens = ["<pad>", "<start>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, pairs)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:3])
    shutil.copytree(tiny_checkpoint(family), folder, dirs_exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@dataclass
class Choice:
    text: str = ""
    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str | None = None


@dataclass
class Stream:
    """An answer, streamed or not, in a form that does not depend on how it was cut into chunks."""

    choices: dict = field(default_factory=dict)
    error: str | None = None
    status: int = 0
    rank: int | None = None
    fingerprint: str | None = None
    pause: float = 0  # the longest wait between two chunks
    _last: float | None = None

    @property
    def tokens(self):
        return sum(len(choice.token_ids) for choice in list(self.choices.values()))

    def take(self, message):
        now = time.monotonic()
        self.pause, self._last = max(self.pause, now - (self._last or now)), now
        if "error" in message:
            self.error = message["error"]["message"]
        self.fingerprint = message.get("system_fingerprint", self.fingerprint)
        for piece in message.get("choices", []):
            choice = self.choices.setdefault(piece["index"], Choice())
            assert choice.finish_reason is None, "a chunk came after the last one"
            token_ids, own, best = choice_bits(piece)
            choice.text += piece["text"]
            choice.token_ids += token_ids
            choice.logprobs += zip(own, best, strict=True)
            choice.finish_reason = piece["finish_reason"]


def read(server, body, stream=None, leave_after=None):
    """Streamed, unless the body says otherwise. `stream` lets another thread watch it grow."""
    stream, body = stream or Stream(), {"stream": True} | body
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        stream.status = response.status_code
        if response.status_code == 200:
            stream.rank = int(response.headers["x-samebits-rank"])
        if response.status_code != 200 or not body["stream"]:
            stream.take(json.loads(response.read()))
            return stream
        for line in response.iter_lines():
            if line.startswith("data: {"):
                stream.take(json.loads(line.removeprefix("data: ")))
            if leave_after is not None and stream.tokens >= leave_after:
                break
    return stream


def all_ready(server):
    wait_for(lambda: all(replica["state"] == "ready" for replica in server.replicas()), "every replica")


@contextmanager
def limited_steps(server, count):
    """Until the end, each worker takes no more steps than that. Gives a function that raises the limit."""
    files = [faults.step_limit(worker["pid"]) for worker in server.workers()]

    def allow(count):
        for file in files:
            file.write_text(str(count))

    try:
        allow(count)
        yield allow
    finally:
        for file in files:
            file.unlink(missing_ok=True)


def disturb(server, body, phase, harm, *, beside=()):
    """Calls `harm` with the processes of the replica that holds the stream, while it is in that phase.

    `beside` are the bodies of further requests, which are sent first. Their streams are in `stream.beside`.
    """
    all_ready(server)
    before, stream = server.replicas(), Stream()

    def in_phase():
        assert not reading.done(), reading.result()
        if phase == "decode" or stream.rank is None:
            return stream.tokens
        return server.replicas()[stream.rank]["stats"]["running"]

    with ThreadPoolExecutor(1 + len(beside)) as pool:
        with limited_steps(server, 0) as allow:
            others = [pool.submit(read, server, other) for other in beside]
            wait_for(lambda: _served(server.replicas()) == _served(before) + len(beside), "the others")
            reading = pool.submit(read, server, body, stream)
            wait_for(lambda: stream.status or reading.done(), "the request")
            allow(100)  # too few to end any of the answers, or a prefill that is meant to last
            wait_for(in_phase, phase)
            holder = server.replicas()[stream.rank]
            harm([psutil.Process(worker["pid"]) for worker in holder["workers"]])
            assert (stream.tokens > 0) == (phase == "decode")
        reading.result()
        stream.beside = [other.result() for other in others]
    # A request is sent a second time only if the group that ended held it.
    assert _served(server.replicas()) == _served(before) + 2 * (1 + len(beside))
    assert f"of replica {stream.rank} " in server.log.rpartition(" ERROR ")[2], server.log
    assert stream.error is None
    return stream


def _served(replicas):
    return sum(replica["requests_served"] for replica in replicas)

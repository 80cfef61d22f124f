"""What every layout must do, checked over HTTP against one rank in this process."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from samebits import LLM, SamplingParams
from tests.support.answers import choice_bits, output_bits
from tests.support.server import PATIENCE, REPOSITORY, Server

SIZES = {
    "max_model_len": 256,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 64,
    "num_gpu_blocks_override": 128,
}
PARAMS = {"temperature": 0.8, "top_p": 0.9, "seed": 42, "max_tokens": 6, "logprobs": 3, "ignore_eos": True}
PROMPTS = [
    [(7 * length + 13 * at) % 380 + 3 for at in range(length)] for length in (1, 2, 5, 16, 17, 33, 70, 9)
]


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    dp: int = 1
    experts: str | None = None  # their placement, with EP
    routing: str = "rank0"

    def __str__(self):
        return (
            f"tp{self.tp}-dp{self.dp}" + (f"-ep_{self.experts}" if self.experts else "") + f"-{self.routing}"
        )

    @property
    def flags(self):
        ep = ["--enable-expert-parallel", "--expert-placement-strategy", self.experts] if self.experts else []
        return ["-tp", str(self.tp), "-dp", str(self.dp), "--invariant-routing", self.routing, *ep]


def serve(model, *flags, **keywords):
    sizes = [f"--{name}={value}" for name, value in SIZES.items()]
    return Server(model, "--skip-tokenizer-init", *sizes, *flags, **keywords)


@functools.cache
def one_rank(model, device="cpu"):
    with LLM(model, device=device, skip_tokenizer_init=True, enforce_eager=True, **SIZES) as llm:
        results = llm.generate([{"prompt_token_ids": ids} for ids in PROMPTS], SamplingParams(**PARAMS))
        return llm.info, [output_bits(result.outputs[0]) for result in results]


def ask(server, prompt, **changes):
    """The rank that served, the fingerprint, and each choice's bits."""
    body = PARAMS | {"prompt": prompt, "return_token_ids": True} | changes
    response = server.http.post("/v1/completions", json=body)
    assert response.status_code == 200, response.text
    reply, rank = response.json(), int(response.headers["x-samebits-rank"])
    return rank, reply["system_fingerprint"], [choice_bits(choice) for choice in reply["choices"]]


def check_bits(server, model, layout, device="cpu"):
    info, expected = one_rank(model, device)
    server.ready()
    assert ask(server, PROMPTS)[1:] == (info.fingerprint, expected)
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        replies = list(pool.map(functools.partial(ask, server), PROMPTS))
    assert [reply[1:] for reply in replies] == [(info.fingerprint, [bits]) for bits in expected]

    replicas = server.replicas()
    assert [(each["rank"], each["state"]) for each in replicas] == [(n, "ready") for n in range(layout.dp)]
    served = {each["rank"] for each in replicas if each["requests_served"]}
    assert served == (set(range(layout.dp)) if layout.routing == "spread" else {0})
    assert {rank for rank, *_ in replies} <= served

    workers = server.workers()
    assert len({worker["pid"] for worker in workers}) == layout.tp * layout.dp
    assert {(worker["device"], worker["all_reduce"]) for worker in workers} == {(device, "off")}
    for share in (worker["weight_bytes"] / info.weight_bytes for worker in workers):
        if layout.experts:
            assert (
                1 / (layout.tp * layout.dp) <= share < 0.3 + 0.5 / layout.tp + 0.3 / (layout.tp * layout.dp)
            )
        else:  # norms, routers and MLA's down-projections are whole on every rank
            assert 1 / layout.tp <= share <= 0.15 + 0.85 / layout.tp


def smoke(server, prefix=()):
    command = [*prefix, sys.executable, "-m", "samebits", "smoke", server.url]
    return subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True, timeout=PATIENCE)


def check_smoke(server):
    result = smoke(server)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "0 failed, 0 skipped" in result.stdout

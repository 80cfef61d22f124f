"""Every layout gives the bits of one rank, through real Ray actors."""

import itertools

import psutil
import pytest

from samebits.workers.checkpoints.locate import locate
from tests.support.checkpoints import GRANITE, SMOLLM2, tiny_checkpoint
from tests.support.engine import DENSE, EXPERTS, LATENT
from tests.support.layouts import PROMPTS, Layout, ask, check_bits, check_smoke, one_rank, serve, smoke
from tests.support.server import alive, wait_for

EP = ("linear", "round_robin")
QUICK = [
    (DENSE, Layout(tp=2)),
    (LATENT, Layout(tp=2)),
    (EXPERTS, Layout(dp=2, routing="spread")),
    (LATENT, Layout(dp=2, experts="linear")),
    (EXPERTS, Layout(tp=2, dp=2, experts="round_robin", routing="spread")),
]
MATRIX = [
    *itertools.product(
        (DENSE, EXPERTS, LATENT), (Layout(tp=2), Layout(tp=4), Layout(dp=2), Layout(dp=2, routing="spread"))
    ),
    *itertools.product((EXPERTS, LATENT), [Layout(2, 2, placement, "spread") for placement in EP]),
    (DENSE, Layout(tp=8)),
    (LATENT, Layout(tp=8)),
    (EXPERTS, Layout(dp=8, experts="linear", routing="spread")),
    (SMOLLM2, Layout(tp=3)),
    (GRANITE, Layout(dp=2, experts="linear", routing="spread")),
]
CASES = QUICK + [pytest.param(*case, marks=pytest.mark.slow) for case in MATRIX if case not in QUICK]


@pytest.mark.parametrize(("family", "layout"), CASES, ids=lambda value: str(value).rpartition("/")[2])
def test_a_layout_gives_the_bits_of_one_rank(standing_ray, family, layout):
    model = locate(family, weights=True) if "/" in family else tiny_checkpoint(family)
    environment = standing_ray.environment | {"VLLM_ALLREDUCE_USE_SYMM_MEM": "1"}
    with serve(model, *layout.flags, environment=environment) as server:
        check_bits(server, model, layout)
        check_smoke(server)

        least_used = min(server.replicas(), key=lambda replica: replica["requests_served"])
        assert ask(server, PROMPTS[0], invariant=False)[0] == least_used["rank"]
        workers, cores = server.workers(), len(psutil.Process().cpu_affinity())
        assert {worker["threads"] for worker in workers} == {max(1, min(cores, 64) // len(workers))}
        processes = [psutil.Process(worker["pid"]) for worker in workers]
        wait_for(lambda: all(each.cpu_percent(0.2) < 20 for each in processes), "idle ranks to sleep")

        log = server.log
        assert log.count("Attention backend") == log.count("SYMM_MEM=1 is ignored") == 1
        assert ("--invariant-routing spread" in log) == (layout.dp > 1 and layout.routing == "rank0")
        assert "ERROR" not in log
    wait_for(lambda: not alive(processes), "the workers to go with their server")


def test_without_invariance_tp2_is_accurate_and_differs_and_fails_smoke(standing_ray):
    from samebits import LLM, SamplingParams

    model, prompt = tiny_checkpoint(DENSE), PROMPTS[-2]

    def scores(**options):
        with LLM(model, skip_tokenizer_init=True, device="cpu", **options) as llm:
            [result] = llm.generate(
                {"prompt_token_ids": prompt}, SamplingParams(max_tokens=0, prompt_logprobs=0)
            )
        return [entry.logprob for table in result.prompt_logprobs[1:] for entry in table.values()]

    with serve(model, "-tp", "2", "--no-invariant", environment=standing_ray.environment) as server:
        exact, alone = scores(), scores(invariant=False)
        reply = server.ready().complete(prompt=prompt, max_tokens=0, echo=True, logprobs=0)
        split = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
        assert reply["system_fingerprint"] is None
        assert split != alone
        assert sum(abs(a - b) for a, b in zip(split, exact, strict=True)) / len(exact) < 0.15
        assert ask(server, PROMPTS)[2] != one_rank(model)[1]
        assert [worker["all_reduce"] for worker in server.workers()] == ["gloo"] * 2
        result = smoke(server)
        assert result.returncode == 1
        assert "FAIL" in result.stdout

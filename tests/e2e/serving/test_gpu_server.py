"""A GPU behind HTTP, Ray and ZeroMQ gives the bits of a CPU in this process."""

import pytest

from samebits import LLM, SamplingParams
from tests.support.answers import PROMPTS, choice_bits, output_bits
from tests.support.checkpoints import SMOLLM2
from tests.support.server import Server

pytestmark = pytest.mark.gpu

PARAMS = {"temperature": 0.6, "top_p": 0.95, "seed": 42, "max_tokens": 8, "logprobs": 5}
ASKED = [*PROMPTS, " ".join(PROMPTS * 3)]


@pytest.fixture(scope="module")
def on_the_cpu():
    pytest.importorskip("ray")
    with LLM(SMOLLM2, device="cpu", max_model_len=2048) as llm:
        results = llm.generate(ASKED, SamplingParams(**PARAMS))
        return llm.info.fingerprint, [output_bits(result.outputs[0]) for result in results]


@pytest.mark.parametrize("flags", [[], ["--enforce-eager"]], ids=["graphs", "eager"])
def test_a_gpu_server_gives_the_bits_of_a_cpu(on_the_cpu, flags):
    fingerprint, expected = on_the_cpu
    # Other tests in this process may hold some of the GPU's memory.
    sizes = ["--max-model-len", "2048", "--max-num-seqs", "64", "--num-gpu-blocks-override", "1024"]
    with Server(SMOLLM2, "--device", "cuda", *sizes, *flags) as server:
        server.ready()

        def ask(prompt):
            reply = server.complete(prompt=prompt, return_token_ids=True, **PARAMS)
            assert reply["system_fingerprint"] == fingerprint
            return [choice_bits(choice) for choice in reply["choices"]]

        assert ask(ASKED) == expected
        assert [bits for prompt in ASKED for bits in ask(prompt)] == expected

"""With a backend whose decode differs from its prefill, it matters which positions count as generated."""

from dataclasses import replace

import pytest

from samebits.errors import StartupError
from samebits.workers.messages import Request, Sampling
from tests.support.engine import LATENT, run, tiny_engine
from tests.support.looped_backend import add_looped_cpu_backend


@pytest.fixture(autouse=True)
def looped_backend(monkeypatch):
    add_looped_cpu_backend(monkeypatch)


def test_a_resumed_answer_still_counts_as_generated():
    engine = tiny_engine(LATENT, attention_backend="LOOPED", block_size=4)
    request = Request(0, list(range(10)), Sampling(max_tokens=20, temperature=0.8, logprobs=2))
    [whole] = run(engine, [request])
    start = whole.token_ids[:12]
    # The control comes first, and leaves those tokens in the cache as a prompt's.
    [as_prompt] = run(engine, [replace(request, prompt=request.prompt + start)])
    [rest] = run(engine, [replace(request, answered=tuple(start))])
    assert (rest.token_ids, rest.logprobs) == (whole.token_ids[12:], whole.logprobs[12:])
    assert as_prompt.logprobs[:8] != whole.logprobs[12:]


def test_speculation_is_refused():
    speculation = {"method": "ngram", "num_speculative_tokens": 4}
    with pytest.raises(StartupError, match="--speculative-config cannot be used with LOOPED"):
        tiny_engine(LATENT, attention_backend="LOOPED", speculative_config=speculation)

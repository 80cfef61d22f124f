"""What the benchmark sends, and how one call is timed."""

import random
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from samebits.cluster.requests.params import SamplingParams
from samebits.errors import SamebitsError

if TYPE_CHECKING:
    from samebits.deploy.offline.llm import LLM


@dataclass(frozen=True)
class Workload:
    requests: int
    tokens_in: int
    tokens_out: int
    sampled: bool = False

    @property
    def length(self) -> int:
        return self.tokens_in + self.tokens_out

    def prompts(self, vocab_size: int) -> list[list[int]]:
        """New ones each time, so that the prefix cache never hits."""
        return [random.choices(range(vocab_size), k=self.tokens_in) for _ in range(self.requests)]

    def params(self) -> SamplingParams:
        greedy = SamplingParams(temperature=0, max_tokens=self.tokens_out, ignore_eos=True, detokenize=False)
        return replace(greedy, temperature=0.6, top_p=0.95, seed=42, logprobs=5) if self.sampled else greedy


WORKLOADS = {
    "burst": Workload(256, 4, 64),
    "chat": Workload(128, 512, 256),
    "single": Workload(1, 128, 256),
    "long": Workload(8, 8192, 128),
    "sampled": Workload(256, 4, 64, sampled=True),
    "flood": Workload(2560, 4, 64),
    "book": Workload(1, 32768, 128),
}
USUAL = ("burst", "chat", "single", "long")


def seconds(llm: "LLM", workload: Workload) -> float:
    """The wall time of one whole call, prefill included."""
    prompts = [{"prompt_token_ids": prompt} for prompt in workload.prompts(llm.info.vocab_size)]
    params = workload.params()
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    elapsed = time.perf_counter() - start
    if any(len(result.outputs[0].token_ids) != workload.tokens_out for result in results):
        raise SamebitsError("A request ended early, so this run has no valid figure. The log says why.")
    return elapsed


def throughputs(llm: "LLM", workload: Workload, runs: int) -> list[float]:
    """Output tokens a second in each run, after a short warm-up."""
    seconds(llm, replace(workload, tokens_in=min(workload.tokens_in, 64), tokens_out=4))
    return [workload.requests * workload.tokens_out / seconds(llm, workload) for _ in range(runs)]

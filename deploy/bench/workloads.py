"""What the benchmark sends, and how one call is timed."""

import logging
import random
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from samebits.cluster.requests.params import SamplingParams
from samebits.errors import SamebitsError, StartupError

if TYPE_CHECKING:
    from samebits.deploy.offline.llm import LLM

logger = logging.getLogger(__name__)

ENDED_EARLY = "A request ended early, so this run has no valid figure. The log says why."


@dataclass(frozen=True)
class Workload:
    requests: int
    tokens_in: int
    tokens_out: int
    sampled: bool = False
    samples: int = 1  # of each prompt, as reinforcement learning draws them

    @property
    def length(self) -> int:
        return self.tokens_in + self.tokens_out

    @property
    def answers(self) -> int:
        return self.requests * self.samples

    @property
    def sizes(self) -> tuple[str, int, int]:
        """As a table shows them."""
        requests = f"{self.requests}x{self.samples}" if self.samples > 1 else str(self.requests)
        return requests, self.tokens_in, self.tokens_out

    def warm_up(self) -> "Workload":
        return replace(self, tokens_in=min(self.tokens_in, 64), tokens_out=4)

    def prompts(self, vocab_size: int) -> list[list[int]]:
        """New ones each time, so that the prefix cache never hits."""
        return [random.choices(range(vocab_size), k=self.tokens_in) for _ in range(self.requests)]

    def params(self) -> SamplingParams:
        greedy = SamplingParams(temperature=0, max_tokens=self.tokens_out, ignore_eos=True, detokenize=False)
        if self.samples > 1:
            return replace(greedy, n=self.samples, temperature=1.0, seed=42, logprobs=0)
        return replace(greedy, temperature=0.6, top_p=0.95, seed=42, logprobs=5) if self.sampled else greedy


WORKLOADS = {
    "burst": Workload(256, 4, 64),
    "chat": Workload(128, 512, 256),
    "single": Workload(1, 128, 256),
    "long": Workload(8, 8192, 128),
    "rollout": Workload(8, 2048, 128, samples=16),
    "reasoning": Workload(16, 512, 4096, samples=8),
    "chat-32": Workload(32, 512, 256),
    "crowd": Workload(256, 512, 256),
    "sampled": Workload(256, 4, 64, sampled=True),
    "flood": Workload(2560, 4, 64),
    "book": Workload(1, 32768, 128),
}
USUAL = ("burst", "chat", "single", "long", "rollout")


def fitting(asked: list[str] | None, max_length: int) -> list[str]:
    """A workload that is too long is refused if the user asked for it, and otherwise left out."""
    names = asked or USUAL
    short = [name for name in names if WORKLOADS[name].length <= max_length]
    for name in names:
        if name not in short:
            problem = f"Workload {name} needs {WORKLOADS[name].length} positions, and there are {max_length}."
            if asked or not short:
                raise StartupError(f"{problem} Raise --max-model-len, or choose other --workloads.")
            logger.warning("%s It is left out.", problem)
    return short


def seconds(llm: "LLM", workload: Workload) -> float:
    """The wall time of one whole call, prefill included."""
    prompts = [{"prompt_token_ids": prompt} for prompt in workload.prompts(llm.info.vocab_size)]
    params = workload.params()
    start = time.perf_counter()
    results = llm.generate(prompts, params, use_tqdm=False)
    elapsed = time.perf_counter() - start
    if any(len(each.token_ids) != workload.tokens_out for result in results for each in result.outputs):
        raise SamebitsError(ENDED_EARLY)
    return elapsed


def throughputs(llm: "LLM", workload: Workload, runs: int) -> list[float]:
    """Output tokens a second in each run, after a short warm-up."""
    seconds(llm, workload.warm_up())
    return [workload.answers * workload.tokens_out / seconds(llm, workload) for _ in range(runs)]

"""What a GPU holds while an engine sleeps, and the time to wake: python -m tests.support.sleep_cost [PRESET]

The memory is that of the whole GPU, so it includes the CUDA context and any other process.
"""

import sys
import time
from typing import NamedTuple

import torch

from samebits import LLM
from samebits.deploy.bench.command import PRESETS
from samebits.workers.execution.memory import GIB
from tests.support.versions import state

OPTIONS = {"load_format": "dummy", "skip_tokenizer_init": True, "gpu_memory_utilization": 0.5}


class Cycle(NamedTuple):
    free_awake: int
    free_asleep: int
    sleep_seconds: float
    weights_seconds: float
    rest_seconds: float  # the cache and the graphs
    same_bits: bool


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_sleeps(preset, cycles=3):
    found = []
    with LLM(PRESETS[preset], device="cuda", max_model_len=4096, **OPTIONS) as llm:
        before = state(llm)
        for _ in range(cycles):
            awake, to_sleep = torch.cuda.mem_get_info()[0], seconds(llm.sleep)
            asleep = torch.cuda.mem_get_info()[0]
            to_wake = seconds(llm.wake_up, ["weights"]), seconds(llm.wake_up)
            found.append(Cycle(awake, asleep, to_sleep, *to_wake, state(llm) == before))
    return found


def main(preset="qwen3-8b"):
    free, total = torch.cuda.mem_get_info()
    print(f"{preset} on {torch.cuda.get_device_name()}, with {(total - free) / GIB:.2f} GiB in use before")
    for cycle in measure_sleeps(preset):
        print(
            f"awake {(total - cycle.free_awake) / GIB:.2f} GiB, "
            f"asleep {(total - cycle.free_asleep) / GIB:.2f} GiB, sleeps in {cycle.sleep_seconds:.2f} s, "
            f"wakes in {cycle.weights_seconds + cycle.rest_seconds:.2f} s "
            f"({cycle.weights_seconds:.2f} s for the weights), same bits: {cycle.same_bits}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])

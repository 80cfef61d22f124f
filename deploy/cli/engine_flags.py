"""The command line's form of `EngineConfig`."""

import argparse
import json


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    """Every default is None here, which leaves it to the environment and to `EngineConfig`."""
    add = parser.add_argument_group("engine").add_argument
    switch = argparse.BooleanOptionalAction
    add("--invariant", action=switch, help="give the same bits for the same request (default: on)")
    add("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    add("--attention-backend", metavar="NAME", help="default: the best for the device and the model")
    add("--block-size", type=int, metavar="N", help="tokens in a cache block (default: the backend's)")
    add("--max-model-len", type=int, metavar="N", help="the most tokens in a prompt and its answer")
    add("--max-num-seqs", type=int, metavar="N", help="the most requests in a step")
    add("--max-num-batched-tokens", type=int, metavar="N", help="the most tokens in a step")
    add("--num-gpu-blocks-override", type=int, metavar="N", help="blocks in the cache, on a CPU too")
    add("--gpu-memory-utilization", type=float, metavar="SHARE", help="how much of the GPU's memory to use")
    add("--enable-prefix-caching", action=switch, help="reuse the cache of earlier prompts (default: on)")
    add("--enforce-eager", action=switch, help="run without CUDA graphs (default: off)")
    add("--load-format", choices=["auto", "dummy"], help="dummy makes random weights, the same everywhere")
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="ranks that share each layer")
    add("--data-parallel-size", "-dp", type=int, metavar="N", help="replicas")
    add("--enable-expert-parallel", action=switch, help="spread whole experts over TP x DP ranks")
    add("--expert-placement-strategy", choices=["linear", "round_robin"], help="default: linear")
    add(
        "--logprobs-mode",
        choices=["raw_logprobs", "processed_logprobs"],
        help="before (the default) or after penalties, temperature and truncation",
    )
    add(
        "--speculative-config",
        type=json.loads,
        metavar="JSON",
        help='such as {"method": "ngram", "num_speculative_tokens": 4}',
    )

"""Teaches SmolLM2 to answer a sum with the number alone, by GRPO: with samebits, and then with stock TRL.

It needs the `trl` extra. It writes each step's reward, and the largest gap between the logprobs that the
step's tokens were sampled by and those that they were trained on. `grpo_chart.py` draws both.
"""

import argparse
import json
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig

from samebits import ExactGRPOTrainer
from samebits.deploy.integrations.stock_gap import MeasuredGRPOTrainer

GAP = "sampling/sampling_logp_difference"
ANSWERS = 8  # for each prompt


def sums(count: int) -> Dataset:
    draw = random.Random(0).randint
    pairs = [(draw(1, 20), draw(1, 20)) for _ in range(count)]
    return Dataset.from_list(
        [{"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "total": a + b} for a, b in pairs]
    )


def right_and_short(completions: list[Any], total: list[int], **_: Any) -> list[float]:
    """Half for ending on the right number, and up to half for saying little else."""
    rewards = []
    for [message], expected in zip(completions, total, strict=True):
        text = message["content"].strip()
        right = re.findall(r"\d+", text)[-1:] == [str(expected)]
        rewards.append(0.5 + 0.5 * len(str(expected)) / len(text) if right else 0.0)
    return rewards


def train(name: str, args: argparse.Namespace, scratch: str) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    config = GRPOConfig(
        scratch,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        per_device_train_batch_size=args.prompts * ANSWERS,
        num_generations=ANSWERS,
        max_completion_length=args.tokens,
        model_init_kwargs={"dtype": torch.float32},
        bf16=on_gpu,
        use_cpu=not on_gpu,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    usual = {
        "reward_funcs": right_and_short,
        "args": config,
        "train_dataset": sums(args.steps * args.prompts),
    }
    if name == "samebits":
        trainer = ExactGRPOTrainer(args.model, **usual, llm_options={"max_model_len": 128 + args.tokens})
    else:
        trainer = MeasuredGRPOTrainer(args.model, **usual)  # GRPOTrainer, which also logs its gap
    start = time.perf_counter()
    trainer.train()
    columns = {"step": "step", "reward": "reward", "gap": f"{GAP}/max", "mean_gap": f"{GAP}/mean"}
    logs = [entry for entry in trainer.state.log_history if "reward" in entry]
    return {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "seconds": time.perf_counter() - start,
        "steps": [{column: entry[key] for column, key in columns.items()} for entry in logs],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trainers", nargs="+", choices=["samebits", "trl"], default=["samebits", "trl"])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--prompts", type=int, default=16, help=f"in a step, with {ANSWERS} answers each")
    parser.add_argument("--tokens", type=int, default=24, help="the most in an answer")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--json", type=Path, default=Path("grpo.json"))
    args, results = parser.parse_args(), {}
    # Stock TRL needs this on an H100. There cuDNN's attention gives NaN gradients for a padded batch that is
    # 64 tokens long, as these are (pytorch/pytorch#196678), and the next step's sampling fails an assertion.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for name in args.trainers:
        with tempfile.TemporaryDirectory() as scratch:
            results[name] = train(name, args, scratch)
        args.json.write_text(json.dumps(results, indent=2) + "\n")

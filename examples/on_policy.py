"""A few on-policy steps against a live cluster. The model is rewarded for writing digits.

samebits serve HuggingFaceTB/SmolLM2-135M-Instruct -tp 3 --enable-weight-updates
python examples/on_policy.py
"""

import argparse
import shutil
import tempfile
from pathlib import Path
from typing import Any

import httpx
import torch
from transformers import AutoModelForCausalLM

from samebits import TrainableModel

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLLOUT = {"prompt": "The answer is", "n": 16, "max_tokens": 6, "temperature": 1.0, "ignore_eos": True}


def post(server: httpx.Client, route: str, **body: Any) -> Any:
    response = server.post(route, json=body)
    if response.is_error:
        raise SystemExit(f"{route}: {response.text}")
    return response.json()


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


@torch.no_grad()
def transformers_logprobs(folder: Path, prompts: list[list[int]], answers: list[list[int]]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    targets = torch.tensor(answers)
    logits = model(torch.cat([torch.tensor(prompts), targets], 1)).logits[:, -targets.shape[1] - 1 : -1]
    return logits.float().log_softmax(-1).gather(2, targets[..., None]).flatten()


def main(url: str, steps: int, checkpoints: Path) -> None:
    server = httpx.Client(base_url=url, timeout=None)
    policy = TrainableModel(MODEL)
    optimizer = torch.optim.Adam(policy.parameters(), lr=2e-4)
    run = Path(tempfile.mkdtemp(prefix="on-policy-", dir=checkpoints)).absolute()
    print("step  reward  gap to the trainer  gap to transformers  fingerprint")
    for step in range(steps):
        policy.save_pretrained(folder := run / f"step-{step}")
        post(server, "/update_weights", weight_dir=str(folder))
        if step:  # a worker that restarts reads the latest alone
            shutil.rmtree(run / f"step-{step - 1}")

        reply = post(server, "/v1/completions", **ROLLOUT, seed=step, logprobs=0, return_token_ids=True)
        choices = reply["choices"]
        prompts, answers = ([choice[key] for choice in choices] for key in ("prompt_token_ids", "token_ids"))
        sampled = torch.tensor([choice["logprobs"]["token_logprobs"] for choice in choices]).flatten()
        rewards = torch.tensor([reward(choice["text"]) for choice in choices])

        batch = policy.pack(prompts, answers)
        logprobs = policy(batch)
        (-(batch.spread((rewards - rewards.mean()).tolist()) * logprobs).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()

        gap = (logprobs.detach().cpu() - sampled).abs().max()
        usual = (transformers_logprobs(folder, prompts, answers) - sampled).abs().max()
        print(f"{step:4}  {rewards.mean():6.3f}  {gap:18g}  {usual:19.3g}  {reply['system_fingerprint']}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--checkpoints", type=Path, default=tempfile.gettempdir(), help="on every node")
    main(**vars(parser.parse_args()))

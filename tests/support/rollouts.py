"""Answers from an engine, in the form that a trainer takes."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from samebits.workers.messages import Request, Sampling
from samebits.workers.training.model import TrainableModel
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE, run, tiny_engine

TEMPERATURES = (0.7, 1.0, 1.3, 0.0)


def random_tokens(*lengths):
    generator = np.random.default_rng(0)
    return [generator.integers(384, size=length).tolist() for length in lengths]


PROMPTS = random_tokens(70, 1, 17, 5)


def tiny_model(family, **options):
    return TrainableModel(tiny_checkpoint(family), **{"device": "cpu"} | options)


def serve(folder, **options):
    return closing(tiny_engine(DENSE, model=str(folder), **{"logprobs_mode": "processed_logprobs"} | options))


def _floats(entries):
    return torch.from_numpy(np.array([entry[0] for entry in entries], np.uint32).view(np.float32))


class Rollouts(NamedTuple):
    prompts: list
    answers: list
    logprobs: torch.Tensor
    prompt_logprobs: torch.Tensor

    def batch_for(self, model, temperature=TEMPERATURES):
        return model.pack(self.prompts, self.answers, temperature=temperature)

    def prompts_for(self, model):
        return model.pack([prompt[:1] for prompt in self.prompts], [prompt[1:] for prompt in self.prompts])


def roll_out(engine, prompts=PROMPTS, temperatures=TEMPERATURES):
    asked = {"logprobs": 0, "prompt_logprobs": 0}
    requests = [
        Request(
            index, prompt, Sampling(max_tokens=3 + 2 * index, temperature=temperature, seed=index, **asked)
        )
        for index, (prompt, temperature) in enumerate(zip(prompts, temperatures, strict=True))
    ]
    answers = run(engine, requests)
    assert all(answer.finish_reason == "length" for answer in answers)
    return Rollouts(
        prompts,
        [answer.token_ids for answer in answers],
        _floats(entry for answer in answers for entry in answer.logprobs),
        _floats(entry for answer in answers for entry in answer.prompt_logprobs),
    )


def take_a_step(model, batch):
    """Leaves fp32 parameters between the values that bf16 has."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    (-model(batch).mean()).backward()
    for name, parameter in model.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any() or ".experts." in name, name
    optimizer.step()
    optimizer.zero_grad()

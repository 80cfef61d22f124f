"""Requests for the layouts to answer, and what one rank answers."""

import shutil
from contextlib import closing
from functools import cache

import numpy as np

from samebits.workers.messages import Request, Sampling
from tests.support.checkpoints import edit_config, read_tensors, tiny_checkpoint, write_tensors
from tests.support.engine import run_singly, tiny_engine


def request(number, length, max_tokens=4, **sampling):
    prompt = np.random.default_rng(number).integers(384, size=length).tolist()
    settings = {"temperature": 0.8, "seed": number, "logprobs": 3, "prompt_logprobs": 1} | sampling
    return Request(number, prompt, Sampling(max_tokens=max_tokens, **settings))


# The second is longer than a step, so it is prefilled in chunks while the first decodes.
REQUESTS = [request(0, 5, 6), request(1, 70, top_p=0.9), request(2, 1, temperature=0.0)]


def alone(family, requests, **options):
    """One rank's EngineInfo, and its answer to each request on its own."""
    with closing(tiny_engine(family, **options)) as engine:
        return engine.info, run_singly(engine, requests)


@cache
def reference(family, **options):
    return alone(family, REQUESTS, **options)


def copy_with(folder, family, change_tensors=None, **config):
    """The path of a changed copy of a family's checkpoint."""
    copy = shutil.copytree(tiny_checkpoint(family), folder / family)
    edit_config(copy, **config)
    if change_tensors:
        change_tensors(tensors := read_tensors(copy))
        write_tensors(copy, tensors)
    return str(copy)


def prompt_error(answers, exact):
    """The mean absolute difference of the prompts' logprobs."""
    ours, theirs = (
        np.array([entry[0] for answer in each for entry in answer.prompt_logprobs], np.uint32).view(
            np.float32
        )
        for each in (answers, exact)
    )
    return np.abs(ours - theirs).mean()

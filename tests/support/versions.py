"""Later versions of the tiny checkpoints, and what an `LLM` answers with them."""

import shutil

import torch

from samebits.cluster.requests.params import SamplingParams
from samebits.deploy.offline.llm import LLM
from tests.support.answers import output_bits
from tests.support.checkpoints import read_tensors, tiny_checkpoint, write_tensors
from tests.support.engine import SMALL
from tests.support.rollouts import random_tokens

# The first fills blocks of the prefix cache.
PROMPTS = [{"prompt_token_ids": tokens} for tokens in random_tokens(70, 5)]
ASKED = SamplingParams(temperature=0.7, seed=3, max_tokens=4, logprobs=2, ignore_eos=True)


def later_tensors(family, version=1):
    """Every tensor differs from the tiny checkpoint's, and from that of any other small `version`."""
    later = {}
    for name, tensor in read_tensors(tiny_checkpoint(family)).items():
        bits = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])
        later[name] = bits.roll(version, -1).view(tensor.dtype)
    return later


def checkpoint(family, folder, tensors):
    """The tiny checkpoint, with these tensors in place of its own. None leaves one out."""
    shutil.copytree(tiny_checkpoint(family), folder, dirs_exist_ok=True)
    write_tensors(folder, {name: x for name, x in (read_tensors(folder) | tensors).items() if x is not None})
    return folder


def tiny_llm(folder, **options):
    return LLM(
        folder, **SMALL | {"device": "cpu", "max_model_len": 256, "skip_tokenizer_init": True} | options
    )


def generate(llm):
    return llm.generate(PROMPTS, ASKED, use_tqdm=False)


def state(llm):
    return llm.info.fingerprint, [output_bits(result.outputs[0]) for result in generate(llm)]


def fresh_state(folder, **options):
    with tiny_llm(folder, **options) as llm:
        return state(llm)

"""A request to hide, and random others to hide it among."""

import random
from dataclasses import replace

from samebits.workers.messages import Request, Sampling

HIDDEN_ID = 0
LENGTH = 128
TOKENS = range(100)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


def random_sampling(rng, **fixed):
    drawn = {
        "max_tokens": rng.randint(0, 40),
        "temperature": rng.choice([0, 0.6, 1]),
        "top_k": rng.choice([0, 0, 7]),
        "top_p": rng.choice([1, 1, 0.8]),
        "min_p": rng.choice([0, 0, 0.05]),
        "seed": rng.getrandbits(63),
        "logprobs": rng.choice([None, 0, 5]),
        "prompt_logprobs": rng.choice([None, None, 2]),
        "frequency_penalty": rng.choice([0, 0, -1.1]),
        "repetition_penalty": rng.choice([1, 1, 0.7]),
    }
    return Sampling(**drawn | fixed)


def crowd(rng, hidden, count=7):
    """Other requests, about half of which begin as the hidden one does."""
    requests = []
    for index in range(count):
        shared = hidden.prompt[: rng.choice([0, rng.randint(1, len(hidden.prompt))])]
        prompt = shared + rng.choices(TOKENS, k=rng.randint(1, 20))
        requests.append(Request(index + 1, prompt, random_sampling(rng)))
    return requests


def hidden_request(seed):
    rng = random.Random(seed)
    sampling = random_sampling(rng, max_tokens=30, temperature=0.8, logprobs=3, prompt_logprobs=None)
    # Favouring a few tokens makes the answer repeat itself at times, which gives speculation work.
    sampling = replace(sampling, frequency_penalty=0.4, logit_bias=((5, 9.0), (6, 9.0), (7, 9.0)))
    return Request(HIDDEN_ID, rng.choices(TOKENS, k=50), sampling)

"""The peak of what torch allocates in both passes, inside the operators too."""

from itertools import accumulate

import pytest
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from samebits.workers.training import attention_gradients, logprobs
from samebits.workers.training.model import TrainableModel
from tests.support.rollouts import random_tokens

TOKENS = VOCABULARY = 4096
# [tokens x vocabulary] and [tokens x tokens], in the narrowest type that either could have.
SQUARE_BYTES = TOKENS * VOCABULARY * torch.bfloat16.itemsize


@pytest.fixture(scope="module")
def narrow_model(tmp_path_factory):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=2 * TOKENS, **sizes)
    folder = tmp_path_factory.mktemp("narrow")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return TrainableModel(folder, device="cpu")


def peak_bytes(model):
    batch = model.pack([[1]], random_tokens(TOKENS), temperature=0.7)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        model(batch).sum().backward()
    changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
    print(f"peak {peak / 2**20:.1f} MiB")
    return peak


def test_neither_pass_holds_all_logits_or_all_scores(narrow_model):
    assert peak_bytes(narrow_model) < SQUARE_BYTES


@pytest.mark.parametrize(("module", "name"), [(logprobs, "SCORED_ROWS"), (attention_gradients, "QUERY_ROWS")])
def test_control_taking_all_rows_at_once_breaks_the_bound(narrow_model, monkeypatch, module, name):
    monkeypatch.setattr(module, name, TOKENS)
    assert peak_bytes(narrow_model) > 2 * SQUARE_BYTES

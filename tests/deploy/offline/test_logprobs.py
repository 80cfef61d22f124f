"""Ranks, and more top tokens than the usual 20."""

import pytest
import torch

from samebits import RequestError, SamplingParams
from samebits.workers.execution.sampling import ranks
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.receipt_files import replay
from tests.support.versions import PROMPTS, tiny_llm


def test_a_prompt_token_has_the_rank_that_the_whole_vocabulary_gives_it():
    with tiny_llm(tiny_checkpoint(DENSE), max_logprobs=-1) as llm:
        size = llm.info.vocab_size
        asked = [SamplingParams(max_tokens=1, prompt_logprobs=n, return_receipt=True) for n in (0, size)]
        few, whole = llm.generate([PROMPTS[0]] * 2, asked)
        with pytest.raises(RequestError, match=f"from 0 to {size}"):
            llm.generate(PROMPTS, SamplingParams(logprobs=size + 1))
    found = []
    tables = few.prompt_logprobs[1:], whole.prompt_logprobs[1:]
    for token, alone, among_all in zip(few.prompt_token_ids[1:], *tables, strict=True):
        assert sorted(each.rank for each in among_all.values()) == list(range(1, size + 1))
        assert alone == {token: among_all[token]}
        found.append(alone[token].rank)
    assert max(found) > 20
    assert replay(tiny_checkpoint(DENSE), [whole.outputs[0].receipt]).status == 0


def test_ties_go_to_the_lower_id_and_the_zeros_are_equal():
    logits = torch.tensor([-0.0, 2.0, 0.0, -torch.inf, 2.0]).expand(5, 5)
    assert ranks(logits, torch.arange(5, dtype=torch.int32)).tolist() == [3, 1, 4, 5, 2]


def test_the_cap_names_its_flag():
    with tiny_llm(tiny_checkpoint(DENSE), max_logprobs=30) as llm:
        [result] = llm.generate(PROMPTS[0], SamplingParams(max_tokens=1, logprobs=30, temperature=0))
        assert len(result.outputs[0].logprobs[0]) == 30
        with pytest.raises(RequestError, match=r"prompt_logprobs must be at most 30.*--max-logprobs"):
            llm.generate(PROMPTS, SamplingParams(prompt_logprobs=31))

"""In the last layer, a prefill computes only the rows that draw a token."""

import numpy as np
import pytest
import torch

from samebits.kernels.attention.base import StepLayout
from samebits.kernels.cuda import work
from tests.support.engine import DENSE, run, tiny_engine
from tests.support.random_requests import NGRAM
from tests.support.workload import request


def spoil_spared_rows(engine, *, always):
    """A CPU computes the rows that a GPU may leave undefined. Finds how many there were in each step."""
    attention, layouts, spared = engine.runner.attention, [], []
    begin, attend = attention.begin, attention.attend_heads

    def spoiling(layer, *arguments):
        mixed, layout = attend(layer, *arguments), layouts[-1]
        if layer < attention.shape.layers - 1 or not (always or layout.last_rows_only):
            return mixed
        unread = torch.ones((len(mixed), 1), dtype=torch.bool)
        unread[np.cumsum(layout.counts) - 1] = False
        spared.append(int(unread.sum()))
        return mixed.masked_fill(unread, torch.nan)

    attention.begin = lambda layout, rows: layouts.append(layout) or begin(layout, rows)
    attention.attend_heads = spoiling
    return spared


@pytest.mark.parametrize("always", [False, True], ids=["spared", "control"])
@pytest.mark.parametrize(
    "reader", [{"prompt_logprobs": 1}, {"logit_bias": ((5, 30),)}], ids=["scores", "drafts"]
)
def test_no_answer_needs_a_row_that_attention_may_leave_out(reader, always):
    plain = {"prompt_logprobs": None}
    requests = [request(0, 70, 8, **plain), request(1, 70, 8, **plain | reader)]
    engine = tiny_engine(DENSE, speculative_config=NGRAM)
    spared = spoil_spared_rows(engine, always=always)
    assert (run(engine, requests, [0, 3]) == run(tiny_engine(DENSE), requests)) != always
    assert spared[0] == 63


def test_the_last_mlp_takes_one_row_of_a_prompt(monkeypatch):
    engine, rows = tiny_engine(DENSE), []
    kernels = engine.runner.model.kernels
    product = kernels.gated_linear
    monkeypatch.setattr(kernels, "gated_linear", lambda x, weight: rows.append(len(x)) or product(x, weight))
    run(engine, [request(0, 40, 1, prompt_logprobs=None)])
    assert rows == [40, 1]


def test_the_jobs_of_the_last_rows_are_those_with_any_of_their_lanes():
    starts, counts = np.int32([0, 9, 0]), np.int32([43, 1, 30])
    layout = StepLayout(starts, counts, starts + counts, np.int32([0, 1, 2, 3]), np.int32([0, 1, 2]))
    jobs = work.with_last_rows(work.whole_jobs(layout, counts > 1, 3, 64), layout, 3)
    # Row 42 has lanes 126 to 128, in two jobs. Row 73 has lanes 219 to 221.
    assert jobs[:, :2].tolist() == [[64, 64], [128, 1], [196, 26]]

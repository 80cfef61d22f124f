import pytest

from samebits.workers.models.spec_reader import read_spec
from tests.support.checkpoints import tiny_checkpoint
from tests.support.traffic import ROWS, Layout, Widths, cases, count, formula

QUICK = ("deepseek_v3", Layout(2, ep=True), True)
CASES = [(*case, invariant) for case in cases(2) for invariant in (True, False)]


@pytest.mark.parametrize(
    ("family", "layout", "invariant"),
    [pytest.param(*case, marks=() if case == QUICK else pytest.mark.slow) for case in CASES],
    ids=str,
)
def test_a_layer_exchanges_what_the_docs_say(rank_pool, family, layout, invariant):
    layer, _ = count(rank_pool, family, layout, invariant)
    assert layer == formula(Widths.of(read_spec(tiny_checkpoint(family))), layout, invariant, ROWS)
    assert not (invariant and layer["all-reduce"])

import gc

import pytest

from samebits.workers.garbage import rare_collections
from tests.support.checkpoints import tiny_checkpoint
from tests.support.engine import DENSE
from tests.support.versions import generate, tiny_llm


def collector():
    return gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_llm_leaves_its_callers_collector_alone(device):
    folder, before = tiny_checkpoint(DENSE), collector()
    with tiny_llm(folder, device=device) as llm:
        generate(llm)
        assert collector() == before
    assert collector() == before


def test_loops_that_overlap_put_the_setting_back():
    before, first, second = collector(), rare_collections(), rare_collections()
    first.__enter__()
    second.__enter__()
    assert gc.get_threshold()[0] > before[1][0]
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert collector() == before

import pytest

from samebits.cluster.fleet.plan import Claim, claim_for
from samebits.deploy.options import from_keywords
from samebits.kernels.errors import StartupError
from samebits.workers.config import EngineConfig
from tests.support.checkpoints import tiny_checkpoint

GPU_NODE, CPU_NODE = {"CPU": 16, "GPU": 2}, {"CPU": 2}


def claim(nodes, tp=1, dp=1, *, free=None, share=False, device=None):
    config = EngineConfig(model="m", tensor_parallel_size=tp, data_parallel_size=dp, device=device)
    return claim_for(config, share, nodes, nodes if free is None else free)


def test_a_rank_takes_a_gpu_if_ray_has_any():
    assert claim([GPU_NODE] * 2, tp=2, dp=2) == Claim("GPU", 1)
    assert claim([GPU_NODE], tp=2, free=[{}]) == Claim("GPU", 1)  # busy ones are waited for
    assert claim([GPU_NODE] * 2, tp=2, device="cpu") == Claim("CPU", 1)
    assert claim([GPU_NODE], tp=3, share=True).room([{"GPU": 1}]) == [3]


def test_ranks_share_cores_when_there_are_too_few_or_there_is_one_node():
    assert claim([CPU_NODE] * 2, tp=4) == Claim("CPU", 1)
    assert claim([CPU_NODE] * 2, tp=4, free=[{"CPU": 1}] * 2) == Claim("CPU", 0.5)
    assert claim([CPU_NODE] * 2, tp=16) == Claim("CPU", 0.25)
    assert claim([CPU_NODE], tp=2) == Claim("CPU", 1 / 16)


def test_too_few_devices_is_an_error_that_says_what_would_work():
    with pytest.raises(StartupError, match=r"needs 8 GPUs, and Ray has 2\. Keep that product at 2 or less"):
        claim([GPU_NODE, CPU_NODE], tp=4, dp=2)
    with pytest.raises(StartupError, match="Ray sees no GPU"):
        claim([CPU_NODE], device="cuda")
    with pytest.raises(StartupError, match="too few for 64 ranks"):
        claim([CPU_NODE], dp=64)


def test_an_impossible_tp_size_is_refused_before_ray_starts():
    pytest.importorskip("ray")
    from samebits.deploy.service import prepare

    with pytest.raises(StartupError, match="Use one of: 1, 2, 4, 8"):
        prepare(
            from_keywords(str(tiny_checkpoint("llama")), tensor_parallel_size=3, skip_tokenizer_init=True)
        )


@pytest.mark.parametrize(
    ("option", "value"), [("invariant_routing", "any"), ("hang_timeout", 0), ("replica_wait", float("nan"))]
)
def test_a_bad_option_is_named(option, value):
    with pytest.raises(StartupError, match=option.replace("_", "-")):
        from_keywords("m", **{option: value})

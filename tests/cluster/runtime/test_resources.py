import pytest

from samebits.cluster.options.combined import from_keywords
from samebits.cluster.runtime.resources import RankResources, resources_for
from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from tests.support.checkpoints import tiny_checkpoint

GPU_NODE, CPU_NODE = {"CPU": 16, "GPU": 2}, {"CPU": 2}


def resources(nodes, tp=1, dp=1, *, free=None, share=False, device=None, can_grow=False):
    config = EngineConfig(model="m", tensor_parallel_size=tp, data_parallel_size=dp, device=device)
    return resources_for(config, share, nodes, nodes if free is None else free, can_grow=can_grow)


def test_a_rank_takes_a_gpu_if_ray_has_any():
    assert resources([GPU_NODE] * 2, tp=2, dp=2) == RankResources("GPU", 1)
    assert resources([GPU_NODE], tp=2, free=[{}]) == RankResources("GPU", 1)  # busy ones are waited for
    assert resources([GPU_NODE] * 2, tp=2, device="cpu") == RankResources("CPU", 1)
    assert resources([GPU_NODE], tp=3, share=True).room([{"GPU": 1}]) == [3]


def test_ranks_share_cores_when_there_are_too_few_or_there_is_one_node():
    assert resources([CPU_NODE] * 2, tp=4) == RankResources("CPU", 1)
    assert resources([CPU_NODE] * 2, tp=4, free=[{"CPU": 1}] * 2) == RankResources("CPU", 0.5)
    assert resources([CPU_NODE] * 2, tp=16) == RankResources("CPU", 0.25)
    assert resources([CPU_NODE], tp=2) == RankResources("CPU", 1 / 16)


def test_too_few_devices_is_an_error_that_says_what_would_work():
    with pytest.raises(StartupError, match=r"needs 8 GPUs, and Ray has 2\. Keep that product at 2 or less"):
        resources([GPU_NODE, CPU_NODE], tp=4, dp=2)
    with pytest.raises(StartupError, match="Ray sees no GPU"):
        resources([CPU_NODE], device="cuda")
    with pytest.raises(StartupError, match="too few for 64 ranks"):
        resources([CPU_NODE], dp=64)


def test_a_cluster_that_can_grow_is_asked_for_gpus_only_with_device_cuda():
    for nodes in ([CPU_NODE], [GPU_NODE]):
        assert resources(nodes, tp=8, device="cuda", can_grow=True) == RankResources("GPU", 1)
    assert resources([CPU_NODE], can_grow=True).resource == "CPU"
    with pytest.raises(StartupError, match="with --device cuda, samebits waits for them"):
        resources([GPU_NODE], tp=8, can_grow=True)


def test_an_impossible_tp_size_is_refused_before_ray_starts():
    pytest.importorskip("ray")
    from samebits.cluster.launch import prepare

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

"""Which parallel sizes a model can take. This does not import torch."""

from samebits.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.models.spec import ModelSpec
from samebits.workers.parallel.layout import group_size
from samebits.workers.parallel.shard import Share


def check_layout(config: EngineConfig, spec: ModelSpec) -> None:
    """Raise a StartupError that names the sizes that would work."""
    size, whole_experts = config.tensor_parallel_size, config.enable_expert_parallel
    if whole_experts and spec.experts is None:
        raise StartupError(f"{config.model} has no experts. Leave out --enable-expert-parallel.")
    if obstacle := _obstacle(spec, size, whole_experts):
        sizes = [str(n) for n in range(1, spec.heads + 1) if not _obstacle(spec, n, whole_experts)]
        raise StartupError(
            f"--tensor-parallel-size {size} does not divide this model's {obstacle}. "
            f"Use one of: {', '.join(sizes)}."
        )
    if whole_experts and spec.experts and group_size(config) > spec.experts.count:
        raise StartupError(
            f"--enable-expert-parallel cannot spread {spec.experts.count} experts over {group_size(config)} "
            f"ranks. Keep --tensor-parallel-size times --data-parallel-size at {spec.experts.count} or less."
        )


def _obstacle(spec: ModelSpec, size: int, whole_experts: bool) -> str | None:
    divided = {"{} attention heads": spec.heads, "hidden size of {}": spec.hidden_size}
    for layer in spec.layer_specs or [spec.layer(0)]:
        # Several ranks may hold the same KV head.
        if size % layer.kv_heads and layer.kv_heads % size:
            divided["{} KV heads, and is no multiple of them"] = layer.kv_heads
    if spec.delta:
        divided["{} key heads of linear attention"] = spec.delta.key_heads
    divided["MLP width of {}"] = spec.mlp_width
    if Share(size - 1, size).of(spec.vocab_size).start == spec.vocab_size:
        divided["vocabulary of {}"] = spec.vocab_size  # uneven shares will do, but not an empty one
    if spec.experts and not whole_experts:
        divided["expert width of {}"] = spec.experts.width
        divided["shared experts' width of {}"] = spec.experts.shared_width
    return next((text.format(count) for text, count in divided.items() if count % size), None)

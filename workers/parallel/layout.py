"""Which parallel sizes a model can take, and a rank's place among them. This does not import torch."""

from dataclasses import dataclass

from samebits.kernels.errors import StartupError
from samebits.workers.config import EngineConfig
from samebits.workers.models.spec import ModelSpec


@dataclass(frozen=True)
class Share:
    """Part number `index` of `count`."""

    index: int = 0
    count: int = 1

    def of(self, size: int) -> slice:
        """Of `size` things in a row. All parts but the last ones have `largest(size)`."""
        step = self.largest(size)
        return slice(min(self.index * step, size), min((self.index + 1) * step, size))

    def largest(self, size: int) -> int:
        return -(-size // self.count)


def group_size(config: EngineConfig) -> int:
    """How many consecutive ranks share collectives. A rank's number is dp_rank * TP + tp_rank."""
    return config.tensor_parallel_size * (config.data_parallel_size if config.enable_expert_parallel else 1)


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
    if size % spec.kv_heads:  # otherwise several ranks hold the same KV head
        divided["{} KV heads, and is no multiple of them"] = spec.kv_heads
    divided["MLP width of {}"] = spec.mlp_width
    if spec.experts:
        divided["expert width of {}"] = 0 if whole_experts else spec.experts.width
        divided["shared experts' width of {}"] = spec.experts.shared_width
    return next((text.format(count) for text, count in divided.items() if count % size), None)

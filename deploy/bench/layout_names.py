"""Short names for layouts, such as tp4-dp2-ep."""

from samebits.workers.config import EngineConfig


def layout_name(config: EngineConfig) -> str:
    tp, dp = config.tensor_parallel_size, config.data_parallel_size
    parts = {
        f"tp{tp}": tp > 1 or dp == 1,
        f"dp{dp}": dp > 1,
        "ep": config.enable_expert_parallel,
        "symm_mem": config.gather == "symm_mem",
    }
    return "-".join(part for part, present in parts.items() if present)

"""Short names for layouts, such as tp4-dp2-ep."""

import argparse
import re
from typing import Any

from samebits.workers.config import EngineConfig

_NAME = re.compile(r"(?=-[td]p)(?:-tp([1-9]\d*))?(?:-dp([1-9]\d*))?(-ep)?(-symm_mem)?")


def layout_name(config: EngineConfig) -> str:
    tp, dp = config.tensor_parallel_size, config.data_parallel_size
    parts = {
        f"tp{tp}": tp > 1 or dp == 1,
        f"dp{dp}": dp > 1,
        "ep": config.enable_expert_parallel,
        "symm_mem": config.gather == "symm_mem",
    }
    return "-".join(part for part, present in parts.items() if present)


def layout_options(name: str) -> dict[str, Any]:
    """The fields of EngineConfig that the name sets."""
    if not (match := _NAME.fullmatch(f"-{name}")):
        raise argparse.ArgumentTypeError(f"{name!r} is not a name like tp8, dp8-ep or tp4-dp2-ep-symm_mem")
    tp, dp, ep, symmetric = match.groups()
    return {
        "tensor_parallel_size": int(tp or 1),
        "data_parallel_size": int(dp or 1),
        "enable_expert_parallel": bool(ep),
        "gather": "symm_mem" if symmetric else "nccl",
    }

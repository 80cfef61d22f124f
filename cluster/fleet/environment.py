"""The front's environment variables that its workers get. The nodes of a standing Ray would lack them.

They travel as an argument of a call, because Ray logs and shows a runtime environment, tokens included.
"""

import os
from collections.abc import Mapping

# These choose how the cluster behaves. The others may name a node's own disk or network.
_OVERRIDING = ("VLLM_ALLREDUCE_USE_SYMM_MEM", "HF_HUB_OFFLINE", "NCCL_DEBUG", "OMP_WAIT_POLICY")
_PREFIXES = ("HF_", "HUGGING_FACE_", "HUGGINGFACE_", "NCCL_", "TORCH_NCCL_", "GLOO_")
_NEVER = ("NCCL_HOSTID", "NCCL_COMM_ID")  # each names one host or one communicator


def for_workers() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _OVERRIDING or (name.startswith(_PREFIXES) and name not in _NEVER)
    }


def inherit(variables: Mapping[str, str]) -> None:
    """Call this before the Hub's client is imported, which is when it reads them."""
    for name, value in variables.items():
        if name in _OVERRIDING or name not in os.environ:
            os.environ[name] = value

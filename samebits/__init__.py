"""LLM serving that gives the same bits for the same request."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from samebits.cluster.text.params import SamplingParams, StructuredOutputsParams
    from samebits.deploy.llm import LLM
    from samebits.deploy.outputs import CompletionOutput, Logprob, RequestOutput
    from samebits.kernels.errors import RequestError, SamebitsError, StartupError
    from samebits.workers.training.model import TrainableModel
    from samebits.workers.training.packing import PackedBatch

# Loaded on first use: every module of the package passes through here, and `LLM` imports torch.
_HOMES = {
    "LLM": "deploy.llm",
    "CompletionOutput": "deploy.outputs",
    "Logprob": "deploy.outputs",
    "PackedBatch": "workers.training.packing",
    "RequestError": "kernels.errors",
    "RequestOutput": "deploy.outputs",
    "SamebitsError": "kernels.errors",
    "SamplingParams": "cluster.text.params",
    "StartupError": "kernels.errors",
    "StructuredOutputsParams": "cluster.text.params",
    "TrainableModel": "workers.training.model",
}
__all__ = [
    "LLM",
    "CompletionOutput",
    "Logprob",
    "PackedBatch",
    "RequestError",
    "RequestOutput",
    "SamebitsError",
    "SamplingParams",
    "StartupError",
    "StructuredOutputsParams",
    "TrainableModel",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    return getattr(import_module(f"samebits.{_HOMES[name]}"), name)
